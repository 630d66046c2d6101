"""The verdict of a fit: its accuracy with an interval, the baseline's, and the gain from each part of the method."""

import functools
from typing import Any

import numpy as np

from coaching_jax.apps.fit import pool_mix
from coaching_jax.apps.fit.dataset import has_chosen_marks
from coaching_jax.apps.fit.result import FitResult
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.inference.scores import sign_test


def verdict(table: ImageTable, result: FitResult, counted: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Returns the `verdict` of results.json, without its text. `counted` is a mask over the scored rows."""
    labels = table.labels[result.scored.rows[counted]]
    shares = pool_mix.pool_shares(table, result)
    facts: dict[str, Any] = {
        "examples": len(labels),
        "calibrated": result.is_calibrated,
        "near_copies": _near_copies(table, groups),
        "pool_shares": dict(zip(table.classes, shares.tolist(), strict=True)) if shares.any() else {},
    }
    if has_chosen_marks(table) and not len(table.rows(Role.TEST)):
        facts["only_random"] = True
    if result.is_baseline:
        facts["is_baseline"] = True
    if not len(labels):
        return facts

    weights = pool_mix.pool_weights(labels, shares)
    interval = functools.partial(pool_mix.accuracy_interval, is_cross_validated=result.is_cross_validated)

    def accuracies(hits: np.ndarray, prefix: str) -> dict[str, Any]:
        found = {"top1": float(hits.mean()), "interval": interval(hits)}
        if weights.any():
            found["pool_top1"] = float(np.average(hits, weights=weights))
            found["pool_interval"] = interval(hits, weights=weights)
        return {prefix + key: value for key, value in found.items()}

    def hits_of(logits: np.ndarray) -> np.ndarray:
        return logits[counted].argmax(axis=1) == labels

    predicted = result.scored.logits[counted].argmax(axis=1)
    hits = predicted == labels
    facts |= {"scored_on": result.scored_on, **accuracies(hits, ""), "classes": {}}
    for label in np.unique(labels):
        class_hits = hits[labels == label]
        scores = {"examples": len(class_hits), "recall": float(class_hits.mean()), "interval": interval(class_hits)}
        if precision := pool_mix.precision(labels == label, predicted == label, weights, result.is_cross_validated):
            scores["precision"], scores["precision_interval"] = precision
        facts["classes"][table.classes[label]] = scores
    if result.baseline_logits is None:
        return facts

    before = hits_of(result.baseline_logits)
    facts |= {"baseline": result.baseline, **accuracies(before, "baseline_"), "p_value": sign_test(hits, before)}
    facts["gains"] = {}
    for part, logits in result.ablations.items():
        after = hits_of(logits)
        facts["gains"][part] = {"top1": float(after.mean() - before.mean()), "p_value": sign_test(after, before)}
        before = after
    return facts


def _near_copies(table: ImageTable, groups: np.ndarray) -> list[list[str]]:
    """Returns the names of the images in each group of near copies."""
    rows = table.rows(Role.LABELED, Role.TEST)
    names: dict[int, list[str]] = {}
    for row in rows[np.bincount(groups)[groups[rows]] > 1]:
        names.setdefault(groups[row], []).append(table.name(row))
    return list(names.values())
