"""Logistic regression: what a user would do without this package, and so the baseline of every fit."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from coaching_jax.workflows.fit.gathering import Part

_INVERSE_DECAYS = (10, 1, 100, 0.1, 1000)  # scikit-learn's C. The first of equals wins


def logistic_regression(
    features: np.ndarray, labels: np.ndarray, inverse_decay: float, weights: np.ndarray | float = 1, bias: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """A kernel and a bias. Every class must be among `labels`."""
    # Weighting the loss is the same objective as scikit-learn's `C`, an argument that its newer versions drop.
    weights = np.full(len(labels), inverse_decay) * weights
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # few labels look like a regression to it
        model = LogisticRegression(fit_intercept=bias, max_iter=200).fit(features, labels, weights)
    both = np.column_stack([model.coef_, model.intercept_]).astype(np.float32)
    both = np.concatenate([-both, both]) / 2 if len(both) == 1 else both  # two classes share one vector
    return both[:, :-1].T, both[:, -1]


def tuned_logits(
    features: np.ndarray, labeled: Part, folds: list[np.ndarray], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With the decay that cross-validates best: the logits of the labeled images when held out, and those of `rows`."""

    def logits(train: Part, rows: np.ndarray, inverse_decay: float) -> np.ndarray:
        kernel, bias = logistic_regression(features[train.rows], train.labels, inverse_decay)
        return features[rows] @ kernel + bias

    def cross_validated(inverse_decay: float) -> tuple[float, np.ndarray]:
        held_out = np.zeros((len(labeled), labeled.labels.max() + 1), np.float32)
        for fold in folds:
            held_out[fold] = logits(labeled[~fold], labeled.rows[fold], inverse_decay)
        return inverse_decay, held_out

    trials = map(cross_validated, _INVERSE_DECAYS)
    best, held_out = max(trials, key=lambda trial: np.sum(trial[1].argmax(axis=1) == labeled.labels))
    return held_out, logits(labeled, rows, best)
