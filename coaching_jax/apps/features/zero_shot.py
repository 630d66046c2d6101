"""What the classes' names say about each row. A named class may be rare in the pool, or absent from it."""

import numpy as np
from sklearn.metrics import silhouette_score

from coaching_jax.apps.features.logistic import calibration_scale
from coaching_jax.apps.features.neighbours import nearest_neighbours
from coaching_jax.data.collection import NO_LABEL

_NEIGHBOURS = 10
_CLEAR_MARGIN = 2  # in logits
_CLEARLY_TIGHTER = 1.1  # a ratio of silhouettes. Losing a small class often raises the silhouette a little
_MAX_LABELS_FROM_A_NAME = 64


def denoised(name_logits: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Averages zero-shot logits over neighbours, and removes the appeal that each name has for any image."""
    num_classes = name_logits.shape[1]
    neighbours, _ = nearest_neighbours(features, min(_NEIGHBOURS, len(features) // (2 * num_classes)))
    logits = (name_logits + name_logits[neighbours].sum(axis=1)) / (1 + neighbours.shape[1])
    for_any_mix = logits - _appeal(logits)
    if len(np.unique(for_any_mix.argmax(axis=1))) == 1:
        return for_any_mix
    # Names that say little do better if they are taken to be equally common. The clusters show whether they are.
    for_an_even_mix = logits - logits.mean(axis=0)
    is_skewed = _silhouette(features, for_any_mix) > _CLEARLY_TIGHTER * _silhouette(features, for_an_even_mix)
    return for_any_mix if is_skewed else for_an_even_mix


def _appeal(logits: np.ndarray) -> np.ndarray:
    """Returns each name's mean logit on the rows where it clearly loses, which does not depend on its class's share."""
    is_lost = logits < logits.max(axis=1, keepdims=True) - _CLEAR_MARGIN
    # Each name gets one more row, at the level of all losing names, since it may lose nowhere.
    overall = logits[is_lost].mean() if is_lost.any() else 0
    return (logits.sum(axis=0, where=is_lost) + overall) / (is_lost.sum(axis=0) + 1)


def _silhouette(features: np.ndarray, logits: np.ndarray) -> float:
    labels = logits.argmax(axis=1)
    return silhouette_score(features, labels, metric="cosine") if 1 < len(np.unique(labels)) < len(labels) else -1


def name_weight(name_logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the weight of the names' logits. It falls as the labels grow in number, or contradict the names."""
    is_labeled = labels != NO_LABEL
    agreement = calibration_scale(name_logits[is_labeled], labels[is_labeled])
    return agreement**2 / (1 + float(is_labeled.sum()) / name_logits.shape[1])


def labels_from_names(name_logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Gives each class without a label the clearer half of the unlabeled rows that its name wins.

    Beside the user's own labels it gets only the clearest, so that guesses do not outweigh those.
    """
    limit = _MAX_LABELS_FROM_A_NAME if np.all(labels == NO_LABEL) else 1
    labels = labels.copy()
    second, first = np.partition(name_logits, -2)[:, -2:].T
    clearest_first = np.argsort(second - first, kind="stable")
    candidates = clearest_first[labels[clearest_first] == NO_LABEL]
    winners = name_logits[candidates].argmax(axis=1)
    for label in np.setdiff1d(winners, labels):
        won = candidates[winners == label]
        labels[won[: min(limit, (len(won) + 1) // 2)]] = label
    return labels
