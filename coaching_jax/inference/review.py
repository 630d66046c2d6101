"""Which images a person should look at. Each function takes arrays with a row for each image, and ranks the rows."""

import numpy as np
import scipy.special
from sklearn.preprocessing import normalize

_DOUBTED_BELOW = 0.2  # of the belief in the best class
_MAX_COMPARED = 5000
_BLOCK = 2048


def suspect_labels(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The labels that the model firmly contradicts, worst first. It should not have learned from them."""
    belief = probabilities[np.arange(len(labels)), labels]
    contradicted = np.flatnonzero(belief < _DOUBTED_BELOW * probabilities.max(axis=1))
    return contradicted[np.argsort(belief[contradicted], kind="stable")]


def mistakes(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The most confident first."""
    wrong = np.flatnonzero(probabilities.argmax(axis=1) != labels)
    return wrong[np.argsort(-probabilities[wrong].max(axis=1))]


def spread_by_entropy(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced, from the lowest entropy to the highest."""
    ranks = np.linspace(0, len(probabilities) - 1, min(count, len(probabilities)))
    return np.argsort(entropy(probabilities))[ranks.round().astype(int)]


def farthest_first(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The furthest from any `known` row first. Confidence would not do: a model is as sure of classes it never saw."""
    directions = normalize(known[:: 1 + len(known) // _MAX_COMPARED])
    if not len(features):
        return np.zeros(0, int)
    nearest = [(normalize(block) @ directions.T).max(axis=1) for block in blocks(features)]
    return np.argsort(np.concatenate(nearest))


def entropy(probabilities: np.ndarray) -> np.ndarray:
    return scipy.special.entr(probabilities).sum(axis=-1)


def blocks(rows: np.ndarray) -> list[np.ndarray]:
    """For work whose result would not fit in memory for all rows at once."""
    return np.array_split(rows, 1 + len(rows) // _BLOCK)
