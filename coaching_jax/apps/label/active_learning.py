"""Computes what the page shows from the features and the labels so far. It trains the same model as `fit`.

`encoded` lists the images that have features, in a random order.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from scipy.special import softmax

from coaching_jax.apps.features.learning import Task
from coaching_jax.apps.features.projection import Projection
from coaching_jax.apps.features.selection import select
from coaching_jax.apps.fit.pool_mix import accuracy_interval
from coaching_jax.apps.label.worker_process import ModelState, Snapshot
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.labels import number_classes
from coaching_jax.inference import review
from coaching_jax.training.settings import Settings

_MAX_UNLABELED = 3000  # to train on, so that the model keeps up with the user
_SUGGESTIONS = 40
_OUTLIERS = 96
_MIN_SCORED = 5
_MIN_LABELS_PER_CLASS_FOR_TREND = 3


def suggest_images(
    features: np.ndarray, encoded: np.ndarray, snapshot: Snapshot, reserved: Collection[int]
) -> tuple[int, ...]:
    """Returns the images to label next. This is quick, since it trains no head."""
    rows, classes, labels = _training_set(encoded, snapshot)
    candidates = np.flatnonzero((labels == NO_LABEL) & ~np.isin(rows, [*reserved, *snapshot.skipped]))
    if not len(candidates):
        return ()
    projected = Projection.of(features, rows, len(classes)).projected(features[rows])
    return tuple(rows[select(projected, labels, candidates, _SUGGESTIONS)].tolist())


def train_and_predict(
    features: np.ndarray, encoded: np.ndarray, snapshot: Snapshot, settings: Settings, copy_of: Mapping[int, int]
) -> ModelState:
    """`copy_of` maps a labeled image to the first of its near copies."""
    rows, classes, labels = _training_set(encoded, snapshot)
    if len(classes) < 2:
        return ModelState()
    groups = np.array([copy_of.get(image, image) for image in rows.tolist()])
    task = Task(features[rows], labels, len(classes), settings, groups=groups)
    is_random = np.isin(rows, list(snapshot.random))
    _, first_of_each_group = np.unique(groups[is_random], return_index=True)
    is_scored = np.isin(rows, rows[is_random][first_of_each_group])
    learned, held_out_logits = task.calibrate(task.learn(), is_scored[task.held_out])

    probabilities = softmax(learned.logits(features[encoded]), axis=1)
    predictions = np.full(len(features), NO_LABEL)
    predictions[encoded] = probabilities.argmax(axis=1)
    confidences = np.zeros(len(features), np.float32)
    confidences[encoded] = probabilities.max(axis=1)

    held_out_predictions = np.full(len(rows), NO_LABEL)  # a class's only label is in no fold, and counts as a miss
    held_out_predictions[task.held_out] = held_out_logits.argmax(axis=1)
    suspects = task.held_out[review.suspect_labels(softmax(held_out_logits, axis=1), labels[task.held_out])]
    outliers = encoded[review.farthest_first(features[encoded], features[rows[task.labeled]])]
    outliers = outliers[~np.isin(outliers, [*snapshot.labels, *snapshot.left_out])]
    return ModelState(
        num_labels=len(task.labeled),
        classes=classes,
        predictions=predictions,
        confidences=confidences,
        suspects={int(rows[index]): classes[held_out_predictions[index]] for index in suspects},
        outliers=tuple(outliers[:_OUTLIERS].tolist()),
        accuracy=_accuracy(held_out_predictions[is_scored] == labels[is_scored]),
        changed_share=_changed_share(task, predictions[rows]),
    )


def _training_set(encoded: np.ndarray, snapshot: Snapshot) -> tuple[np.ndarray, tuple[str, ...], np.ndarray]:
    """Returns the images to train on, the classes, and the images' labels. Labeled images come first, oldest first."""
    has_features = set(encoded.tolist())
    labeled = [image for image in snapshot.labels if image in has_features]
    unlabeled = encoded[~np.isin(encoded, [*labeled, *snapshot.left_out])][:_MAX_UNLABELED]
    classes, labels = number_classes([snapshot.labels[image] for image in labeled] + [None] * len(unlabeled))
    return np.concatenate([np.array(labeled, np.int64), unlabeled]), classes, labels


def _accuracy(hits: np.ndarray) -> dict[str, Any] | None:
    if len(hits) < _MIN_SCORED:
        return None
    interval = accuracy_interval(hits, is_cross_validated=True)
    return {"top1": float(hits.mean()), "interval": interval, "examples": len(hits)}


def _changed_share(task: Task, predictions: np.ndarray) -> float | None:
    """Returns the share of the unlabeled rows whose prediction is different without the last third of the labels.

    This shows whether labels still help, where the accuracy on a few random labels is too noisy to.
    """
    num_labels = len(task.labeled)
    if num_labels < _MIN_LABELS_PER_CLASS_FOR_TREND * task.num_classes or num_labels == len(predictions):
        return None
    earlier_labels = np.where(np.arange(len(predictions)) < 2 * num_labels // 3, task.labels, NO_LABEL)
    if len(np.unique(earlier_labels[earlier_labels != NO_LABEL])) < task.num_classes:
        return None
    earlier = dataclasses.replace(task, labels=earlier_labels)
    earlier_logits = earlier.learn().logits(task.features)
    return float(np.mean((earlier_logits.argmax(axis=1) != predictions)[num_labels:]))
