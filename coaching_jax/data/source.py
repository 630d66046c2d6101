"""What the training loop asks of a data set."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from coaching_jax.batch import RawBatch
from coaching_jax.data.sampling import Sampler


@dataclasses.dataclass(frozen=True)
class Summary:
    """The `split` of config.json. The counts and the skipped files add up to all that was found."""

    classes: list[str]
    channels: int
    labeled: int
    unlabeled: int  # without the labeled images, which are drawn as unlabeled too
    validation: int
    test: int
    skipped: dict[str, int]
    labeled_per_class: list[int]
    fingerprint: str  # changes if the training data or its split does


class EvaluationSet(Protocol):
    def __len__(self) -> int: ...

    def batches(self, batch_size: int, share: slice) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows `share` of each batch of images and labels. Every example comes once; padding has NO_LABEL."""


class Source(Protocol):
    summary: Summary
    evaluation_sets: dict[str, EvaluationSet]  # those of "labeled", "validation" and "test" that have any images
    resident: Any  # arrays to keep on every device

    def pixel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation, for values from 0 to 1."""

    def feed(self, sampler: Sampler, first_step: int) -> Iterator[Any]:
        """For each step, the arrays that this process sends to its devices, with one row for each example."""

    @staticmethod
    def assemble(resident: Any, fed: Any) -> RawBatch:
        """Runs inside the compiled step."""
