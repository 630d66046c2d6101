"""Selects the images to label next: those that are similar to many images on which the model is uncertain.

This is greedy coverage, as in MaxHerding (Bae, Noh and Sutherland), weighted by uncertainty as in UHerding.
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


def select(features: np.ndarray, labels: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` of the rows `candidates`, the best first. `features` are projected, of unit length."""
    covered = features[:: 1 + (len(features) - 1) // _MAX_COVERED]
    weights = _uncertainty(features, labels, covered)
    labeled = features[labels != NO_LABEL]
    coverage = np.zeros_like(weights)  # each covered image's similarity to the nearest labeled one
    if len(labeled):
        _, distances = pairwise_distances_argmin_min(covered, labeled)
        coverage = np.exp(-(distances**2)).astype(np.float32)
    similarities = rbf_kernel(features[candidates], covered, gamma=1)

    def gain(index: int) -> float:
        return float((similarities[index] - coverage).clip(0) @ weights)

    # Lazy greedy search: gains only shrink, so one that is still the largest after an update is the best.
    heap = [(-gain(index), index) for index in range(len(candidates))]
    heapq.heapify(heap)
    chosen: list[int] = []
    while heap and len(chosen) < count:
        _, index = heapq.heappop(heap)
        fresh = (-gain(index), index)
        if heap and fresh > heap[0]:
            heapq.heappush(heap, fresh)
        else:
            chosen.append(index)
            coverage = np.maximum(coverage, similarities[index])
    return candidates[chosen]


def _uncertainty(features: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns 1 minus the margin between each query's two top classes. It is 1 until two classes have a label."""
    labeled = np.flatnonzero(labels != NO_LABEL)
    classes, class_indices = np.unique(labels[labeled], return_inverse=True)
    if len(classes) < 2:
        return np.ones(len(queries), np.float32)
    probabilities = softmax(logistic_regression(features[labeled], class_indices, _C).logits(queries), axis=-1)
    second, first = np.partition(probabilities, -2)[:, -2:].T
    return 1 - (first - second)
