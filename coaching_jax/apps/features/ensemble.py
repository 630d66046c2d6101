"""The three base classifiers that initialise the teacher, and their weights in that ensemble.

Each base classifier is a kernel without a bias: the projected features times it are logits.
"""

from typing import NamedTuple

import numpy as np
import scipy.stats
from sklearn.metrics import pairwise_distances_argmin

from coaching_jax.apps.features.graph import Graph
from coaching_jax.apps.features.logistic import fit_logit_weights, logistic_regression
from coaching_jax.apps.features.projection import to_unit_length
from coaching_jax.data.collection import NO_LABEL

_GRAPH_KEPT_SHARE = 0.9  # of each class's pseudo labels, by margin
_NAMES_KEPT_SHARE = 0.8
_MAX_PSEUDO_LABELS = 2000  # or 20 a class. More hardly change a linear classifier
_WEIGHT_OF_TRUE_LABELS = 0.4
_PSEUDO_LABELS_C = 1000  # for a loss that is a weighted mean
_TRUE_LABELS_C = 10  # for a loss that is a sum
_FEATURE_SMOOTHING = 0.5
_NAME_SMOOTHING = 0.7

_PRIOR_PRECISION = 30.0  # of the normal prior around the default weights
_NAMES_PRIOR_PRECISION = 2.0
_NAMES_WEIGHT = 0.9
_NAMES_WEIGHT_WITHOUT_LABELS = 2.0  # the other classifiers then learn only from labels that the names assigned
_LOGIT_SCALE = 1.5  # of the ensemble, when it predicts held-out labels
_STUDENT_FADES_IN = (0.5, 0.68)  # between these values of the pool's class balance


class EnsembleWeights(NamedTuple):
    graph: float
    labels: float
    names: float


def graph_classifier(graph: Graph, features: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Fits the labels together with the most confident pseudo labels from label propagation."""
    is_unlabeled = labels[graph.rows] == NO_LABEL
    nodes, pseudo_labels = _most_confident(graph.propagate(labels, num_classes)[is_unlabeled], _GRAPH_KEPT_SHARE)
    labeled = np.flatnonzero(labels != NO_LABEL)
    weights = (_WEIGHT_OF_TRUE_LABELS / len(labeled), (1 - _WEIGHT_OF_TRUE_LABELS) / max(1, len(nodes)))
    return logistic_regression(
        features[np.concatenate([labeled, graph.rows[is_unlabeled][nodes]])],
        np.concatenate([labels[labeled], pseudo_labels]),
        _PSEUDO_LABELS_C,
        weights=np.repeat(weights, [len(labeled), len(nodes)]),
        bias=False,
    ).kernel


def label_classifier(graph: Graph, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fits the labels alone. Each image is first moved toward its neighbours, which averages out its noise."""
    labeled = np.flatnonzero(labels != NO_LABEL)
    smoothed = features[labeled] + _FEATURE_SMOOTHING * (graph.neighbour_means(labeled, features) - features[labeled])
    return logistic_regression(to_unit_length(smoothed), labels[labeled], _TRUE_LABELS_C, bias=False).kernel


def name_classifier(graph: Graph, features: np.ndarray, name_logits: np.ndarray) -> np.ndarray:
    """Fits the most confident zero-shot predictions, once they are centred by class and smoothed over the graph."""
    logits = name_logits[graph.rows]
    smoothed = graph.smooth(logits - logits.mean(axis=0), _NAME_SMOOTHING)
    nodes, pseudo_labels = _most_confident(smoothed, _NAMES_KEPT_SHARE)
    missing = np.setdiff1d(np.arange(logits.shape[1]), pseudo_labels)  # each such class takes its best image
    nodes = np.concatenate([nodes, smoothed[:, missing].argmax(axis=0)])
    pseudo_labels = np.concatenate([pseudo_labels, missing])
    return logistic_regression(
        features[graph.rows[nodes]], pseudo_labels, _PSEUDO_LABELS_C / len(nodes), bias=False
    ).kernel


def default_weights(labels_per_class: float, name_logits: np.ndarray | None, labels: np.ndarray) -> EnsembleWeights:
    """With fewer labels, the graph and the names count more. The names count as far as they predict `labels`."""
    graph = 1 / (1 + labels_per_class**1.5 / 3)
    if name_logits is None:
        return EnsembleWeights(graph, 1 - graph, 0.0)
    (agreement,) = fit_logit_weights(name_logits[None], labels, [1.0], _NAMES_PRIOR_PRECISION)
    names = _NAMES_WEIGHT if len(labels) else _NAMES_WEIGHT_WITHOUT_LABELS
    return EnsembleWeights(graph, 1 - graph, names * agreement**2 * graph**0.5)


def fitted_weights(default: EnsembleWeights, held_out_logits: np.ndarray, labels: np.ndarray) -> EnsembleWeights:
    """Fits the weights to the base classifiers' out-of-fold logits, which have the shape (3, labels, classes)."""
    weights = fit_logit_weights(held_out_logits, labels, _LOGIT_SCALE * np.array(default), _PRIOR_PRECISION)
    return EnsembleWeights(*(weights / _LOGIT_SCALE).tolist())


def student_share(features: np.ndarray, labels: np.ndarray) -> float:
    """Returns the student's weight in the final model, which falls from 1 to 0 as one class comes to fill the pool.

    The graph and the student would spread that class's images over all classes. The labels cannot reveal this, since
    the user chose them class by class. So each unlabeled row is assigned to the nearest class mean. That needs no
    centring, which a dominant class would distort.
    """
    is_labeled = labels != NO_LABEL
    if is_labeled.all():
        return 1.0
    means = np.array([features[labels == label].mean(axis=0) for label in np.unique(labels[is_labeled])])
    counts = np.bincount(pairwise_distances_argmin(features[~is_labeled], means))
    balance = np.exp(scipy.stats.entropy(counts)) / len(means)  # 1 for equal counts, and 1 / classes at the least
    return float(np.interp(balance, _STUDENT_FADES_IN, (0, 1)))


def _most_confident(scores: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `share` of each class's rows with the widest margins, and their classes."""
    predicted = scores.argmax(axis=1)
    second, first = np.partition(scores, -2)[:, -2:].T
    margins = first - second
    stride = 1 + len(scores) // max(_MAX_PSEUDO_LABELS, 20 * scores.shape[1])
    kept = []
    for label in range(scores.shape[1]):
        rows = np.flatnonzero((margins > 0) & (predicted == label))
        widest_first = rows[np.argsort(-margins[rows], kind="stable")]
        kept.append(widest_first[: round(share * len(rows)) : stride])
    rows = np.concatenate(kept)
    return rows, predicted[rows]
