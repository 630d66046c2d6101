"""A fit from start to end: its images are listed, read, encoded, learned from, reviewed and written, in that order."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from coaching_jax.data import copies
from coaching_jax.data.collection import DamageCount
from coaching_jax.data.table import ImageTable
from coaching_jax.experiment.configuration import stored_settings
from coaching_jax.experiment.preparing import describe_data, prepare_process, with_absolute_paths
from coaching_jax.experiment.settings import Settings
from coaching_jax.features.encoder import Encoder
from coaching_jax.features.projection import to_unit_length
from coaching_jax.support.json_files import read_json
from coaching_jax.support.paths import PathLike, absolute
from coaching_jax.training.mesh import check_divides, compute_dtype, make_mesh
from coaching_jax.training.opening import load_model, public_checksums
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.workflows.fit import directory, gathering
from coaching_jax.workflows.fit.delivering import deliver
from coaching_jax.workflows.fit.fitted import Fitted
from coaching_jax.workflows.fit.frozen import fit_frozen
from coaching_jax.workflows.fit.gathering import Labeled, Unlabeled
from coaching_jax.workflows.fit.recipe import fit_request, on_backbone

logger = logging.getLogger(__name__)


def fit(
    labeled: Labeled, unlabeled: Unlabeled | None, test: Labeled | None, workdir: PathLike, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Starts or finishes the fit in `workdir`, and returns its results."""
    directory.check_paths({"labeled": labeled, "unlabeled": unlabeled, "test": test, "workdir": workdir})
    run = RunDirectory.at(workdir)
    settings = fit_request(overrides).resuming(stored_settings(run.path))
    places = dataclasses.replace(settings.data, unlabeled=_location(unlabeled), test=_location(test) or "none")
    settings = with_absolute_paths(dataclasses.replace(settings, data=places))
    table = gathering.list_images(labeled, unlabeled, test)

    prepare_process(workdir)
    mesh = make_mesh()
    encoder = None
    if settings.student.init != "none":
        settings, backbone = on_backbone(settings, load_model(settings.student.init), "data.image_size" in overrides)
        encoder = Encoder(backbone, compute_dtype(settings.dtype, mesh))
    if settings.student.freeze == "none":
        check_divides(settings.batch_sizes | {"finetune.batch_size": settings.finetune.batch_size}, mesh.size)
    table = _read(table, encoder)
    inputs = {"images": gathering.fingerprint(table), "backbone": encoder.identity if encoder else "none"}

    with run.locked():
        directory.check_is_this_fit(run, settings, inputs)
        if run.results.exists():
            logger.info("%s is finished already.", run.path)
            return read_json(run.results)
        features, whole = _encode(table, encoder)
        table = gathering.without_damaged(table, whole)
        summary = gathering.summary(table)
        describe_data(summary, mesh)
        if not run.exists():
            about = {"format_version": directory.FORMAT_VERSION, "labeled": _location(labeled), "fingerprints": inputs}
            public = public_checksums([encoder.model] if encoder else [])
            run.write_record(settings.to_dict(), dataclasses.asdict(summary), public, fit=about)
        return deliver(run, settings, table, _learn(settings, table, encoder, features, run))


def _read(table: ImageTable, encoder: Encoder | None) -> ImageTable:
    if encoder is None:
        return copies.without_copies(copies.with_digests(table))
    with encoder.cache() as cache:
        return copies.without_copies(copies.with_digests(table, known_whole=cache))


def _encode(table: ImageTable, encoder: Encoder | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's features, and whether its image is whole. With no encoder, the features have no columns."""
    originals = np.unique(table.originals)
    damage = DamageCount(table.origin, len(originals))
    if encoder:
        features, whole = encoder.encode(table, damage)
        return to_unit_length(features), whole
    decoded = [row for row, _ in table.each(lambda *_: None, originals, damage)]
    return np.zeros((len(table), 0)), np.isin(table.originals, decoded)


def _learn(
    settings: Settings, table: ImageTable, encoder: Encoder | None, features: np.ndarray, run: RunDirectory
) -> Fitted:
    if encoder and settings.student.freeze == "backbone":
        return fit_frozen(settings, table, encoder, features)
    from coaching_jax.workflows.fit import networks  # it brings the loop and Orbax, which a head does not wait for

    if encoder:
        return networks.fit_unfrozen(settings, table, encoder, features, run)
    return networks.fit_from_nothing(settings, table, run)


def _location(given: Any) -> str:
    return absolute(given) if isinstance(given, str | os.PathLike) else ""
