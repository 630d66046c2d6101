"""What the training loop asks of a data set."""

import collections
import dataclasses
import hashlib
from collections.abc import Generator
from typing import Any, Protocol

import numpy as np

from coaching_jax.core.batch import RawBatch
from coaching_jax.data.depth import Levels
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.data.roles import Roles
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.splits import Split


@dataclasses.dataclass(frozen=True)
class Summary:
    """The `split` of config.json. The counts and the skipped files add up to all that was found."""

    classes: list[str]
    channels: int
    labeled: int
    unlabeled: int  # without the labeled images, which are drawn as unlabeled too
    validation: int = 0
    test: int = 0
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    labeled_per_class: list[int] = dataclasses.field(default_factory=list)
    fingerprint: str = ""  # of the training labels and their split
    levels: list[float] | None = None  # of black and of white, where the images are floats
    depth: dict[str, Levels] | None = None  # the same for files of more than 8 bits, unless they have the full range
    old_rules: bool = False  # whether it keeps the split of an earlier release's run: see migration.py

    @classmethod
    def of(cls, roles: Roles, split: Split) -> "Summary":
        (train,) = roles.labeled
        fingerprint = hashlib.sha256()
        for chosen in (split.labeled, split.validation):
            fingerprint.update(np.stack([chosen, train.labels[chosen]]).astype("<i8").tobytes())
        skipped = collections.Counter({"left out of the pool": split.num_unused(train)})
        for parts in roles.by_role().values():
            skipped = sum((part.skipped for part in parts), skipped)
        return cls(
            classes=list(train.classes),
            channels=train.channels,
            labeled=len(split.labeled),
            unlabeled=len(split.pool) - len(split.labeled) + sum(map(len, roles.unlabeled)),
            validation=len(split.validation) + sum(map(len, roles.validation)),
            test=sum(map(len, roles.test)),
            skipped=dict(skipped),
            labeled_per_class=np.bincount(train.labels[split.labeled], minlength=len(train.classes)).tolist(),
            fingerprint=fingerprint.hexdigest()[:16],
            levels=None if train.levels is None else list(train.levels),
            depth=train.depth.to_stored(),
        )


class Source(Protocol):
    summary: Summary
    evaluation_sets: dict[str, EvaluationSet]  # those of "labeled", "validation" and "test" that have any images
    resident: Any  # arrays to keep on every device
    withheld_labels: np.ndarray | None  # as `Split.withheld_labels` gives them. Only the log may read them
    pool_shares: np.ndarray | None  # as `Split.pool_shares` estimates them
    listed: tuple[Roles, Split] | None  # the images before decoding, and their split, if they came from `data.` keys

    def sample(self) -> np.ndarray:
        """Returns some training images, to measure the pixels' mean and spread."""

    def feed(self, sampler: Sampler, first_step: int) -> Generator[Any]:
        """Yields for each step the arrays that this process sends to its devices, with one row for each example."""

    def counts(self) -> dict[str, int]:
        """Returns counts for the log, such as that of damaged images."""

    @staticmethod
    def assemble(resident: Any, fed: Any) -> RawBatch:
        """Makes a batch of what `feed` gave. It runs inside the compiled step."""
