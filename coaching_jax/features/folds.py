"""Which labels cross-validation holds out in turn."""

import numpy as np

_FOLDS = 5


def make_folds(labels: np.ndarray, seed: int) -> list[np.ndarray]:
    """Masks over `labels`, with the classes in proportion. A class's only label is in none."""
    ties = np.random.RandomState(seed).permutation(len(labels))
    by_class = np.lexsort((ties, labels))
    spare = by_class[np.bincount(labels)[labels[by_class]] > 1]
    places = np.arange(len(labels))
    return [np.isin(places, spare[fold::_FOLDS]) for fold in range(min(_FOLDS, len(spare)))]
