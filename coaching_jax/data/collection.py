"""A collection is one part of a data set (its training images, say), listed with its labels but not yet decoded."""

import abc
import collections
import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from coaching_jax.data import images
from coaching_jax.data.settings import Framing
from coaching_jax.errors import UserError

logger = logging.getLogger(__name__)

NO_LABEL = -1
# A few damaged images are part of any large collection. More than both of these means that something else is wrong.
DAMAGED_SHARE, DAMAGED_COUNT = 0.05, 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collection(abc.ABC):
    origin: str  # names it in messages
    classes: tuple[str, ...]
    labels: np.ndarray  # indices into `classes`, or NO_LABEL
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # files, by reason

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def channels(self) -> int:
        return 3

    @abc.abstractmethod
    def decoded(self, framing: Framing, indices: np.ndarray | None = None) -> "Arrays":
        """All images, or those at `indices`, in memory. Damaged ones are named, counted and left out."""

    def with_classes(self, classes: tuple[str, ...]) -> "Collection":
        """The same examples, with labels that index `classes`."""
        index = {name: label for label, name in enumerate(classes)}
        if strangers := [name for name in self.classes if name not in index]:
            raise UserError(f"{self.origin} has classes that the model does not: {', '.join(map(repr, strangers[:5]))}.")
        relabel = np.array([*(index[name] for name in self.classes), NO_LABEL], np.int32)
        return dataclasses.replace(self, classes=classes, labels=relabel[self.labels])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrays(Collection):
    pixels: np.ndarray  # uint8, (count, height, width, channels)
    kept: np.ndarray | None = None  # after decoding: where each image stood in the collection that it came from

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1]

    def decoded(self, framing: Framing, indices: np.ndarray | None = None) -> "Arrays":
        chosen = slice(None) if indices is None else indices
        pixels = images.frame_arrays(self.pixels[chosen], framing)
        return dataclasses.replace(self, pixels=pixels, labels=self.labels[chosen], kept=np.arange(len(self))[chosen])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoded(Collection):
    """Images that are stored as JPEG, PNG and the like."""

    @abc.abstractmethod
    def read(self, indices: Sequence[int]) -> list[bytes]: ...

    @abc.abstractmethod
    def name(self, index: int) -> str:
        """Where a user would find this image."""

    def decoded(self, framing: Framing, indices: np.ndarray | None = None) -> Arrays:
        wanted = np.arange(len(self)) if indices is None else indices
        pixels = np.empty((len(wanted), framing.size, framing.size, framing.channels), np.uint8)
        kept: list[int] = []
        damaged = DamageCount(self.origin, len(wanted))
        with tqdm(desc="Reading images", total=len(wanted), disable=None, leave=False, delay=1) as bar:
            for start in range(0, len(wanted), 64):
                chunk = wanted[start : start + 64].tolist()
                for index, content in zip(chunk, self.read(chunk), strict=True):
                    try:
                        pixels[len(kept)] = images.frame(images.decode(content), framing)
                        kept.append(index)
                    except images.DamagedImage as reason:
                        damaged.add(self.name(index), reason)
                bar.update(len(chunk))
        return Arrays(
            origin=self.origin,
            classes=self.classes,
            labels=self.labels[kept],
            skipped=self.skipped + collections.Counter(damaged=len(damaged.names)),
            pixels=pixels[: len(kept)],
            kept=np.array(kept, np.int64),
        )


@dataclasses.dataclass
class DamageCount:
    """Names each damaged image once, and stops the job when there are too many."""

    origin: str
    total: int
    names: set[str] = dataclasses.field(default_factory=set)

    def add(self, name: str, reason: Exception) -> None:
        if name not in self.names:
            self.names.add(name)
            logger.warning("Damaged image, passed over: %s (%s)", name, reason)
        if len(self.names) > max(DAMAGED_COUNT, DAMAGED_SHARE * self.total) or len(self.names) >= self.total:
            raise UserError(
                f"Too many images of {self.origin} are damaged ({len(self.names):,} of {self.total:,}; the limit is "
                f"{DAMAGED_SHARE:.0%}). The last was {name}: {reason}."
            )


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(map(str, range(count)))
