"""The teacher's first weights: logistic regression, self-trained on a pool whose class shares are unknown."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from coaching_jax.apps.features.logistic import Linear, logistic_regression

MIN_SHARE = 0.1  # of a class's share in an even pool. It bounds the handicap of a class that seems absent
_C = 10
_ROUNDS = 2
_PSEUDO_LABEL_WEIGHT = 2  # a class's pseudo labels together weigh at most this many times as much as its labels
_PRIOR_WEIGHT = 0.25  # more would raise the accuracy for the pool's mix, and lose the rare classes
_EM_ITERATIONS = 30


class SelfTrained(NamedTuple):
    classifier: Linear  # its bias favours the pool's larger classes
    shares: np.ndarray  # of each class, among the unlabeled rows


def self_train(labeled: np.ndarray, labels: np.ndarray, unlabeled: np.ndarray, name_logits: np.ndarray) -> SelfTrained:
    """Fits a classifier to the labels, and then again to the labels and its own pseudo labels.

    Args:
        labeled: the labeled rows' features, centred between the classes.
        labels: their classes. Every class has at least one.
        unlabeled: the unlabeled rows' features.
        name_logits: zero-shot logits, or zeros, which help to label the unlabeled rows.
    """
    counts = np.bincount(labels)
    num_classes = len(counts)
    # Weighting the classes alike gives logits for an even mix, which is what the estimate of the shares starts from.
    supervised = logistic_regression(labeled, labels, _C, weights=counts.mean() / counts[labels])
    logits = supervised.logits(unlabeled) + name_logits
    # The weight decay makes this classifier underconfident, and more so among more classes.
    shares = estimate_shares(softmax(np.sqrt(num_classes) * logits, axis=1))

    mix = (counts + len(unlabeled) * shares) / (len(labeled) + len(unlabeled))
    reliability = 1 - 1 / counts.mean()  # from one label a class, the estimate is no better than an even mix
    bias = _PRIOR_WEIGHT * reliability * np.log(mix + MIN_SHARE / num_classes)
    bias = (bias - bias.mean()).astype(np.float32)

    features = np.concatenate([labeled, unlabeled])
    class_weight = _PSEUDO_LABEL_WEIGHT * counts.mean()
    for _ in range(_ROUNDS):
        pseudo_labels = (logits + bias).argmax(axis=1)
        # No pseudo label outweighs a label, and no class gains weight by being large.
        pseudo_weights = class_weight / (class_weight + np.bincount(pseudo_labels)[pseudo_labels])
        weights = np.concatenate([np.ones(len(labels)), pseudo_weights])
        kernel, _ = logistic_regression(features, np.concatenate([labels, pseudo_labels]), _C, weights, bias=False)
        logits = unlabeled @ kernel + name_logits
    return SelfTrained(Linear(kernel, bias), shares)


def estimate_shares(probabilities: np.ndarray) -> np.ndarray:
    """Returns the most likely class shares, by EM (Saerens et al., 2002). The probabilities are for an even mix."""
    shares = np.full(probabilities.shape[1], 1 / probabilities.shape[1])
    for _ in range(_EM_ITERATIONS if len(probabilities) else 0):
        posteriors = probabilities * shares
        shares = np.mean(posteriors / posteriors.sum(axis=1, keepdims=True), axis=0)
    return shares
