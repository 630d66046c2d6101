"""Which labels cross-validation holds out in turn."""

import numpy as np

_FOLDS = 5


def make_folds(labels: np.ndarray, seed: int, groups: np.ndarray | None = None) -> list[np.ndarray]:
    """Masks over `labels`, with the classes in proportion. Labels with one number in `groups` stay together.

    No fold takes all of a class, so a class's only label, or only group, is in none.
    """
    _, firsts, group_of = np.unique(np.arange(len(labels)) if groups is None else groups, True, True)
    group_labels = labels[firsts]
    ties = np.random.RandomState(seed).permutation(len(firsts))
    by_class = np.lexsort((ties, group_labels))
    spare = by_class[np.bincount(group_labels)[group_labels[by_class]] > 1]
    folds = []
    for number in range(min(_FOLDS, len(spare))):
        fold = np.isin(group_of, spare[number::_FOLDS])
        emptied = ~np.isin(labels, labels[~fold])  # by groups that have labels of several classes
        folds.append(fold & ~np.isin(group_of, group_of[emptied]))
    return [fold for fold in folds if fold.any()]
