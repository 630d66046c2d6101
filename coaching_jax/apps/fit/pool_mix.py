"""Scores for the pool's mix of classes. Labels are often chosen class by class, so scored images have another mix."""

import numpy as np
import scipy.stats

from coaching_jax.apps.features.self_training import MIN_SHARE
from coaching_jax.apps.fit.result import FitResult
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.inference.scores import sign_test, wilson_interval

SIGNIFICANT = 0.05
# The folds share most of their labels, so their errors are correlated. That lowers the effective sample size.
_CROSS_VALIDATED_SAMPLE_SHARE = 0.68
_MAX_POOL_SAMPLE = 5000


def pool_shares(table: ImageTable, result: FitResult) -> np.ndarray:
    """Returns each class's estimated share of the unlabeled images. If there are none, all shares are 0."""
    unlabeled = table.rows(Role.UNLABELED)
    predicted = result.logits_of(unlabeled[:: 1 + len(unlabeled) // _MAX_POOL_SAMPLE]).argmax(axis=1)
    predicted_shares = np.bincount(predicted, minlength=len(table.classes)) / max(1, len(predicted))
    if result.shares is None or not len(unlabeled):
        return predicted_shares
    # EM drives a rare class's share to 0, even where the model finds some of its images.
    shares = np.maximum(result.shares, np.minimum(predicted_shares, MIN_SHARE / len(table.classes)))
    return shares / shares.sum()


def pool_weights(labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Returns a weight for each scored image, so that each class's images add up to its share of the pool."""
    return shares[labels] / np.bincount(labels)[labels]


def accuracy_interval(hits: np.ndarray, is_cross_validated: bool, weights: np.ndarray | None = None) -> list[float]:
    """Returns Wilson's interval. Weighted images count as Kish's effective sample size."""
    count = len(hits) if weights is None else float(weights.sum() ** 2 / np.sum(weights**2))
    share = _CROSS_VALIDATED_SAMPLE_SHARE if is_cross_validated else 1
    return wilson_interval(float(np.average(hits, weights=weights)), share * count)


def precision(
    is_of_class: np.ndarray, is_predicted: np.ndarray, weights: np.ndarray, is_cross_validated: bool
) -> tuple[float, list[float]] | None:
    """Returns a class's precision in the pool and its interval, or None if the scored images do not define it.

    The interval's ends pair those of the recall with those of the other classes' rate of false alarms.
    """
    own = weights[is_of_class].sum()
    others = weights[~is_of_class].sum()
    if not (own and others and weights[is_predicted].sum()):
        return None
    recalls = np.array(accuracy_interval(is_predicted[is_of_class], is_cross_validated))
    false_alarms = np.array(accuracy_interval(is_predicted[~is_of_class], is_cross_validated, weights[~is_of_class]))
    interval = own * recalls / (own * recalls + others * false_alarms[::-1])
    return float(np.average(is_of_class[is_predicted], weights=weights[is_predicted])), interval.tolist()


def is_shown_worse(logits: np.ndarray, baseline_logits: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> bool:
    """Returns whether a model is significantly less accurate than the baseline, as scored or for the pool's mix."""
    hits = logits.argmax(axis=1) == labels
    baseline_hits = baseline_logits.argmax(axis=1) == labels
    if hits.sum() < baseline_hits.sum() and sign_test(hits, baseline_hits) < SIGNIFICANT:
        return True
    # The sign test with weights, in its normal approximation.
    gains = pool_weights(labels, shares) * (hits.astype(int) - baseline_hits)
    return bool(gains.sum() < scipy.stats.norm.ppf(SIGNIFICANT / 2) * np.linalg.norm(gains))
