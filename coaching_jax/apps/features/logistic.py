"""Logistic regression, which is also the baseline of every fit, and temperature scaling."""

import warnings
from typing import NamedTuple

import numpy as np
import scipy.optimize
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

_BASELINE_CS = (10, 1, 100, 0.1, 1000)  # a tie goes to the first
_SCALE_BOUNDS = (0.02, 100)
_SCALE_PRIOR_PRECISION = 4.0
_THREAD_POOLS = ThreadpoolController()


class Linear(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def scaled(self, factor: float) -> "Linear":
        return Linear(np.float32(factor) * self.kernel, np.float32(factor) * self.bias)


class Baseline(NamedTuple):
    classifier: Linear
    held_out_logits: np.ndarray  # of the examples of each fold in turn


def logistic_regression(
    features: np.ndarray, labels: np.ndarray, C: float, weights: np.ndarray | None = None, bias: bool = True
) -> Linear:
    """Fits scikit-learn's classifier, whose `C` is the inverse of the weight decay. Every class must have a label."""
    # The matrices are small, and the idle threads of NumPy and of SciPy would spin against each other.
    # The warnings are about the limit on iterations, and about classes with a single label. Both are expected.
    with _THREAD_POOLS.limit(limits=1), warnings.catch_warnings(action="ignore", category=UserWarning):
        model = LogisticRegression(C=C, fit_intercept=bias, max_iter=200)
        model.fit(features.astype(np.float64), labels, sample_weight=weights)
    kernel = model.coef_.T.astype(np.float32)
    intercept = model.intercept_.astype(np.float32)
    if len(model.classes_) == 2:  # scikit-learn keeps only the difference between the two logits
        halves = np.array([-0.5, 0.5], np.float32)
        return Linear(kernel * halves, intercept * halves)
    return Linear(kernel, intercept)


def tuned_baseline(features: np.ndarray, labels: np.ndarray, folds: list[np.ndarray]) -> Baseline:
    """Fits labeled examples with the C that cross-validates best. Each fold is a mask over the examples."""
    basis = np.linalg.qr(features.T)[0]  # within the examples' span, the problem is the same and often much smaller
    features = features @ basis
    held_out_labels = np.concatenate([labels[:0], *(labels[fold] for fold in folds)])

    def cross_validate(C: float) -> np.ndarray:
        logits = [logistic_regression(features[~fold], labels[~fold], C).logits(features[fold]) for fold in folds]
        return np.concatenate([np.zeros((0, labels.max() + 1), np.float32), *logits])

    held_out_logits = {C: cross_validate(C) for C in _BASELINE_CS}
    best = max(_BASELINE_CS, key=lambda C: np.sum(held_out_logits[C].argmax(axis=1) == held_out_labels))
    kernel, bias = logistic_regression(features, labels, best)
    return Baseline(Linear(basis @ kernel, bias), held_out_logits[best])


def calibration_scale(held_out_logits: np.ndarray, labels: np.ndarray, default: float = 1) -> float:
    """Returns the inverse temperature that makes confidence match accuracy (Guo et al., 2017).

    It has a normal prior around `default`. `labels` holds a class or a row of probabilities for each example.
    """
    if not len(labels):
        return default
    targets = labels if labels.ndim == 2 else labels[:, None] == np.arange(held_out_logits.shape[1])
    logits = held_out_logits.astype(np.float64)

    def loss(scale: float) -> float:
        cross_entropy = -np.sum(targets * log_softmax(scale * logits, axis=1))
        return cross_entropy + _SCALE_PRIOR_PRECISION / 2 * (scale - default) ** 2

    return float(scipy.optimize.minimize_scalar(loss, bounds=_SCALE_BOUNDS).x)
