"""The weak and the strong view. An image's randomness depends on its index in the global batch, not on its device.

The draws must not change: a run of an earlier release resumes with the views that it would have had.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Literal

import jax
import jax.numpy as jnp

from coaching_jax.augment import geometry
from coaching_jax.augment.random_augment import RandomAugment, operation_names
from coaching_jax.core.batch import Batch, RawBatch, View, before_cutmix, is_labeled, view_key
from coaching_jax.core.traced import WithTracedFields, is_on
from coaching_jax.support.errors import UserError
from coaching_jax.support.schema import Count, Fraction, NonNegative, ProperFraction, Traced


@dataclasses.dataclass(frozen=True)
class AugmentSettings(WithTracedFields):
    """The `augment.` keys. docs/config.md describes each."""

    crop: Count | Literal["inception"] = 4
    flip: bool = True
    ops: str = "all"
    num_ops: Count = 2
    prob: Traced[Fraction] = 0.5
    min_magnitude: Traced[Count] = 1
    magnitude: Traced[Count] = 10
    cutout: Traced[Count] = 0
    noise: Traced[NonNegative] = 0.0
    cutmix: Traced[Fraction] = 0.0
    feature_dropout: ProperFraction = 0.0
    labeled: Literal["weak", "strong"] = "weak"

    def __post_init__(self) -> None:
        operation_names(self.ops)
        if self.min_magnitude > self.magnitude:
            raise UserError(
                f"augment.min_magnitude ({self.min_magnitude}) is above augment.magnitude ({self.magnitude})."
            )


def make_views(raw: RawBatch, views: Iterable[View], settings: AugmentSettings, key: jax.Array) -> Batch:
    augmented: dict[str, jax.Array] = {}
    made = {}
    cutmix_shares = {}
    for view in views:
        images = raw.labeled if is_labeled(view) else raw.unlabeled
        assert images is not None
        name = before_cutmix(view, settings.labeled)
        if name not in augmented:
            augmented[name] = _augment(images, name.endswith("strong"), settings, view_key(key, name))
        made[view] = augmented[name]
        if is_on(settings.cutmix) and name != view:
            made[view], cutmix_shares[view] = geometry.cutmix(augmented[name], settings.cutmix, view_key(key, view))
    return Batch(made, raw.labels, raw.unlabeled_index, cutmix_shares, raw.extras)


def _augment(inputs: jax.Array, is_strong: bool, settings: AugmentSettings, key: jax.Array) -> jax.Array:
    if inputs.ndim == 2:  # a head on a frozen backbone learns from feature vectors
        return _drop_features(inputs, settings.feature_dropout, key) if is_strong else inputs
    view = strong_view if is_strong else weak_view
    return view(inputs, settings, key) / 255


def weak_view(images: jax.Array, settings: AugmentSettings, key: jax.Array) -> jax.Array:
    """A shift and a flip. Takes uint8, and gives floats from 0 to 255."""
    shift_key, flip_key = jax.random.split(key)
    images = images.astype(jnp.float32)
    if settings.crop and settings.crop != "inception":  # that one is cut from the original, by the source
        offsets = jax.random.randint(shift_key, (len(images), 2), -settings.crop, settings.crop + 1)
        images = jax.vmap(geometry.shift)(images, offsets)
    if settings.flip:
        images = jnp.where(jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1)), images[:, :, ::-1], images)
    return images


def strong_view(images: jax.Array, settings: AugmentSettings, key: jax.Array) -> jax.Array:
    """A weak view of its own, then RandomAugment, cutout, noise, and dropout where the inputs are features."""
    weak_key, policy_key, cutout_key, noise_key = jax.random.split(key, 4)
    count, side, _, channels = images.shape
    fill = geometry.GRAY if channels == 3 else 0.0  # one-channel data sets are drawn on black
    policy = RandomAugment(
        operation_names(settings.ops), settings.num_ops, settings.prob, settings.min_magnitude, settings.magnitude
    )
    images = policy(weak_view(images, settings, weak_key), policy_key, fill)
    if is_on(settings.cutout):
        centres = jax.random.randint(cutout_key, (count, 2), 0, side)
        images = jax.vmap(geometry.cutout, in_axes=(0, 0, None, None))(images, centres, settings.cutout, fill)
    if is_on(settings.noise):
        images += 255 * settings.noise * jax.random.normal(noise_key, images.shape, jnp.float32)
    if settings.feature_dropout:
        kept = 1 - settings.feature_dropout
        images *= jax.random.bernoulli(jax.random.fold_in(noise_key, 1), kept, images.shape) / kept
    return images


def _drop_features(features: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Dropout with one random byte for each value. Drawing floats would take longer than the rest of a head's step."""
    words = jax.random.bits(key, (math.ceil(features.size / 4),), jnp.uint32)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[: features.size].reshape(features.shape)
    dropped = int(256 * rate)
    return jnp.where(draws >= dropped, features * (256 / (256 - dropped)), 0)
