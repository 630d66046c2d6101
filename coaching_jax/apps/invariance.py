"""Finds the default augmentations that change the labels of the user's images, and turns them off.

The mirror image of a left arrow is a right arrow, and a darker image of a light roast is a dark roast. So a judge
classifies some images of each class as they are, and again under each augmentation. A judge is a model, or a quick
classifier that is cross-validated on the labels.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import bdtr, softmax
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import scale

from coaching_jax.apps.features.learning import make_folds
from coaching_jax.augment.random_augment import operation_names
from coaching_jax.augment.views import AugmentSettings, strong_view
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.settings import Framing
from coaching_jax.data.table import ImageTable
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)

_NOTHING = AugmentSettings(crop=0, flip=False, ops="none", num_ops=1, prob=1.0)
_IMAGES_PER_CLASS = 12  # for a model, which may take a fifth of a second for each
_LABELS_PER_CLASS = 50
_MOST_LABELS = 2000
_LOST_SHARE = 1 / 3  # of a class. Any augmentation moves a few images over a boundary
_SIGNIFICANT = 0.05
_SIDE = 32  # of the images that the random filters see
_FILTERS = 64


class Judge(Protocol):
    @property
    def labels(self) -> np.ndarray:
        """The class of each image that it judges."""

    @property
    def size(self) -> int:
        """The side of those images, in pixels."""

    def is_right(self, augmentation: AugmentSettings) -> np.ndarray:
        """Returns a mask of the images that keep their class under this augmentation."""


def with_safe_augmentation(settings: Settings, typed: Collection[str], judge: Judge) -> tuple[Settings, list[str]]:
    """Returns the settings without the augmentations that change labels, and their names. `typed` keys are kept."""
    augment = settings.augment
    candidates = _candidates(augment, typed, judge.size / settings.data.image_size)
    harmful = _harmful(candidates, judge) if candidates else []
    changes: dict[str, Any] = {key: getattr(_NOTHING, key) for key in ("flip", "crop", "cutout") if key in harmful}
    operations = operation_names(augment.ops)
    if any(name in harmful for name in operations):
        changes["ops"] = ",".join(name for name in operations if name not in harmful) or "none"
    settings = dataclasses.replace(settings, augment=dataclasses.replace(augment, **changes))
    if not settings.augment.flip and "student.arch" not in typed:  # nor may the model average over a flip
        networks: dict[str, Any] = {
            role: dataclasses.replace(network, arch=network.arch.removesuffix("_mirrored"))
            for role, network in settings.networks.items()
        }
        settings = dataclasses.replace(settings, **networks)
    return settings, harmful


def _candidates(augment: AugmentSettings, typed: Collection[str], zoom: float) -> dict[str, AugmentSettings]:
    """Returns each default augmentation on its own, for images `zoom` times as large as those of training."""
    changes: dict[str, dict[str, Any]] = {}
    if augment.flip and "augment.flip" not in typed:
        changes["flip"] = {"flip": True}
    for key in ("crop", "cutout"):
        if getattr(augment, key) and f"augment.{key}" not in typed:
            changes[key] = {key: round(zoom * getattr(augment, key))}
    if "augment.ops" not in typed:
        levels = {"min_magnitude": augment.min_magnitude, "magnitude": augment.magnitude}
        changes |= {name: {"ops": name, **levels} for name in operation_names(augment.ops)}
    return {name: dataclasses.replace(_NOTHING, **values) for name, values in changes.items()}


def _harmful(candidates: dict[str, AugmentSettings], judge: Judge) -> list[str]:
    """Returns the names of the candidates that change labels. A flip can merge two classes, so doubt is enough."""
    before = judge.is_right(_NOTHING)
    if "flip" in candidates and not _Damage.of(judge.labels, before, after=np.zeros_like(before)).is_significant:
        logger.info("Too few images are classified right to tell whether mirroring keeps their class, so it is off.")
        return ["flip"]
    damages = {name: _Damage.of(judge.labels, before, judge.is_right(alone)) for name, alone in candidates.items()}
    harmful = [name for name, damage in damages.items() if damage.is_significant or (name == "flip" and damage.lost)]
    if harmful:
        logger.info("Leaving out the augmentations that change the class of these images: %s.", ", ".join(harmful))
    return harmful


class _Damage(NamedTuple):
    """The right answers that the two worst classes lose and gain. Only a class that loses a large share counts."""

    lost: int
    gained: int
    num_classes: int

    @classmethod
    def of(cls, labels: np.ndarray, before: np.ndarray, after: np.ndarray) -> "_Damage":
        """`before` and `after` are masks of the right answers."""
        classes, labels = np.unique(labels, return_inverse=True)
        lost = np.bincount(labels, before & ~after)
        gained = np.bincount(labels, after & ~before)
        affected = np.flatnonzero(lost - gained >= _LOST_SHARE * np.bincount(labels))
        worst = affected[np.argsort((gained - lost)[affected])[:2]]  # classes are confused in pairs
        return cls(int(lost[worst].sum()), int(gained[worst].sum()), len(classes))

    @property
    def is_significant(self) -> bool:
        """A sign test, corrected for the number of pairs of classes."""
        chance = bdtr(self.gained, self.lost + self.gained, 0.5)
        return chance * max(1, math.comb(self.num_classes, 2)) < _SIGNIFICANT


class ModelJudge:
    """Asks a model about images from the more confident half of each of its classes, which noise rarely changes."""

    def __init__(self, model: StoredModel, table: ImageTable, rows: np.ndarray, logits: np.ndarray) -> None:
        """`logits` are the model's, for these `rows` of the table."""
        predicted = logits.argmax(axis=1)
        by_confidence = np.argsort(-softmax(logits.astype(np.float64), axis=1).max(axis=1), kind="stable")
        chosen = []
        for label in np.unique(predicted):
            of_class = by_confidence[predicted[by_confidence] == label]
            clear = math.ceil(len(of_class) / 2)
            chosen += of_class[np.linspace(0, clear - 1, min(clear, _IMAGES_PER_CLASS)).astype(int)].tolist()
        self.labels = predicted[chosen]
        self.size = model.framing.size
        self._model = model
        self._table = table
        self._rows = rows[chosen]

    def is_right(self, augmentation: AugmentSettings) -> np.ndarray:
        if augmentation == _NOTHING:
            return np.ones(len(self.labels), bool)
        framed = self._table.framed(self._model.framing, self._rows, _whole_images(self._table))
        augmented = ((row, _augmented(pixels, index, augmentation)) for index, (row, pixels) in enumerate(framed))
        return self.labels == [outputs.logits.argmax() for _, outputs in Inference(self._model).stream(augmented)]


class LabelJudge:
    """Cross-validates a linear classifier on random convolutional features (Coates, Lee and Ng, 2011)."""

    def __init__(self, framing: Framing, table: ImageTable, rows: np.ndarray) -> None:
        """`rows` are labeled ones, in a random order."""
        labels = table.labels[rows]
        most = min(_LABELS_PER_CLASS, max(2, _MOST_LABELS // len(table.classes)))
        chosen = np.concatenate([np.flatnonzero(labels == label)[:most] for label in np.unique(labels)])
        self.labels = labels[chosen]
        self.size = _SIDE
        thumbnails = dataclasses.replace(framing, size=_SIDE)
        self._pixels = table.decoded(thumbnails, rows[chosen], _whole_images(table)).pixels
        self._features = [_random_features(pixels) for pixels in self._pixels]
        self._folds = make_folds(self.labels, seed=0)  # without groups, since all of one sign may be near copies

    def is_right(self, augmentation: AugmentSettings) -> np.ndarray:
        augmented = [_augmented(pixels, index, augmentation) for index, pixels in enumerate(self._pixels)]
        features = scale(np.array([*self._features, *map(_random_features, augmented)], np.float64))
        labels = np.tile(self.labels, 2)
        is_right = np.zeros(len(self.labels), bool)
        for fold in self._folds:
            # It learns from the augmented images too, or their mere novelty would count. Mirror images have none.
            known = np.concatenate([~fold, ~fold & (not augmentation.flip)])
            classifier = RidgeClassifier(features.shape[1] / 10, class_weight="balanced")
            classifier.fit(features[known], labels[known])
            is_right[fold] = classifier.predict(features[len(fold) :][fold]) == self.labels[fold]
        return is_right


def _whole_images(table: ImageTable) -> DamageCount:
    """Returns a count for images that were read before. It allows no damage, and does not report blank ones again."""
    return DamageCount(table.origin, 1, has_blank=True)


@functools.partial(jax.jit, static_argnames="augmentation")
def _augmented(pixels: Any, seed: Any, augmentation: AugmentSettings) -> Any:
    if augmentation.flip:  # a view would mirror only half of the images
        return pixels[:, ::-1].astype(jnp.float32)
    return strong_view(pixels[None], augmentation, jax.random.key(seed))[0]


@jax.jit
def _random_features(pixels: Any) -> jax.Array:
    """Returns the colours of an image, and the responses of random filters in each of its quarters and in all."""
    channels = pixels.shape[-1]
    image = pixels.astype(jnp.float32)
    filters = np.random.RandomState(0).normal(size=(5, 5, 1, _FILTERS)).astype(np.float32)
    kernel = jnp.repeat(filters - filters.mean(axis=(0, 1)), channels, axis=2)
    layout = ("NHWC", "HWIO", "NHWC")
    responses = jax.lax.conv_general_dilated(image[None], kernel, (1, 1), "VALID", dimension_numbers=layout)
    quarters = responses.reshape(2, 14, 2, 14, _FILTERS).max(axis=(1, 3))
    colours = jax.image.resize(image, (6, 6, channels), "linear")
    return jnp.concatenate([quarters.ravel(), quarters.max(axis=(0, 1)), colours.ravel()])
