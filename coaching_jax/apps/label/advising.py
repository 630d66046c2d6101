"""From features and the labels so far to all that the page shows of the model. It learns as `fit` does."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from scipy.special import softmax

from coaching_jax.apps.features.learning import Task
from coaching_jax.apps.features.projection import Projection
from coaching_jax.apps.features.selection import select
from coaching_jax.apps.fit.frozen import calibrated
from coaching_jax.apps.fit.verdict import accuracy_interval
from coaching_jax.apps.label.messages import Advice, Snapshot
from coaching_jax.data.collection import NO_LABEL, number_classes
from coaching_jax.inference import review
from coaching_jax.training.settings import Settings

_POOL = 3000  # unlabeled images to learn from, so that the model keeps up
_SUGGESTED = 40
_UNLIKE = 96
_FEWEST_TO_SCORE = 5
_FEWEST_FOR_A_TREND = 3  # labels a class


def suggestions(features: np.ndarray, encoded: np.ndarray, snapshot: Snapshot, reserved: Collection[int]) -> Advice:
    """The quick part, which needs no model. `encoded` are the images that have features, in a random order."""
    rows, classes, labels = _rows(encoded, snapshot)
    is_open = (labels == NO_LABEL) & ~np.isin(rows, [*reserved, *snapshot.skipped])
    if not is_open.any():
        return Advice()
    projected = Projection.of(features, rows, len(classes)).projected(features[rows])
    return Advice(suggestions=tuple(rows[select(projected, labels, np.flatnonzero(is_open), _SUGGESTED)].tolist()))


def with_a_model(
    advice: Advice,
    features: np.ndarray,
    encoded: np.ndarray,
    snapshot: Snapshot,
    recipe: Settings,
    copy_of: Mapping[int, int],
) -> Advice:
    """`copy_of` gives, for a labeled image, the first one that is the same picture."""
    rows, classes, labels = _rows(encoded, snapshot)
    if len(classes) < 2:
        return advice
    groups = np.array([copy_of.get(image, image) for image in rows.tolist()])
    task = Task(features[rows], labels, len(classes), recipe, groups=groups)
    drawn = np.flatnonzero(np.isin(rows, list(snapshot.random)))
    is_random = np.isin(
        np.arange(len(rows)), drawn[np.unique(groups[drawn], return_index=True)[1]]
    )  # each picture once
    head, held_out = calibrated(task, task.learn().classifier, is_random[task.held_out])
    projected = task.projection.projected(features[encoded])
    beliefs = softmax(head.logits(projected), axis=-1)
    guesses = np.full(len(features), NO_LABEL)
    guesses[encoded] = beliefs.argmax(axis=1)
    confidences = np.zeros(len(features), np.float32)
    confidences[encoded] = beliefs.max(axis=1)

    doubted = review.suspect_labels(softmax(held_out, axis=-1), labels[task.held_out])
    # If random labels were corrected only where the model disagrees, they would flatter it.
    doubted = doubted[~np.isin(rows[task.held_out[doubted]], list(snapshot.random))]
    suspects = {int(rows[task.held_out[place]]): classes[held_out[place].argmax()] for place in doubted}
    strangest_first = encoded[review.farthest_first(features[encoded], features[rows[task.labeled]])]
    unlike = strangest_first[~np.isin(strangest_first, [*snapshot.labels, *snapshot.left_out])][:_UNLIKE]
    is_right = np.zeros(len(rows), bool)  # without a class's only label, the model would not have known the class
    is_right[task.held_out] = held_out.argmax(axis=1) == labels[task.held_out]
    return dataclasses.replace(
        advice,
        labels=len(task.labeled),
        classes=classes,
        guesses=guesses,
        confidences=confidences,
        suspects=suspects,
        unlike=tuple(unlike.tolist()),
        accuracy=_accuracy(is_right[is_random]),
        changed_share=_changed_share(task, guesses[rows]),
    )


def _rows(encoded: np.ndarray, snapshot: Snapshot) -> tuple[np.ndarray, tuple[str, ...], np.ndarray]:
    """The images to learn from, with the labeled ones first and in their order; the classes; and each image's label."""
    has_features = set(encoded.tolist())
    labeled = [image for image in snapshot.labels if image in has_features]
    unlabeled = encoded[~np.isin(encoded, [*labeled, *snapshot.left_out])][:_POOL]
    classes, labels = number_classes([snapshot.labels[image] for image in labeled] + [None] * len(unlabeled))
    return np.concatenate([np.array(labeled, np.int64), unlabeled]), classes, labels


def _accuracy(hits: np.ndarray) -> dict[str, Any] | None:
    if len(hits) < _FEWEST_TO_SCORE:
        return None
    return {
        "top1": float(hits.mean()),
        "interval": accuracy_interval(hits, is_cross_validated=True),
        "examples": len(hits),
    }


def _changed_share(task: Task, guesses: np.ndarray) -> float | None:
    """A few random labels cannot show a gain of a point or two. How many guesses still change can."""
    if len(task.labeled) < _FEWEST_FOR_A_TREND * task.num_classes or len(task.labeled) == len(guesses):
        return None
    earlier = np.where(np.arange(len(guesses)) < 2 * len(task.labeled) // 3, task.labels, NO_LABEL)
    if len(np.unique(earlier[earlier != NO_LABEL])) < task.num_classes:
        return None
    then = dataclasses.replace(task, labels=earlier)
    earlier_guesses = then.learn().classifier.logits(then.projection.projected(task.features)).argmax(axis=1)
    return float(np.mean((earlier_guesses != guesses)[len(task.labeled) :]))
