"""Images to score a network on, served in batches of one shape."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.roles import Roles
from coaching_jax.data.settings import Framing
from coaching_jax.data.splits import Split

LABELED_TO_EVALUATE = 1000  # enough to follow the training accuracy (Figure 4)


@dataclasses.dataclass(frozen=True)
class EvaluationSet:
    collection: Collection
    indices: np.ndarray
    framing: Framing
    damage: DamageCount

    @classmethod
    def of(cls, collection: Collection, framing: Framing, indices: np.ndarray | None = None) -> "EvaluationSet":
        indices = np.arange(len(collection)) if indices is None else indices
        return cls(collection, indices, framing, DamageCount(collection.origin, len(indices)))

    def in_memory(self) -> "EvaluationSet":
        """Returns the same set with its images decoded once and for all."""
        return EvaluationSet.of(self.collection.decoded(self.framing, self.indices, self.damage), self.framing)

    def batches(self, batch_size: int, share: slice) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the rows `share` of each batch of images and labels. Each example comes once; padding has NO_LABEL."""
        for start in range(0, len(self.indices), batch_size):
            examples = self.collection.decoded(
                self.framing, self.indices[start : start + batch_size][share], self.damage
            )
            padding = (0, share.stop - share.start - len(examples))
            yield (
                np.pad(examples.pixels, (padding, (0, 0), (0, 0), (0, 0))),
                np.pad(examples.labels, padding, constant_values=NO_LABEL),
            )


def evaluation_sets(roles: Roles, split: Split, framing: Framing) -> dict[str, EvaluationSet]:
    """Returns those of the sets "labeled", "validation" and "test" that have any images."""
    (train,) = roles.labeled
    stride = math.ceil(len(split.labeled) / LABELED_TO_EVALUATE)
    sets = {
        "labeled": EvaluationSet.of(train, framing, split.labeled[::stride]),
        "validation": EvaluationSet.of(train, framing, split.validation),
    }
    for name, parts in (("validation", roles.validation), ("test", roles.test)):
        if parts:
            sets[name] = EvaluationSet.of(parts[0], framing)
    return {name: examples for name, examples in sets.items() if len(examples.indices)}
