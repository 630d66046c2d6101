"""The sources of the teacher's first opinion. Each is a kernel: projected features times it are logits.

`labels` has an entry for each row of the features: its class, or NO_LABEL.
"""

import numpy as np

from coaching_jax.apps.features.graph import Graph
from coaching_jax.apps.features.logistic import logistic_regression
from coaching_jax.apps.features.projection import to_unit_length
from coaching_jax.data.collection import NO_LABEL

_KEPT_SHARE = 0.9  # of each class's guesses, by margin
_KEPT_SHARE_OF_NAMES = 0.8
_MAX_KEPT = 2000  # or 20 a class. More change a linear fit little
_WEIGHT_OF_LABELS = 0.4
_INVERSE_DECAY = 1000  # against a loss whose weights sum to 1
_INVERSE_DECAY_OF_LABELS = 10  # against a loss that is summed over the labels
_NEIGHBOURS_SHARE = 0.5
_SMOOTHING_OF_NAMES = 0.7


def of_graph(graph: Graph, features: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Fitted to the labels, and to the spread labels that won by the widest margins."""
    is_unlabeled = labels[graph.rows] == NO_LABEL
    nodes, guesses = _surest(graph.propagate(labels, num_classes)[is_unlabeled], _KEPT_SHARE)
    labeled = np.flatnonzero(labels != NO_LABEL)
    shares = (_WEIGHT_OF_LABELS / len(labeled), (1 - _WEIGHT_OF_LABELS) / max(1, len(nodes)))
    return logistic_regression(
        features[np.concatenate([labeled, graph.rows[is_unlabeled][nodes]])],
        np.concatenate([labels[labeled], guesses]),
        _INVERSE_DECAY,
        weights=np.repeat(shares, [len(labeled), len(nodes)]),
        bias=False,
    ).kernel


def of_labels(graph: Graph, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fitted to the labels alone. Each image is first moved toward its neighbours, which evens out its accidents."""
    labeled = np.flatnonzero(labels != NO_LABEL)
    typical = features[labeled] + _NEIGHBOURS_SHARE * (graph.neighbourhoods(labeled, features) - features[labeled])
    return logistic_regression(to_unit_length(typical), labels[labeled], _INVERSE_DECAY_OF_LABELS, bias=False).kernel


def of_names(graph: Graph, features: np.ndarray, name_logits: np.ndarray) -> np.ndarray:
    """Fitted to the text tower's opinion, once each name's general appeal is taken off and neighbours have agreed."""
    logits = name_logits[graph.rows]
    smoothed = graph.smooth(logits - logits.mean(axis=0), _SMOOTHING_OF_NAMES)
    nodes, guesses = _surest(smoothed, _KEPT_SHARE_OF_NAMES)
    for label in np.setdiff1d(np.arange(logits.shape[1]), guesses):  # a class that won nowhere takes its best image
        nodes = np.append(nodes, smoothed[:, label].argmax())
        guesses = np.append(guesses, label)
    return logistic_regression(features[graph.rows[nodes]], guesses, _INVERSE_DECAY / len(nodes), bias=False).kernel


def _surest(scores: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Of each class, that share of its rows which it won by the widest margins. Gives the rows and their classes."""
    guesses = scores.argmax(axis=1)
    second, first = np.partition(scores, -2)[:, -2:].T
    margins = first - second
    stride = 1 + len(scores) // max(_MAX_KEPT, 20 * scores.shape[1])
    kept = []
    for label in range(scores.shape[1]):
        rows = np.flatnonzero((margins > 0) & (guesses == label))
        surest_first = rows[np.argsort(-margins[rows], kind="stable")]
        kept.append(surest_first[: round(share * len(rows)) : stride])
    rows = np.concatenate(kept)
    return rows, guesses[rows]
