"""A batch before and after augmentation."""

import zlib
from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct

# "labeled" is the weak or the strong view of the labeled images, as `augment.labeled` says, after CutMix.
# "mixup" is a blend of both kinds, which a method makes itself. Any other view is of the unlabeled images.
View = Literal["labeled", "labeled_weak", "weak", "second_weak", "strong", "cut_weak", "cut_strong", "mixup"]
StudentView = Literal["weak", "strong"]


def is_labeled(view: View) -> bool:
    return view.startswith("labeled")


def after_cutmix(view: StudentView) -> View:
    """The view on which a student learns pseudo labels. While CutMix is off, it has the same images as `view`."""
    return "cut_weak" if view == "weak" else "cut_strong"


def independent_of_weak(view: StudentView) -> View:
    """A view of that strength whose randomness is not the weak view's."""
    return "second_weak" if view == "weak" else "strong"


def before_cutmix(view: View, labeled: Literal["weak", "strong"]) -> str:
    """The name of the view that `view` is made from. `labeled` is the strength that supervised losses train on."""
    return f"labeled_{labeled}" if view == "labeled" else view.removeprefix("cut_")


def view_key(key: jax.Array, name: str) -> jax.Array:
    """Each view has its own key, so that it is the same whichever others a method asks for."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


class RawBatch(struct.PyTreeNode):
    """What a source delivers: images whose white is 255. It never holds the labels of the unlabeled images."""

    labeled: jax.Array
    labels: jax.Array
    unlabeled: jax.Array | None = None  # None for a method that declares no unlabeled view
    unlabeled_index: jax.Array | None = None  # each image's index in the pool, for per-example state
    extras: dict[str, jax.Array] = struct.field(default_factory=dict)  # whatever else the source knows of each image


class Batch(struct.PyTreeNode):
    """What a method sees: the views that it declared, as floats from 0 to 1."""

    views: dict[View, jax.Array]
    labels: jax.Array
    unlabeled_index: jax.Array | None = None
    cutmix_shares: dict[View, jax.Array] = struct.field(default_factory=dict)  # of pixels from the previous image
    extras: dict[str, jax.Array] = struct.field(default_factory=dict)  # from the source, or from the method's step

    def select(self, *names: View) -> dict[View, jax.Array]:
        """Returns these views by their names, as `Learner.forward` takes them."""
        return {name: self.views[name] for name in names}

    def with_views(self, **views: jax.Array) -> "Batch":
        return self.replace(views=self.views | views)

    def with_extras(self, **extras: jax.Array) -> "Batch":
        return self.replace(extras=self.extras | extras)

    @property
    def pool_indices(self) -> jax.Array:
        """`unlabeled_index`, for a method that reads unlabeled images and so is sure to have it."""
        assert self.unlabeled_index is not None
        return self.unlabeled_index

    def one_hot_labels(self, like: jax.Array) -> jax.Array:
        return jax.nn.one_hot(self.labels, like.shape[-1], dtype=like.dtype)

    def mixed(self, view: View, targets: jax.Array) -> jax.Array:
        """Mixes the targets as CutMix has mixed the images of `view`."""
        if view not in self.cutmix_shares:
            return targets
        return targets + self.cutmix_shares[view][:, None] * (jnp.roll(targets, 1, axis=0) - targets)
