"""A batch before and after augmentation."""

from typing import Literal

import jax
from flax import struct

# "labeled" is the weak or the strong view of the labeled images, as `augment.labeled` says.
# "weak" and "strong" are views of the unlabeled images.
View = Literal["labeled", "labeled_weak", "labeled_strong", "weak", "strong"]
UNLABELED_VIEWS: frozenset[View] = frozenset({"weak", "strong"})


@struct.dataclass
class RawBatch:
    """What a source delivers: uint8 images. It never holds the labels of the unlabeled images."""

    labeled: jax.Array
    labels: jax.Array
    unlabeled: jax.Array | None = None  # None for a method that declares no unlabeled view
    unlabeled_index: jax.Array | None = None  # each image's place in the pool, for per-example state


@struct.dataclass
class Batch:
    """What a method sees: the views that it declared, as floats from 0 to 1."""

    views: dict[View, jax.Array]
    labels: jax.Array
    unlabeled_index: jax.Array | None = None

    def select(self, *names: View) -> dict[View, jax.Array]:
        return {name: self.views[name] for name in names}
