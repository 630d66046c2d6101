"""Accuracy and loss, with their confidence intervals and significance."""

import statistics
from typing import Any

import numpy as np
from scipy.special import bdtr, log_softmax

Score = dict[str, Any]

_Z_95 = 1.959964


def score(logits: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> Score:
    hits = np.argsort(-logits, kind="stable")[:, :5] == labels[:, None]
    losses = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    measures = (np.ones(len(labels)), hits[:, 0], hits.any(axis=1), losses)
    totals = [np.bincount(labels, measure, len(classes)) for measure in measures]
    return as_score(np.array(totals), classes)


def as_score(totals: np.ndarray, classes: tuple[str, ...]) -> Score:
    """`totals` has a column for each class, and four rows: its examples, top-1 hits, top-5 hits and summed loss."""
    examples, top1, top5, loss = totals
    recall = {name: float(top1[label] / examples[label]) for label, name in enumerate(classes) if examples[label]}
    return {
        "top1": float(top1.sum() / examples.sum()),
        "balanced_top1": statistics.fmean(recall.values()),
        "top5": float(top5.sum() / examples.sum()),
        "loss": float(loss.sum() / examples.sum()),
        "examples": int(examples.sum()),
        "recall": recall,
    }


def wilson_interval(accuracy: float, count: float) -> list[float]:
    """Returns the 95% interval of an accuracy on `count` examples. Unlike SciPy's, it allows a fractional count."""
    added = _Z_95**2 / count
    centre = (accuracy + added / 2) / (1 + added)
    half_width = (added * accuracy * (1 - accuracy) + added**2 / 4) ** 0.5 / (1 + added)
    return [max(0.0, centre - half_width), min(1.0, centre + half_width)]


def sign_test(hits: np.ndarray, other_hits: np.ndarray) -> float:
    """Returns the two-sided p-value for two models being equally accurate, given which examples each got right."""
    wins = int(np.sum(hits & ~other_hits))
    losses = int(np.sum(other_hits & ~hits))
    return min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))
