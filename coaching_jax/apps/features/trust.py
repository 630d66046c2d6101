"""How far to trust each adviser, and how sure a model may be. Both are weights on logits, fitted on held-out labels."""

from typing import NamedTuple

import numpy as np
import scipy.special

from coaching_jax.apps.features.logistic import fit_logit_weights
from coaching_jax.data.collection import NO_LABEL

_FIRMNESS = 30.0  # of the default weights: what moving one of them by 1 costs, twice, in the labels' log-likelihood
_FIRMNESS_OF_NAMES = 2.0
_NAMES = 0.9
_NAMES_WITH_NO_LABEL = 2.0  # the other advisers then have only stand-ins, which the names chose
_SHARPNESS = 1.5  # of the advisers' mix, when it is to predict held-out labels
_LOPSIDED = 0.5
_EVEN_ENOUGH = 0.68


class Trust(NamedTuple):
    graph: float
    labels: float
    names: float


def default_trust(labels_a_class: float, name_logits: np.ndarray | None, labels: np.ndarray) -> Trust:
    """The fewer the labels, the more the graph and the names count. The names count as they predict `labels`."""
    graph = 1 / (1 + labels_a_class**1.5 / 3)
    if name_logits is None:
        return Trust(graph, 1 - graph, 0.0)
    (aptness,) = fit_logit_weights(name_logits[None], labels, [1.0], _FIRMNESS_OF_NAMES)
    weight = _NAMES if len(labels) else _NAMES_WITH_NO_LABEL
    return Trust(graph, 1 - graph, weight * aptness**2 * graph**0.5)


def learned_trust(default: Trust, held_out: np.ndarray, labels: np.ndarray) -> Trust:
    """`held_out` has the logits of each adviser for labels that it has not seen, in the shape (3, labels, classes)."""
    weights = fit_logit_weights(held_out, labels, _SHARPNESS * np.array(default), _FIRMNESS) / _SHARPNESS
    return Trust(*weights.tolist())


def evenness(features: np.ndarray, labels: np.ndarray) -> float:
    """1 if the unlabeled rows are shared evenly among the classes, and 1 / classes if one has them all.

    Each goes to the nearest mean of a class's labeled rows. That needs no centre, which one large class would drag
    into its midst, and the labels cannot show this fault themselves: the user chose them class by class.
    """
    is_labeled = labels != NO_LABEL
    if is_labeled.all():
        return 1.0
    means = np.array([features[labels == label].mean(axis=0) for label in np.unique(labels[is_labeled])])
    nearest = np.argmax(features @ means.T - np.sum(means**2, axis=1) / 2, axis=1)
    return float(np.exp(scipy.special.entr(np.bincount(nearest[~is_labeled]) / np.sum(~is_labeled)).sum()) / len(means))


def share_of_student(evenness: float) -> float:
    """The graph and the student share one class's images out among all. In such a pool, the labels alone do better."""
    return float(np.clip((evenness - _LOPSIDED) / (_EVEN_ENOUGH - _LOPSIDED), 0, 1))
