"""A distillation from start to end: the teacher looks at each image once, the student learns, and both are scored."""

import dataclasses
import tempfile
import time
from typing import Any

import numpy as np

from coaching_jax.apps.distill.delivering import deliver
from coaching_jax.apps.distill.listing import DistillArguments
from coaching_jax.apps.distill.recipe import distill_request
from coaching_jax.apps.distill.source import DistillationSource, DistillationSplit, FramedImages
from coaching_jax.apps.distill.student import DistillationBuilder, steps_until, without_probe
from coaching_jax.apps.distill.teacher import encode_teacher
from coaching_jax.apps.features.encoder import Encoder
from coaching_jax.apps.fit import dataset, directory
from coaching_jax.apps.invariance import ModelJudge, with_safe_augmentation
from coaching_jax.data import copies
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.listing import Images
from coaching_jax.data.manifest import Manifest
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.experiment.configuration import stored_settings
from coaching_jax.experiment.preparing import describe_data, prepare_process, with_absolute_paths
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.methods.coaching import Coaching
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json
from coaching_jax.support.paths import cache_directory, writing
from coaching_jax.training import checkpoints, loop
from coaching_jax.training.loading import absolute_model, load_model, public_checksums
from coaching_jax.training.mesh import check_divides, compute_dtype, gather, make_mesh
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

_SECONDS_TO_DELIVER = 20


def distill(arguments: DistillArguments, images: Images, table: ImageTable) -> dict[str, Any]:
    """Starts or finishes the distillation in `arguments.workdir`, and returns its results."""
    started = time.monotonic()
    run = RunDirectory.at(arguments.workdir)
    prepare_process(arguments.workdir)
    request, pretrained = distill_request(arguments.overrides, len(table))
    settings = request.resuming(stored_settings(run.path))
    settings = with_absolute_paths(dataset.with_image_paths(settings, images))
    mesh = make_mesh()
    check_divides(settings.batch_sizes, mesh.size)
    model = load_model(arguments.model)
    table = _read(table, model, settings)
    inputs = {"images": dataset.fingerprint(table), "teacher": Encoder(model, "").identity}

    with run.locked():
        if directory.is_finished(run, settings, inputs):
            return read_json(run.results)
        damage = DamageCount(table.origin, len(np.unique(table.originals)))
        teacher, whole = encode_teacher(model, compute_dtype(model.dtype, mesh), table, damage)
        table = dataset.with_damage_marked(table, whole)
        scores_labels = not _has_learned(model, images, table)
        if run.exists():  # the split must stay as it began. Earlier releases scored any labels
            scores_labels = run.read_record()["fit"].get("scores_labels", True)
        split = DistillationSplit.of(table, settings.seed, scores_labels)
        if len(split.pool) < 2:
            raise UserError("There are too few images to teach on, once copies and test images are left out.")
        teacher = teacher.standardised(split.pool)
        summary = dataclasses.replace(dataset.summary(table), depth=model.framing.depth.to_stored())
        describe_data(summary, mesh)
        if not run.exists():
            judge = ModelJudge(model, table, split.pool, teacher.logits(split.pool))
            settings, left_out = with_safe_augmentation(settings, request.typed, judge)

        scratch = cache_directory("framed")  # the system's temporary folder may be in memory
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=scratch) as file:
            framing = settings.data.training_framing(3, depth=model.framing.depth)
            with writing(scratch):
                framed = FramedImages(table, np.union1d(split.pool, split.unseen), framing, file)
            source = DistillationSource(summary, framed, teacher.features, table.labels, split.labeled, split.pool)
            builder = DistillationBuilder(settings, summary, mesh, teacher.head)
            builder.state_shapes()  # so that a network that cannot be built leaves no directory behind
            if not run.exists():
                builder.try_own_code()
                if arguments.minutes:
                    deadline = started + 60 * arguments.minutes - _SECONDS_TO_DELIVER
                    settings = dataclasses.replace(settings, steps=steps_until(deadline, builder, source, pretrained))
                    builder = dataclasses.replace(builder, settings=settings)
                about = directory.fit_record(images, inputs, teacher=absolute_model(arguments.model))
                about |= {"scores_labels": scores_labels, "unsafe_augmentations": left_out}
                public = public_checksums([pretrained] if pretrained else [])
                run.write_record(settings.to_dict(), dataclasses.asdict(summary), public, fit=about)
            start = checkpoints.read_newest(run.checkpoints) or builder.start(source, pretrained)
            weights = without_probe(gather(loop.train(builder, source, run, start).weights))
            student = StoredModel(str(run.path), settings.student.arch, model.classes, framing, weights)
            return deliver(run, settings.steps, table, split, framed, student, model, teacher)


def _read(table: ImageTable, model: StoredModel, settings: Settings) -> ImageTable:
    """Returns the table with the teacher's classes, and with copies of one image marked."""
    model.check_classifies()
    method = settings.method
    assert isinstance(method, Coaching)
    reads_labels = method.feedback != "none" or method.labeled_weight or method.supervised_weight
    if reads_labels and not len(table.rows(Role.LABELED)):
        raise UserError("The feedback and the losses on labels need --labeled images.")
    unknown = sorted(set(table.classes) - set(model.classes))
    if unknown:
        raise UserError(f"{model.origin} does not know the class {unknown[0]!r} of the labels.")
    table = dataclasses.replace(table.with_classes(model.classes), depth=model.framing.depth)
    return copies.without_copies(copies.with_digests(table))


def _has_learned(model: StoredModel, images: Images, table: ImageTable) -> bool:
    """Returns whether the teacher is known to have learned these labels. It passes them on, so they score nothing."""
    if model.directory is None:
        return False
    listed = Manifest.read(str(model.directory))
    if listed:
        learned = {entry.digest for entry in listed.entries if entry.role == Role.LABELED}
        return any(table.digests[row].hex() in learned for row in table.rows(Role.LABELED))
    record = RunDirectory(model.directory).read_record()
    own = record["fit"].get("labeled") if "fit" in record else record["data"]["path"]
    return not set(images.locations("labeled")).isdisjoint(own if isinstance(own, list) else [own])
