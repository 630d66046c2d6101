"""The verdict of a fit: its accuracy with an interval, the baseline's, and the gain from each part of the method."""

import functools
from typing import Any

import numpy as np

from coaching_jax.apps.fit.dataset import has_chosen_marks
from coaching_jax.apps.fit.result import FitResult
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.inference.scores import sign_test, wilson_interval

# The folds share most of their labels, so their errors are correlated. That lowers the effective sample size.
_CROSS_VALIDATED_SAMPLE_SHARE = 0.68
_MAX_POOL_SAMPLE = 5000


def verdict(table: ImageTable, result: FitResult, counted: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Returns the `verdict` of results.json, without its text. `counted` is a mask over the scored rows."""
    labels = table.labels[result.scored.rows[counted]]
    interval = functools.partial(accuracy_interval, is_cross_validated=result.is_cross_validated)

    def hits_of(logits: np.ndarray) -> np.ndarray:
        return logits[counted].argmax(axis=1) == labels

    facts: dict[str, Any] = {
        "examples": len(labels),
        "calibrated": result.is_calibrated,
        "near_copies": _near_copies(table, groups),
    }
    if has_chosen_marks(table) and not len(table.rows(Role.TEST)):
        facts["only_random"] = True
    if not len(labels):
        return facts
    hits = hits_of(result.scored.logits)
    facts |= {"scored_on": result.scored_on, "top1": float(hits.mean()), "interval": interval(hits), "classes": {}}
    for label in np.unique(labels):
        class_hits = hits[labels == label]
        recall = {"examples": len(class_hits), "recall": float(class_hits.mean()), "interval": interval(class_hits)}
        facts["classes"][table.classes[label]] = recall
    facts["pool_shares"] = _pool_shares(table, result)
    if result.baseline_logits is None:
        return facts

    before = hits_of(result.baseline_logits)
    facts |= {
        "baseline": result.baseline,
        "baseline_top1": float(before.mean()),
        "baseline_interval": interval(before),
        "p_value": sign_test(hits, before),
        "gains": {},
    }
    for part, logits in result.ablations.items():
        after = hits_of(logits)
        facts["gains"][part] = {"top1": float(after.mean() - before.mean()), "p_value": sign_test(after, before)}
        before = after
    return facts


def accuracy_interval(hits: np.ndarray, is_cross_validated: bool) -> list[float]:
    share = _CROSS_VALIDATED_SAMPLE_SHARE if is_cross_validated else 1
    return wilson_interval(float(hits.mean()), share * len(hits))


def _near_copies(table: ImageTable, groups: np.ndarray) -> list[list[str]]:
    """Returns the names of the images in each group of near copies."""
    rows = table.rows(Role.LABELED, Role.TEST)
    names: dict[int, list[str]] = {}
    for row in rows[np.bincount(groups)[groups[rows]] > 1]:
        names.setdefault(groups[row], []).append(table.name(row))
    return list(names.values())


def _pool_shares(table: ImageTable, result: FitResult) -> dict[str, float]:
    """Returns each class's share of the predictions for the unlabeled images."""
    unlabeled = table.rows(Role.UNLABELED)
    predicted = result.logits_of(unlabeled[:: 1 + len(unlabeled) // _MAX_POOL_SAMPLE]).argmax(axis=1)
    labels, counts = np.unique(predicted, return_counts=True)
    return {table.classes[label]: float(count / len(predicted)) for label, count in zip(labels, counts, strict=True)}
