"""Which images to label next: those that stand for many others, of which the model is unsure.

This is greedy coverage, as in MaxHerding (Bae, Noh and Sutherland), weighted by uncertainty as in UHerding.
Time and memory grow linearly with the images, since they are covered by way of a sample.
"""

import heapq

import numpy as np
from scipy.special import softmax

from coaching_jax.apps.features.logistic import logistic_regression
from coaching_jax.apps.features.neighbours import nearest
from coaching_jax.data.collection import NO_LABEL

_COVERED = 2000
_INVERSE_DECAY = 10.0


def select(features: np.ndarray, labels: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the rows `candidates`, the best first.

    `features` are projected and of unit length, and `labels` has each row's class or NO_LABEL.
    """
    covered = features[:: 1 + (len(features) - 1) // _COVERED]
    weights = _doubt(features, labels, covered)
    labeled = features[labels != NO_LABEL]
    cover = _similarity(nearest(labeled, 1, covered).cosines[:, 0]) if len(labeled) else np.zeros_like(weights)
    similarities = _similarity(features[candidates] @ covered.T)

    def gain(place: int) -> float:
        return float((similarities[place] - cover).clip(0) @ weights)

    # A gain can only shrink. So one that is still the largest once it is brought up to date is the best.
    stale = [(-gain(place), place) for place in range(len(candidates))]
    heapq.heapify(stale)
    chosen: list[int] = []
    while stale and len(chosen) < count:
        _, place = heapq.heappop(stale)
        fresh = (-gain(place), place)
        if stale and fresh > stale[0]:
            heapq.heappush(stale, fresh)
        else:
            chosen.append(place)
            cover = np.maximum(cover, similarities[place])
    return candidates[chosen]


def _similarity(cosines: np.ndarray) -> np.ndarray:
    """exp(-distance²), in place."""
    cosines -= 1
    cosines *= 2
    return np.exp(cosines, out=cosines)


def _doubt(features: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """For each query, 1 less the margin between its two likeliest classes. All are 1 until two classes have a label."""
    labeled = np.flatnonzero(labels != NO_LABEL)
    classes, numbered = np.unique(labels[labeled], return_inverse=True)
    if len(classes) < 2:
        return np.ones(len(queries), np.float32)
    beliefs = softmax(logistic_regression(features[labeled], numbered, _INVERSE_DECAY).logits(queries), axis=-1)
    second, first = np.partition(beliefs, -2)[:, -2:].T
    return 1 - (first - second)
