"""Ranks images for a person to review. Each ranking takes arrays with a row for each image, and returns indices."""

import numpy as np
import scipy.special
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.preprocessing import normalize

_SUSPECT_RATIO = 0.2
_MAX_COMPARED = 5000


def suspect_labels(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A label is suspect if its out-of-fold probability is less than a fifth of the top class's. The worst is first."""
    of_label = probabilities[np.arange(len(labels)), labels]
    suspects = np.flatnonzero(of_label < _SUSPECT_RATIO * probabilities.max(axis=1))
    return suspects[np.argsort(of_label[suspects], kind="stable")]


def mistakes(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the wrong predictions, the most confident first."""
    wrong = np.flatnonzero(probabilities.argmax(axis=1) != labels)
    return wrong[np.argsort(-probabilities[wrong].max(axis=1))]


def spread_by_entropy(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` predictions at evenly spaced ranks, from the lowest entropy to the highest."""
    ranks = np.linspace(0, len(probabilities) - 1, min(count, len(probabilities)))
    return np.argsort(entropy(probabilities))[ranks.round().astype(int)]


def farthest_first(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Ranks the rows by their cosine distance from the nearest `known` row. It is empty if either array is."""
    if not len(features) or not len(known):
        return np.zeros(0, int)
    sample = known[:: 1 + len(known) // _MAX_COMPARED]
    _, distances = pairwise_distances_argmin_min(normalize(features), normalize(sample))
    return np.argsort(-distances)


def entropy(probabilities: np.ndarray) -> np.ndarray:
    return scipy.special.entr(probabilities).sum(axis=-1)
