"""`coaching evaluate`: one score for a stored model."""

import dataclasses
import logging

import numpy as np

from coaching_jax.data import labels
from coaching_jax.data.collection import Collection
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.data.opening import open_test
from coaching_jax.data.parts import ReadOptions
from coaching_jax.data.roles import open_to_score
from coaching_jax.data.scales import check_scale
from coaching_jax.data.settings import GIVEN_IN_PYTHON, GIVEN_TO_FIT, Columns
from coaching_jax.data.source import Source
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.experiment.preparing import check_same_data, open_data, prepare_process
from coaching_jax.inference.scores import Score
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support import schema
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json
from coaching_jax.support.model_names import ModelName
from coaching_jax.training.evaluation import evaluate
from coaching_jax.training.loading import load_model
from coaching_jax.training.mesh import compute_dtype, make_mesh, replicated, to_devices
from coaching_jax.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

_MAX_CLASSES_NAMED = 12


def evaluate_model(name: str, split: str, test: str | None, image_size: int | str | None, columns: Columns) -> Score:
    """Scores a model on a split of the run's own data, or on the labeled images at `test`."""
    size = None if image_size is None else schema.convert("--image-size", image_size, schema.ImageSize)
    prepare_process()
    model = load_model(name)
    model.check_classifies()
    if size:
        model = dataclasses.replace(model, framing=dataclasses.replace(model.framing, size=size))
    if test:
        images = open_to_score(test, ReadOptions(columns, len(model.classes), known_classes=frozenset(model.classes)))
        return _score_known_classes(model, images)
    if model.directory is None:
        raise UserError(f"{name} comes with no data. Give it some with --test.")

    run = RunDirectory(model.directory)
    data = run.read_record()["data"]
    if data["name"] == GIVEN_TO_FIT or (data["name"] == GIVEN_IN_PYTHON and not data["path"]):
        # Such a directory cannot find its images again, but it has their scores.
        results = read_json(run.results) if run.results.exists() else {}
        if size or ModelName.parse(name).suffix or split not in results:
            raise UserError(f"{name} keeps no images, and has no such {split} score. Give it images with --test.")
        return results[split]
    return _score(model, _own_split(model, run, split))


def _score_known_classes(model: StoredModel, images: Collection) -> Score:
    """Images of classes that the model lacks are left out, and counted in the score's `left_out`."""
    left_out = _lacking_classes(model, images)
    if not left_out:
        return _score(model, _examples(images, model))
    named = ", ".join(f"{name!r} ({count:,})" for name, count in list(left_out.items())[:_MAX_CLASSES_NAMED])
    if len(left_out) > _MAX_CLASSES_NAMED:
        named += f" and {len(left_out) - _MAX_CLASSES_NAMED:,} more"
    if sum(left_out.values()) == len(images):
        raise UserError(f"{model.origin} has none of the classes of {images.origin}: {named}.")
    is_lacking = np.isin(images.labels, [label for label, name in enumerate(images.classes) if name in left_out])
    score = _score(model, _examples(images.without(is_lacking, "class that the model lacks"), model))
    logger.warning("Warning: the score leaves out the images of classes that the model lacks: %s.", named)
    return score | {"left_out": left_out}


def _lacking_classes(model: StoredModel, images: Collection) -> dict[str, int]:
    """Returns the number of images in each such class. One that only differs in its spelling is refused."""
    known = {*model.classes, *(name.strip() for name in model.classes)}
    counts = dict(zip(images.classes, images.class_counts().tolist(), strict=True))
    lacking = {name: count for name, count in counts.items() if count and name not in known}
    spellings = {labels.plain(name): name for name in known}
    for name in lacking:
        if labels.plain(name) in spellings:
            raise UserError(f"Is {name!r} of {images.origin} the class {spellings[labels.plain(name)]!r}? Spell it so.")
    return lacking


def _examples(images: Collection, model: StoredModel) -> EvaluationSet:
    images.log("To score")
    if model.framing.levels:
        check_scale(images, model.framing.levels, "the training images")
    return EvaluationSet.of(images.with_classes(model.classes), model.framing)


def _score(model: StoredModel, examples: EvaluationSet) -> Score:
    """Scores as training does, with the images shared among all devices and hosts."""
    mesh = make_mesh()
    network, weights = model.network(compute_dtype(model.dtype, mesh))
    return evaluate(network, to_devices(weights, replicated(mesh)), examples, mesh)


def _own_split(model: StoredModel, run: RunDirectory, split: str) -> EvaluationSet:
    record = run.read_record()
    settings = settings_of_record(record, run.config)
    if split == "test":
        test = open_test(settings.data, model.classes, record)
        if test is not None:
            return _examples(test, model)
    elif record["split"][split]:
        data = dataclasses.replace(settings.data, eval_size=model.framing.size)
        source = open_data(dataclasses.replace(settings, data=data), record=record)
        check_same_data(record["split"], source.summary, run)
        return source.evaluation_sets[split] if split == "validation" else _training_images(source, model, split)
    raise UserError(f"{run.path} has no {split} images. Give it some with --test.")


def _training_images(source: Source, model: StoredModel, split: str) -> EvaluationSet:
    """Returns all labeled images, or the unlabeled ones whose labels the split withheld."""
    assert source.listed is not None
    roles, parts = source.listed
    indices = parts.labeled if split == "labeled" else np.setdiff1d(parts.pool, parts.labeled)
    if not len(indices):
        raise UserError(f"The unlabeled images of {model.origin} never had labels, so they cannot be scored.")
    return EvaluationSet.of(roles.labeled[0], model.framing, indices)
