"""Selects the images to label next: those that are similar to many images on which the model is uncertain.

This is greedy coverage, as in MaxHerding (Bae, Noh and Sutherland), weighted by uncertainty as in UHerding. Coverage
alone favours large classes. So images in dense regions count less, and some choices explore: they take the image that
is least like any chosen one, as in k-center (Sener and Savarese, 2018).
Time and memory grow linearly with the images, since coverage is measured on a sample.
"""

import heapq

import numpy as np
from scipy.special import softmax
from sklearn.metrics.pairwise import pairwise_distances_argmin_min, rbf_kernel

from coaching_jax.apps.features.logistic import logistic_regression
from coaching_jax.data.collection import NO_LABEL

_MAX_COVERED = 2000
_C = 10.0
_GAMMA = 2
_EXPLORE_EVERY = 4


def select(features: np.ndarray, labels: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` of the rows `candidates`, the best first. `features` are projected, of unit length."""
    covered = features[:: 1 + (len(features) - 1) // _MAX_COVERED]
    weights = _uncertainty(features, labels, covered) / rbf_kernel(covered, gamma=_GAMMA).sum(axis=1)
    labeled = features[labels != NO_LABEL]
    choices = features[candidates]
    coverage = _similarity_to_nearest(covered, labeled)
    familiarity = _similarity_to_nearest(choices, labeled)
    similarities = rbf_kernel(choices, covered, gamma=_GAMMA)

    def gain(index: int) -> float:
        return float((similarities[index] - coverage).clip(0) @ weights)

    heap = [(-gain(index), index) for index in range(len(candidates))]
    heapq.heapify(heap)
    chosen: list[int] = []

    def best_cover() -> int:
        """Lazy greedy search: gains only shrink, so one that is still the largest after an update is the best."""
        while True:
            _, index = heapq.heappop(heap)
            if index in chosen:
                continue
            fresh = (-gain(index), index)
            if not heap or fresh <= heap[0]:
                return index
            heapq.heappush(heap, fresh)

    # Turns count the labels too, so that rounds of any size explore equally often.
    for turn in len(labeled) + 1 + np.arange(min(count, len(candidates))):
        index = best_cover() if turn % _EXPLORE_EVERY else int(familiarity.argmin())
        chosen.append(index)
        coverage = np.maximum(coverage, similarities[index])
        familiarity = np.maximum(familiarity, rbf_kernel(choices, choices[[index]], gamma=_GAMMA)[:, 0])
        familiarity[index] = np.inf
    return candidates[chosen]


def _similarity_to_nearest(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    if not len(others):
        return np.zeros(len(points), np.float32)
    _, distances = pairwise_distances_argmin_min(points, others)
    return np.exp(-_GAMMA * distances**2).astype(np.float32)


def _uncertainty(features: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns 1 minus the margin between each query's two top classes. It is 1 until two classes have a label."""
    labeled = np.flatnonzero(labels != NO_LABEL)
    classes, class_indices = np.unique(labels[labeled], return_inverse=True)
    if len(classes) < 2:
        return np.ones(len(queries), np.float32)
    probabilities = softmax(logistic_regression(features[labeled], class_indices, _C).logits(queries), axis=-1)
    second, first = np.partition(probabilities, -2)[:, -2:].T
    return 1 - (first - second)
