"""A data set small enough to live on the device. The host sends only indices."""

import dataclasses
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from coaching_jax.core.batch import RawBatch
from coaching_jax.data.collection import Collection
from coaching_jax.data.evaluation_set import EvaluationSet, evaluation_sets
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.source import Summary
from coaching_jax.data.splits import split


@dataclasses.dataclass
class ResidentSource:
    summary: Summary
    resident: np.ndarray
    labeled: np.ndarray  # rows of `resident`
    labels: np.ndarray
    pool: np.ndarray  # the rows that are drawn as unlabeled
    evaluation_sets: dict[str, EvaluationSet] = dataclasses.field(default_factory=dict)
    withheld_labels: np.ndarray | None = None
    pool_shares: np.ndarray | None = None

    @classmethod
    def of(cls, train: Collection, others: Mapping[str, Collection], settings: DataSettings) -> "ResidentSource":
        framing = settings.training_framing(train.channels, train.levels, train.depth)
        evaluation = settings.evaluation_framing(train.channels, train.levels, train.depth)
        decoded = train.decoded(framing)
        extra = {name: part.decoded(framing if name == "unlabeled" else evaluation) for name, part in others.items()}
        parts = split(decoded, settings)  # after decoding, so that no damaged image takes a label's place

        resident = decoded.pixels[parts.pool]
        if "unlabeled" in extra:
            resident = np.concatenate([resident, extra["unlabeled"].pixels])
        sets = evaluation_sets(decoded, parts, extra, evaluation)
        originals = evaluation_sets(train, parts.within(decoded.kept), {}, evaluation)  # at their own size
        sets |= {name: examples.in_memory() for name, examples in originals.items()}
        labeled = np.searchsorted(parts.pool, parts.labeled)
        labels = decoded.labels[parts.labeled]
        return cls(
            summary=Summary.of(decoded, parts, extra),
            resident=resident,
            labeled=labeled,
            labels=labels,
            pool=np.arange(len(resident)),
            evaluation_sets=sets,
            withheld_labels=parts.withheld_labels(decoded),
            pool_shares=parts.pool_shares(decoded, extra),
        )

    def sample(self) -> np.ndarray:
        return self.resident[:: 1 + self.resident.size // 10**7]

    def feed(self, sampler: Sampler, first_step: int) -> Generator[dict[str, np.ndarray]]:
        for labeled, unlabeled in sampler.draws(first_step, len(self.labels), len(self.pool)):
            fed = {"labeled": self.labeled[labeled].astype(np.int32), "labels": self.labels[labeled]}
            yield fed | ({"unlabeled": self.pool[unlabeled].astype(np.int32)} if len(unlabeled) else {})

    def counts(self) -> dict[str, int]:
        return {}

    @staticmethod
    def assemble(resident: Any, fed: Any) -> RawBatch:
        index = fed.get("unlabeled")
        return RawBatch(resident[fed["labeled"]], fed["labels"], None if index is None else resident[index], index)
