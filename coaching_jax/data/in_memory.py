"""A data set small enough to live on the device. The host sends only indices."""

import dataclasses
from collections.abc import Generator
from typing import Any

import numpy as np

from coaching_jax.core.batch import RawBatch
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.evaluation_set import EvaluationSet, evaluation_sets
from coaching_jax.data.roles import Roles
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.source import Summary
from coaching_jax.data.split_file import choose_split
from coaching_jax.data.splits import Split


@dataclasses.dataclass
class ResidentSource:
    summary: Summary
    resident: np.ndarray  # the pool's images come first
    labeled: np.ndarray  # rows of `resident`
    labels: np.ndarray
    pool: np.ndarray  # the rows that are drawn as unlabeled
    evaluation_sets: dict[str, EvaluationSet] = dataclasses.field(default_factory=dict)
    withheld_labels: np.ndarray | None = None
    pool_shares: np.ndarray | None = None
    listed: tuple[Roles, Split] | None = None

    @classmethod
    def of(cls, roles: Roles, settings: DataSettings) -> "ResidentSource":
        (original,) = roles.labeled
        framing = settings.training_framing(original.channels, original.levels, original.depth)
        evaluation = settings.evaluation_framing(original.channels, original.levels, original.depth)
        train = original.decoded(framing)
        pool_damage = DamageCount(roles.pool_origin, sum(map(len, roles.unlabeled)))
        pool = [part.decoded(framing, damage=pool_damage) for part in roles.unlabeled]
        validation = [part.decoded(evaluation) for part in roles.validation]
        test = [part.decoded(evaluation) for part in roles.test]
        decoded = Roles([train], pool, validation, test)
        parts = choose_split(roles, settings, train)  # after decoding, so that no damaged image is given a label

        # Training images are scored from their originals, since evaluation may have another size.
        originals = evaluation_sets(Roles([original]), parts.within(train.kept), evaluation)
        sets = evaluation_sets(decoded, parts, evaluation)
        sets |= {name: examples.in_memory() for name, examples in originals.items()}
        resident = train.pixels[parts.pool]
        if pool:
            resident = np.concatenate([resident, *(part.pixels for part in pool)])
        pool_size = len(resident)
        damaged = sum(map(len, (original, *roles.unlabeled))) - sum(map(len, (train, *pool)))
        if damaged:  # rows that are never drawn keep the shape of `blank`, for which the steps may be compiled already
            resident = np.pad(resident, ((0, damaged), (0, 0), (0, 0), (0, 0)))
        return cls(
            summary=Summary.of(decoded, parts),
            resident=resident,
            labeled=np.searchsorted(parts.pool, parts.labeled),
            labels=train.labels[parts.labeled],
            pool=np.arange(pool_size),
            evaluation_sets=sets,
            withheld_labels=parts.withheld_labels(train),
            pool_shares=parts.pool_shares(train, any(map(len, pool))),
            listed=(roles, parts.within(train.kept)),
        )

    @classmethod
    def blank(cls, roles: Roles, settings: DataSettings) -> "ResidentSource":
        """Returns black images in the shapes that `of` is expected to give. It decodes nothing."""
        (train,) = roles.labeled
        parts = choose_split(roles, settings)
        summary = Summary.of(roles, parts)
        pool = np.arange(summary.labeled + summary.unlabeled)
        shape = (len(pool), settings.image_size, settings.image_size, train.channels)
        resident = np.zeros(shape, np.uint8 if train.levels is None else np.float32)
        return cls(summary, resident, np.searchsorted(parts.pool, parts.labeled), train.labels[parts.labeled], pool)

    def sample(self) -> np.ndarray:
        images = self.resident[: len(self.pool)]
        return images[:: 1 + images.size // 10**7]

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
