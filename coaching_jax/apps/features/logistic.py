"""Logistic regression: what a user would do without this package, and so the baseline of every fit."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

_INVERSE_DECAYS = (10, 1, 100, 0.1, 1000)  # scikit-learn's C. The first of equals wins
_TOLERANCES = {"maxiter": 200, "gtol": 1e-4, "ftol": 1e-14}
# The matrices are small, and the idle threads of NumPy and of SciPy would spin against each other.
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
    held_out: np.ndarray  # the logits of each fold's examples in turn, when it was held out


def logistic_regression(
    features: np.ndarray, labels: np.ndarray, inverse_decay: float, weights: np.ndarray | float = 1, bias: bool = True
) -> Linear:
    """scikit-learn's objective and solver. Its own takes seconds to import, and longer to check than to solve these.

    Every class must be among `labels`.
    """
    truth = labels == np.arange(labels.max() + 1)[:, None]
    shares = np.broadcast_to(weights, len(labels)).astype(np.float64)
    # For two classes scikit-learn has one vector, and these two are its halves.
    decay = (2 if len(truth) == 2 else 1) / (inverse_decay * shares.sum())
    shares /= shares.sum()
    inputs = np.vstack([features.T, np.full(len(labels), float(bias))])
    decays = np.append(np.full(features.shape[1], decay), 0)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        both = flat.reshape(len(truth), -1)
        logits = both @ inputs
        logits -= logits.max(axis=0)
        odds = np.exp(logits)
        totals = odds.sum(axis=0)
        loss = shares @ (np.log(totals) - (logits * truth).sum(axis=0)) + np.sum(decays * both**2) / 2
        gradient = (shares * (odds / totals - truth)) @ inputs.T + decays * both
        return loss, gradient.ravel()

    with _THREAD_POOLS.limit(limits=1):
        start = np.zeros(len(truth) * len(inputs))
        solved = scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=_TOLERANCES)
    both = solved.x.reshape(len(truth), -1).astype(np.float32)
    return Linear(both[:, :-1].T, both[:, -1])


def tuned_baseline(features: np.ndarray, labels: np.ndarray, folds: list[np.ndarray]) -> Baseline:
    """On labeled examples, with the decay that cross-validates best."""
    basis = np.linalg.qr(features.T)[0]  # of their span. In it the regression is the same, and often much smaller
    features = features @ basis
    truth = np.concatenate([labels[:0], *(labels[fold] for fold in folds)])

    def cross_validated(inverse_decay: float) -> np.ndarray:
        logits = [np.zeros((0, labels.max() + 1), np.float32)]
        for fold in folds:
            logits.append(logistic_regression(features[~fold], labels[~fold], inverse_decay).logits(features[fold]))
        return np.concatenate(logits)

    held_out = {inverse_decay: cross_validated(inverse_decay) for inverse_decay in _INVERSE_DECAYS}
    best = max(held_out, key=lambda inverse_decay: np.sum(held_out[inverse_decay].argmax(axis=1) == truth))
    kernel, bias = logistic_regression(features, labels, best)
    return Baseline(Linear(basis @ kernel, bias), held_out[best])


_DEFAULT_SCALE = 0.6
_FIRMNESS_OF_SCALE = 4.0


def calibration_scale(held_out: np.ndarray, labels: np.ndarray, default: float = _DEFAULT_SCALE) -> float:
    """The factor on logits that makes confidence match accuracy: an inverse temperature (Guo et al., 2017).

    `labels` are classes, or a row of probabilities for each example.
    """
    (scale,) = fit_logit_weights(held_out[None], labels, [default], _FIRMNESS_OF_SCALE, least=0.02)
    return float(scale)


def fit_logit_weights(
    logits: np.ndarray, labels: np.ndarray, defaults: ArrayLike, firmness: float, least: float = 1e-3
) -> np.ndarray:
    """The most probable weights of several `logits`, given the labels and a normal prior about `defaults`."""
    start = np.array(defaults, np.float64)
    truth = labels if labels.ndim == 2 else labels[:, None] == np.arange(logits.shape[-1])

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_beliefs = scipy.special.log_softmax(np.tensordot(weights, logits, 1), axis=1)
        loss = -np.sum(truth * log_beliefs) + firmness / 2 * np.sum((weights - start) ** 2)
        return loss, np.tensordot(logits, np.exp(log_beliefs) - truth) + firmness * (weights - start)

    if not len(labels):
        return start
    bounds = [(least if default else 0, None) for default in start]
    return scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds).x
