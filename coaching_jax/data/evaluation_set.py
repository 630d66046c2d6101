"""Images to score a network on, served in batches of one shape."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from coaching_jax.data.collection import NO_LABEL, Collection, DamageCount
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
        """Decoded once and for all."""
        return EvaluationSet.of(self.collection.decoded(self.framing, self.indices, self.damage), self.framing)

    def batches(self, batch_size: int, share: slice) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows `share` of each batch of images and labels. Every example comes once; padding has NO_LABEL."""
        for start in range(0, len(self.indices), batch_size):
            examples = self.collection.decoded(
                self.framing, self.indices[start : start + batch_size][share], self.damage
            )
            padding = (0, share.stop - share.start - len(examples))
            yield (
                np.pad(examples.pixels, (padding, (0, 0), (0, 0), (0, 0))),
                np.pad(examples.labels, padding, constant_values=NO_LABEL),
            )


def evaluation_sets(
    train: Collection, split: Split, others: Mapping[str, Collection], framing: Framing
) -> dict[str, EvaluationSet]:
    some_labeled = split.labeled[:: -(-len(split.labeled) // LABELED_TO_EVALUATE)]
    sets = {
        "labeled": EvaluationSet.of(train, framing, some_labeled),
        "validation": EvaluationSet.of(train, framing, split.validation),
        **{name: EvaluationSet.of(others[name], framing) for name in ("validation", "test") if name in others},
    }
    return {name: examples for name, examples in sets.items() if len(examples.indices)}
