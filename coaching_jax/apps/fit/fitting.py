"""A fit from start to end: it reads the listed images, encodes them, trains a model and writes the results."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from coaching_jax.apps.features.encoder import Encoder, encode_side_by_side
from coaching_jax.apps.features.text import text_kernel
from coaching_jax.apps.fit import dataset, directory
from coaching_jax.apps.fit.comparison import Comparison
from coaching_jax.apps.fit.delivering import deliver
from coaching_jax.apps.fit.frozen import TableFeatures, fit_frozen
from coaching_jax.apps.fit.inherited_settings import with_inherited
from coaching_jax.apps.fit.listing import FitArguments, Listed
from coaching_jax.apps.fit.recipe import fit_request, on_backbone
from coaching_jax.apps.fit.result import FitResult
from coaching_jax.data import copies
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.depth import Depth
from coaching_jax.data.table import ImageTable
from coaching_jax.experiment.choices import with_names
from coaching_jax.experiment.configuration import stored_settings
from coaching_jax.experiment.preparing import describe_data, prepare_process, with_absolute_paths
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json
from coaching_jax.training.loading import absolute_model, load_model, public_checksums
from coaching_jax.training.mesh import check_divides, compute_dtype, make_mesh
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder


def fit(arguments: FitArguments, listed: Listed) -> dict[str, Any]:
    """Starts or finishes the fit in `arguments.workdir`, and returns its results."""
    run = RunDirectory.at(arguments.workdir)
    overrides = with_names(arguments.overrides)
    comparison = None
    if listed.lineage:
        overrides = with_inherited(overrides, listed.lineage.parent)
        comparison = Comparison(listed.lineage, load_model(listed.lineage.parent.path))
    request = fit_request(overrides)
    settings = request.resuming(stored_settings(run.path))
    settings = with_absolute_paths(dataset.with_image_paths(settings, listed.images))
    prepare_process(arguments.workdir)
    mesh = make_mesh()
    siglip_name = absolute_model(listed.siglip) if listed.quality == "best" else None
    settings, encoders = open_encoders(settings, overrides, siglip_name, mesh)
    table = _read(listed.table, encoders, run)
    encoders = [encoder.with_depth(table.depth) for encoder in encoders]
    fingerprints = _fingerprints(table, encoders, listed.texts, comparison)

    with run.locked():
        if directory.is_finished(run, settings, fingerprints):
            return read_json(run.results)
        inputs = encode(table, encoders, listed.texts)
        summary = dataset.summary(inputs.table)
        describe_data(summary, mesh)
        if not run.exists():
            StateBuilder(settings, summary, mesh).try_own_code()
            record = directory.fit_record(listed.images, fingerprints, quality=listed.quality, texts=listed.texts)
            record["typed"] = sorted(overrides)
            if comparison:
                record["parent"] = comparison.lineage.parent.path
            if settings.student.freeze == "none":
                from coaching_jax.apps.fit import networks

                settings, record["unsafe_augmentations"] = networks.with_safe_defaults(settings, request.typed, inputs)
            public = public_checksums(encoder.model for encoder in encoders)
            run.write_record(settings.to_dict(), dataclasses.asdict(summary), public, fit=record)
        return deliver(run, settings, inputs, _learn(settings, inputs, run), comparison)


def open_encoders(
    settings: Settings, overrides: Mapping[str, Any], siglip_name: str | None, mesh: Mesh
) -> tuple[Settings, list[Encoder]]:
    """Returns the settings with the backbone's architecture and image size, and up to two encoders."""
    if settings.student.freeze == "none":
        if siglip_name is not None:
            raise UserError("--quality=best and --classes need frozen encoders: leave student.freeze and student.init.")
        check_divides(settings.batch_sizes | {"finetune.batch_size": settings.finetune.batch_size}, mesh.size)
    if settings.student.init == "none":
        return settings, []
    keeps_size = "data.image_size" in overrides
    settings, backbone = on_backbone(settings, load_model(settings.student.init), keeps_size)
    models = [backbone]
    if siglip_name is not None:
        siglip = load_model(siglip_name)
        if not (siglip.arch.startswith("siglip") and siglip.sha256):
            raise UserError(f"--siglip takes hf:REPO or hf:FOLDER of a SigLIP, and {siglip_name} is a {siglip.arch}.")
        if backbone.framing.channels != 3:
            raise UserError(f"{backbone.origin} takes gray images, and SigLIP beside it would need colours.")
        models.append(dataclasses.replace(siglip, framing=backbone.framing))
    return settings, [Encoder(model, compute_dtype(settings.dtype, mesh)) for model in models]


def fast_encoder(overrides: Mapping[str, Any]) -> Encoder:
    """Returns the encoder of a fit with these settings and --quality=fast, so that its cache serves both."""
    settings = fit_request(overrides).settings
    if settings.student.init == "none":
        raise UserError("Images are chosen by their features, and student.init=none leaves no encoder.")
    _, (encoder,) = open_encoders(settings, overrides, None, make_mesh())
    return encoder


def encode(table: ImageTable, encoders: Sequence[Encoder], texts: list[str]) -> TableFeatures:
    """Computes the features, and marks the damaged images. With no encoder, the features have no columns."""
    name_kernel = text_kernel(encoders[-1].model, texts) if texts else None
    originals = np.unique(table.originals)
    damage = DamageCount(table.origin, len(originals))
    if encoders:
        features, whole = encode_side_by_side(encoders, table, damage)
    else:
        features = np.zeros((len(table), 0), np.float32)
        whole = np.isin(table.originals, [row for row, _ in table.each(lambda *_: None, originals, damage)])
    table = dataset.without_damaged(table, whole)
    return TableFeatures(table, encoders, features, dataset.near_copy_groups(table), name_kernel)


def _read(table: ImageTable, encoders: Sequence[Encoder], run: RunDirectory) -> ImageTable:
    """Adds the images' digests and bit depth to the table. A fit that has started keeps its stored depth."""
    if encoders:
        with encoders[0].cache() as cache:
            table = copies.with_digests(table, known_whole=cache)
    else:
        table = copies.with_digests(table)
    table = copies.without_copies(table)
    if run.config.exists():
        return dataclasses.replace(table, depth=Depth.of_stored(run.read_record()["split"].get("depth")))
    return dataclasses.replace(table, depth=dataset.measured_depth(table))


def _fingerprints(
    table: ImageTable, encoders: Sequence[Encoder], texts: list[str], comparison: Comparison | None
) -> dict[str, str]:
    found = {"images": dataset.fingerprint(table), "backbone": encoders[0].identity if encoders else "none"}
    if len(encoders) > 1:
        found["siglip"] = encoders[1].identity
        found["texts"] = copies.content_digest(json.dumps(texts).encode()).hex()
    if comparison:
        found["parent"] = Encoder(comparison.model, "").identity
    return found


def _learn(settings: Settings, inputs: TableFeatures, run: RunDirectory) -> FitResult:
    if inputs.encoders and settings.student.freeze == "backbone":
        return fit_frozen(settings, inputs)
    from coaching_jax.apps.fit import networks  # imported here, since only these fits need Orbax

    if inputs.encoders:
        return networks.fit_unfrozen(settings, inputs, run)
    return networks.fit_from_nothing(settings, inputs, run)
