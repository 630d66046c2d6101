"""The findings of an ordinary run, which stores none: its model is run over some of its images."""

import dataclasses
from typing import Any

import numpy as np

from coaching_jax.data.collection import Collection
from coaching_jax.data.evaluation_set import EvaluationSet, evaluation_sets
from coaching_jax.data.settings import DataSettings, Framing
from coaching_jax.data.source import Summary
from coaching_jax.data.sources import open_collections
from coaching_jax.data.splits import Split, split
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.experiment.findings import SHOWN, PredictedImages, findings
from coaching_jax.experiment.report.views import views_of
from coaching_jax.inference import review
from coaching_jax.inference.forward import Inference, Predictions
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError
from coaching_jax.training.loading import TEACHER, load_model
from coaching_jax.training.run_directory import RunDirectory

_MAX_PIXELS = 10_000 * 32**2  # of each set
_MIN_IMAGES = 500


def inspect(run: RunDirectory) -> dict[str, Any]:
    record = run.read_record()
    settings = settings_of_record(record, run.config)
    model = load_model(str(run.path))
    # An unfinished run's test set stays unread.
    data = settings.data if run.results.exists() else dataclasses.replace(settings.data, test="none")
    sets = _sets_as_trained(data, record["split"], model.framing)

    def judged(name: str, seen: Predictions, chosen: Any = slice(None)) -> PredictedImages:
        return PredictedImages(sets[name].collection, seen.indices[chosen], seen.logits[chosen], model.framing)

    scored_on = next(name for name in ("test", "validation", "labeled") if name in sets)
    labeled = _look(model, sets["labeled"])
    unlabeled = _look(model, sets["unlabeled"])
    has_teacher = "teacher" in settings.networks
    guessed = _look(load_model(f"{run.path}{TEACHER}"), sets["unlabeled"]) if has_teacher else unlabeled
    found = findings(
        model.classes,
        scored_on=f"{scored_on} images",
        scored=judged(scored_on, _look(model, sets[scored_on])),
        labeled=judged("labeled", labeled),
        predicted_by="teacher" if has_teacher else "model",
        unlabeled=judged("unlabeled", guessed),
        outliers=judged("unlabeled", unlabeled, review.farthest_first(unlabeled.features, labeled.features)[:SHOWN]),
    )
    as_trained = dataclasses.replace(model.framing, size=settings.data.image_size, crop=1)
    shown = sets["unlabeled"] if len(sets["unlabeled"].indices) else sets["labeled"]
    return found | {"views": views_of(shown, as_trained, settings.augment)}


def _look(model: StoredModel, images: EvaluationSet) -> Predictions:
    """At all of them, or at an even spread of as many as there is time for."""
    limit = max(_MIN_IMAGES, _MAX_PIXELS // model.framing.size**2)
    places = np.linspace(0, len(images.indices) - 1, min(limit, len(images.indices))).astype(int)
    return Inference(model).predict(images.collection, images.indices[places], images.damage)


def _sets_as_trained(data: DataSettings, stored: dict[str, Any], framing: Framing) -> dict[str, EvaluationSet]:
    train, others = open_collections(data)
    parts = _split_as_trained(train, data, stored)
    sets = evaluation_sets(train, parts, others, framing)
    if "unlabeled" in others:
        return sets | {"unlabeled": EvaluationSet.of(others["unlabeled"], framing)}
    return sets | {"unlabeled": EvaluationSet.of(train, framing, np.setdiff1d(parts.pool, parts.labeled))}


def _split_as_trained(train: Collection, data: DataSettings, stored: dict[str, Any]) -> Split:
    parts = split(train, data)
    if Summary.of(train, parts, {}).fingerprint == stored["fingerprint"]:
        return parts
    if "damaged" in stored["skipped"]:  # a run that decodes all its images at the start splits only the whole ones
        whole = train.decoded(Framing(1))
        parts = split(whole, data)
        if Summary.of(whole, parts, {}).fingerprint == stored["fingerprint"]:
            return parts.within(whole.kept)
    raise UserError(f"{train.origin} has changed since the run was trained.")
