"""What passes between the server and the learner's process. An image is its number in the table."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The labels at one moment."""

    labels: dict[int, str]  # in the order in which they were given
    random: frozenset[int]  # those of them that were drawn at random
    skipped: frozenset[int]
    left_out: frozenset[int]  # none of these


@dataclasses.dataclass(frozen=True)
class Finish:
    workdir: str


@dataclasses.dataclass(frozen=True)
class Advice:
    """What the learner makes of a snapshot, and of the images that it has encoded so far."""

    encoded: int = 0
    passed_over: frozenset[int] = frozenset()  # damaged images, and copies of others
    suggestions: tuple[int, ...] = ()
    labels: int = 0  # that it learned from
    classes: tuple[str, ...] = ()
    guesses: np.ndarray | None = None  # for each image, an index into `classes`, or NO_LABEL
    confidences: np.ndarray | None = None
    suspects: dict[int, str] = dataclasses.field(default_factory=dict)  # and the class that it takes each for
    unlike: tuple[int, ...] = ()
    accuracy: dict[str, Any] | None = None
    changed_share: float | None = None  # of its guesses, by the last third of the labels


@dataclasses.dataclass(frozen=True)
class Finished:
    workdir: str
    verdict: str


@dataclasses.dataclass(frozen=True)
class Failed:
    reason: str
