"""How good the model is, how sure that is, and which part earned it. `verdict_text` puts that into words."""

import functools
from typing import Any

import numpy as np

from coaching_jax.apps.fit.dataset import has_chosen_marks
from coaching_jax.apps.fit.fitted import Fitted
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.inference.scores import sign_test, wilson_interval

# Folds share most of their labels, so their errors go together, and the model is not quite any of theirs.
_WORTH_OF_A_HELD_OUT_IMAGE = 0.68
_MAX_GUESSED = 5000


def verdict(table: ImageTable, fitted: Fitted, counted: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """What results.json holds as `verdict`, but for its text. `counted` is a mask over the scored rows."""
    labels = table.labels[fitted.scored.rows[counted]]
    interval = functools.partial(accuracy_interval, is_cross_validated=fitted.is_cross_validated)

    def right(logits: np.ndarray) -> np.ndarray:
        return logits[counted].argmax(axis=1) == labels

    facts: dict[str, Any] = {
        "examples": len(labels),
        "calibrated": fitted.is_calibrated,
        "near_copies": _near_copies(table, groups),
    }
    if has_chosen_marks(table) and not len(table.rows(Role.TEST)):
        facts["only_random"] = True
    if not len(labels):
        return facts
    ours = right(fitted.scored.logits)
    facts |= {"scored_on": fitted.scored_on, "top1": float(ours.mean()), "interval": interval(ours), "classes": {}}
    for label in np.unique(labels):
        hits = ours[labels == label]
        recall = {"examples": len(hits), "recall": float(hits.mean()), "interval": interval(hits)}
        facts["classes"][table.classes[label]] = recall
    facts["pool_shares"] = _pool_shares(table, fitted)
    if fitted.baseline_logits is None:
        return facts

    before = right(fitted.baseline_logits)
    facts |= {
        "baseline": fitted.baseline,
        "baseline_top1": float(before.mean()),
        "baseline_interval": interval(before),
        "p_value": sign_test(ours, before),
        "gains": {},
    }
    for part, logits in fitted.parts.items():
        after = right(logits)
        facts["gains"][part] = {"top1": float(after.mean() - before.mean()), "p_value": sign_test(after, before)}
        before = after
    return facts


def accuracy_interval(hits: np.ndarray, is_cross_validated: bool) -> list[float]:
    worth = _WORTH_OF_A_HELD_OUT_IMAGE if is_cross_validated else 1
    return wilson_interval(float(hits.mean()), worth * len(hits))


def _near_copies(table: ImageTable, groups: np.ndarray) -> list[list[str]]:
    """The names in each group of more than one image."""
    rows = table.rows(Role.LABELED, Role.TEST)
    names: dict[int, list[str]] = {}
    for row in rows[np.bincount(groups)[groups[rows]] > 1]:
        names.setdefault(groups[row], []).append(table.name(row))
    return list(names.values())


def _pool_shares(table: ImageTable, fitted: Fitted) -> dict[str, float]:
    """Of each class among the unlabeled images, as the model sees them."""
    unlabeled = table.rows(Role.UNLABELED)
    guesses = fitted.logits_of(unlabeled[:: 1 + len(unlabeled) // _MAX_GUESSED]).argmax(axis=1)
    labels, counts = np.unique(guesses, return_counts=True)
    return {table.classes[label]: float(count / len(guesses)) for label, count in zip(labels, counts, strict=True)}
