"""A fit from start to end, and the directory that it leaves."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from coaching_jax.configuration import stored_settings
from coaching_jax.data.collection import DamageCount
from coaching_jax.errors import UserError
from coaching_jax.experiment import describe_data, prepare_process, with_absolute_paths
from coaching_jax.json_files import read_json, write_json
from coaching_jax.paths import PathLike, absolute, cache_directory, is_remote, write_whole
from coaching_jax.request import Request
from coaching_jax.training.mesh import check_divides, compute_dtype, make_mesh
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.stored_model import load_model, public_checksums
from coaching_jax.workflows import findings
from coaching_jax.workflows.fit import features, review, training
from coaching_jax.workflows.fit.directory import PREDICTIONS, SUSPECTS, check_is_this_fit
from coaching_jax.workflows.fit.gathering import Gathered, Labeled, Part, Unlabeled, gather, list_parts
from coaching_jax.workflows.fit.projection import to_unit_length
from coaching_jax.workflows.fit.recipe import CHOOSE_THE_RECIPE, fit_settings, on_backbone
from coaching_jax.workflows.fit.verdict import score, verdict

logger = logging.getLogger(__name__)


def fit(
    labeled: Labeled, unlabeled: Unlabeled | None, test: Labeled | None, workdir: PathLike, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Starts or finishes the fit in `workdir`, and returns its results."""
    _check_paths({"labeled": labeled, "unlabeled": unlabeled, "test": test, "workdir": workdir})
    run = RunDirectory.at(workdir)
    request = Request(fit_settings(overrides), frozenset({*overrides, *CHOOSE_THE_RECIPE}))
    settings = request.resuming(stored_settings(run.path))
    places = dataclasses.replace(settings.data, unlabeled=_location(unlabeled), test=_location(test) or "none")
    settings = with_absolute_paths(dataclasses.replace(settings, data=places))
    parts, backbone = list_parts(labeled, unlabeled, test), None
    if settings.student.init != "none":
        settings, backbone = on_backbone(settings, load_model(settings.student.init), "data.image_size" in overrides)
    prepare_process(workdir)
    mesh = make_mesh()
    if settings.student.freeze == "none":
        check_divides(settings.batch_sizes | {"finetune.batch_size": settings.finetune.batch_size}, mesh.size)
    data = gather(*parts)
    inputs = {"images": data.fingerprint(), "backbone": features.identity(backbone) if backbone else "none"}
    with run.locked():
        check_is_this_fit(run, settings, inputs)
        if run.results.exists():
            logger.info("%s is finished already.", run.path)
            return read_json(run.results)
        damage = DamageCount(data.images.origin, len(data.images))
        if backbone:
            dtype, cache = compute_dtype(settings.dtype, mesh), cache_directory("features")
            vectors, whole = features.extract(backbone, dtype, data.images, data.digests, damage, cache)
        else:
            rows = np.arange(len(data.images))
            whole = np.isin(rows, [row for row, _ in data.images.each(lambda *_: None, rows, damage)])
        data = data.only(whole)
        describe_data(data.summary(), mesh)
        if not run.exists():
            about = {"labeled": _location(labeled), "fingerprints": inputs}
            public = public_checksums([backbone] if backbone else [])
            run.write_record(settings.to_dict(), dataclasses.asdict(data.summary()), public, fit=about)
        start = (backbone, to_unit_length(vectors)) if backbone else None
        if start and settings.student.freeze == "backbone":
            fitted = training.fit_frozen(settings, data, *start, run)
        else:
            fitted = training.fit_networks(settings, data, start, run)
        return _deliver(run, data, fitted, settings.finetune.steps)


def _deliver(run: RunDirectory, data: Gathered, fitted: training.Fitted, step: int) -> dict[str, Any]:
    def examples(part: Part, logits: np.ndarray | None = None) -> findings.Examples:
        return findings.Examples(data.images, part.rows, part.labels, fitted.features[part.rows], logits)

    write_whole(run.model, fitted.model.encode())
    review.write_predictions(run.path, data, fitted)
    review.write_suspects(run.path, data, fitted)
    scored, labeled = examples(fitted.scored, fitted.logits), examples(data.labeled, fitted.coached_logits)
    found = findings.findings(fitted.model, fitted.scored_on, scored, labeled, examples(data.unlabeled.distinct()))
    write_json(run.path / findings.FILE, found)
    ours, theirs = (logits.argmax(axis=1) == scored.labels for logits in (fitted.logits, fitted.baseline_logits))
    results: dict[str, Any] = {"step": step}
    if len(ours):
        results["test" if len(data.test) else "validation"] = score(fitted.logits, scored.labels, data.classes)
    unscored = [data.classes[label] for label in np.setdiff1d(data.labeled.labels, scored.labels)]
    results["verdict"] = verdict(ours, theirs, fitted.scored_on, fitted.baseline, unscored)
    run.write_results(results)  # last, since it marks the fit as finished
    logger.info("In %s: the model, %s and %s.", run.path, PREDICTIONS, SUSPECTS)
    return results


def _check_paths(given: dict[str, Any]) -> None:
    paths = {name: path for name, path in given.items() if isinstance(path, str | os.PathLike)}
    if is_remote(paths["workdir"]):
        del paths["workdir"]
    for name, path in paths.items():
        if not str(path) or is_remote(path):
            raise UserError(f"--{name} must be a local path, not {str(path)!r}.")
        if "labeled" in paths and Path(absolute(paths["labeled"])) in Path(absolute(path)).parents:
            raise UserError(f"{path} lies inside {paths['labeled']}, and would be taken for a class. Keep them apart.")


def _location(given: Any) -> str:
    return absolute(given) if isinstance(given, str | os.PathLike) else ""
