"""The findings of an ordinary run, which stores none: its model is run over some of its images."""

import dataclasses
from typing import Any

import numpy as np

from coaching_jax.configuration import config_of_record
from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.evaluation_set import EvaluationSet, evaluation_sets
from coaching_jax.data.settings import DataSettings, Framing
from coaching_jax.data.source import Summary
from coaching_jax.data.sources import open_collections
from coaching_jax.data.splits import Split, split
from coaching_jax.errors import UserError
from coaching_jax.settings import Settings
from coaching_jax.training.inference import Inference
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.stored_model import TEACHER, StoredModel, load_model
from coaching_jax.workflows.findings import Examples, findings

_MAX_PIXELS = 10_000 * 32**2  # of each set
_MIN_IMAGES = 500


def inspect(run: RunDirectory) -> dict[str, Any]:
    record, model = run.read_record(), load_model(str(run.path))
    settings = Settings.from_dict(config_of_record(record))
    # An unfinished run's test set stays unread.
    data = settings.data if run.results.exists() else dataclasses.replace(settings.data, test="none")
    train, others = open_collections(data)
    parts = _split_as_trained(train, data, record["split"])
    sets = evaluation_sets(train, parts, others, model.framing)
    rest = EvaluationSet.of(train, model.framing, np.setdiff1d(parts.pool, parts.labeled))
    pool = EvaluationSet.of(others["unlabeled"], model.framing) if "unlabeled" in others else rest
    limit = max(_MIN_IMAGES, _MAX_PIXELS // model.framing.size**2)

    def examples(given: EvaluationSet, labeled: bool = True, network: StoredModel = model) -> Examples:
        chosen = given.indices[np.linspace(0, len(given.indices) - 1, min(limit, len(given.indices))).astype(int)]
        decoded = given.collection.decoded(model.framing, chosen, given.damage)
        rows = Inference.of_features(network)(enumerate(decoded.pixels))
        features = np.array([row for _, row in rows]).reshape(-1, network.width)
        return Examples(given.collection, decoded.kept, np.where(labeled, decoded.labels, NO_LABEL), features)

    name = next(name for name in ("test", "validation", "labeled") if name in sets)
    scored, unlabeled = examples(sets[name]), examples(pool, labeled=False)
    if "teacher" in settings.networks:
        teacher = load_model(f"{run.path}{TEACHER}")
        unlabeled = dataclasses.replace(unlabeled, logits=teacher.logits(examples(pool, False, teacher).features))
    return findings(model, f"{name} images", scored, examples(sets["labeled"]), unlabeled)


def _split_as_trained(train: Collection, data: DataSettings, stored: dict[str, Any]) -> Split:
    if Summary.of(train, parts := split(train, data), {}).fingerprint == stored["fingerprint"]:
        return parts
    if "damaged" in stored["skipped"]:  # a run that decodes all its images at the start splits only the whole ones
        whole = train.decoded(Framing(1))
        if Summary.of(whole, parts := split(whole, data), {}).fingerprint == stored["fingerprint"]:
            return parts.within(whole.kept)
    raise UserError(f"{train.origin} has changed since the run was trained.")
