"""A data set small enough to live on the device. The host sends only indices."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from coaching_jax.batch import RawBatch
from coaching_jax.data.collection import NO_LABEL, Arrays, Collection
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings, Framing
from coaching_jax.data.source import EvaluationSet, Summary
from coaching_jax.data.splits import split

_STEPS_PER_DRAW = 64
LABELED_TO_EVALUATE = 1000  # enough to follow the training accuracy (Figure 4)


@dataclasses.dataclass(frozen=True)
class InMemoryEvaluation:
    examples: Arrays

    def __len__(self) -> int:
        return len(self.examples)

    def batches(self, batch_size: int, share: slice) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(self), batch_size):
            positions = np.arange(start, start + batch_size)[share]
            rows = np.minimum(positions, len(self) - 1)
            yield self.examples.pixels[rows], np.where(positions == rows, self.examples.labels[rows], NO_LABEL)


class InMemorySource:
    def __init__(
        self, train: Collection, others: dict[str, Collection], settings: DataSettings
    ) -> None:
        """`others` holds those of the "unlabeled", "validation" and "test" collections that exist."""
        framing, evaluation_framing = Framing(settings.image_size, 1, train.channels), settings.evaluation_framing(train.channels)
        decoded = train.decoded(framing)
        parts = split(decoded, settings)
        extra = {
            name: collection.decoded(framing if name == "unlabeled" else evaluation_framing)
            for name, collection in others.items()
        }
        pool = decoded.pixels[parts.pool]
        if "unlabeled" in extra:
            pool = np.concatenate([pool, extra["unlabeled"].pixels])
        self._pool_index_of_labeled = np.searchsorted(parts.pool, parts.labeled).astype(np.int32)
        self._labels = decoded.labels[parts.labeled]
        self.resident = pool

        assert decoded.kept is not None
        some_labeled = parts.labeled[:: -(-len(parts.labeled) // LABELED_TO_EVALUATE)]
        sets = {
            "labeled": train.decoded(evaluation_framing, decoded.kept[some_labeled]),
            "validation": train.decoded(evaluation_framing, decoded.kept[parts.validation]),
            **{name: examples for name, examples in extra.items() if name != "unlabeled"},
        }
        self.evaluation_sets: dict[str, EvaluationSet] = {
            name: InMemoryEvaluation(examples) for name, examples in sets.items() if len(examples)
        }
        fingerprint = hashlib.sha256()
        for array in (self._pool_index_of_labeled, self._labels, sets["validation"].labels):
            fingerprint.update(array.astype("<i4").tobytes())
        self.summary = Summary(
            classes=list(train.classes),
            channels=train.channels,
            labeled=len(parts.labeled),
            unlabeled=len(pool) - len(parts.labeled),
            validation=len(sets["validation"]),
            test=len(sets.get("test", ())),
            skipped=dict(sum((part.skipped for part in (decoded, *extra.values())), collections.Counter[str]())),
            labeled_per_class=np.bincount(self._labels, minlength=len(train.classes)).tolist(),
            fingerprint=fingerprint.hexdigest()[:16],
        )

    def pixel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        sample = self.resident[:: 1 + self.resident.size // 10**7] / 255
        return sample.mean(axis=(0, 1, 2)), np.maximum(sample.std(axis=(0, 1, 2)), 1 / 255)

    def feed(self, sampler: Sampler, first_step: int) -> Iterator[dict[str, np.ndarray]]:
        for start in itertools.count(first_step, _STEPS_PER_DRAW):
            steps = np.arange(start, start + _STEPS_PER_DRAW)
            labeled = sampler.labeled(steps, len(self._labels))
            drawn = {"labeled": self._pool_index_of_labeled[labeled], "labels": self._labels[labeled]}
            if sampler.unlabeled_batch_size:
                drawn["unlabeled"] = sampler.unlabeled(steps, len(self.resident)).astype(np.int32)
            for row in range(len(steps)):
                yield {name: rows[row] for name, rows in drawn.items()}

    @staticmethod
    def assemble(resident: Any, fed: Any) -> RawBatch:
        index = fed.get("unlabeled")
        return RawBatch(resident[fed["labeled"]], fed["labels"], None if index is None else resident[index], index)
