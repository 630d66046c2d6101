"""A collection is one part of a data set, such as its training images. It is listed with its labels, not decoded."""

import abc
import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from PIL import Image

from coaching_jax.data import decoding, images
from coaching_jax.data.decoding import BLOCK, DamageCount
from coaching_jax.data.depth import Depth, Levels
from coaching_jax.data.settings import Framing
from coaching_jax.support.errors import UserError
from coaching_jax.support.progress import with_progress

logger = logging.getLogger(__name__)

T = TypeVar("T")

NO_LABEL = -1
CHECKSUM_TAIL = 256  # bytes
_SAMPLED_FOR_DEPTH = 256
_MAX_CLASSES_LISTED = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collection(abc.ABC):
    """A subclass says how to `read` the bytes of the images at some `positions` of its storage."""

    run_length: ClassVar[int] = 1  # how many neighbours are best read together
    may_be_deep: ClassVar[bool] = True  # whether its bytes may be files of more than 8 bits

    origin: str = ""  # names it in messages
    classes: tuple[str, ...]
    labels: np.ndarray  # indices into `classes`, or NO_LABEL
    taken: np.ndarray | None = None  # each image's position in the whole part, if this is a selection of it
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # files, by reason
    shard_ends: np.ndarray | None = None  # the index at which each shard ends, if the images are in the shards' order
    levels: Levels | None = None  # black and white of training images that are floats
    depth: Depth = dataclasses.field(default_factory=Depth)  # the same for files of more than 8 bits
    labeled_by: str = ""  # where the labels were found, in words
    has_checked_labels: bool = False  # whether its format rules out placeholders for labels
    warnings: tuple[str, ...] = ()  # of what may have been misread

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def channels(self) -> int:
        return 3

    def name(self, index: int) -> str:
        """Returns where a user would find this image."""
        return f"{self.origin}[{self.positions([index])[0]}]"

    def positions(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns where these images stand in the whole part, as it was read."""
        return np.asarray(indices) if self.taken is None else self.taken[np.asarray(indices)]

    @abc.abstractmethod
    def read(self, indices: Sequence[int]) -> list[bytes]:
        """Returns the bytes of these images, as image files would hold them."""

    def is_upright(self, content: bytes) -> bool:
        """Returns whether this image is known to need no rotation, so that a faster decoder may read it."""
        return False

    def checksums(self) -> np.ndarray:
        """Returns the `checksum` of each image."""
        blocks = (self.read(range(start, min(start + BLOCK, len(self)))) for start in range(0, len(self), BLOCK))
        contents = itertools.chain.from_iterable(blocks)
        return np.fromiter((checksum(len(content), content) for content in contents), np.uint64)

    def take(self, indices: np.ndarray) -> Self:
        """Returns a collection of these images alone, without what the reader reported."""
        chosen = dataclasses.replace(self, labels=self.labels[indices], taken=self.positions(indices))
        return dataclasses.replace(chosen, shard_ends=None, skipped=collections.Counter(), warnings=())

    def without(self, is_dropped: np.ndarray, reason: str = "") -> Self:
        """Returns the other images. With a `reason`, the dropped ones are counted as skipped."""
        if not is_dropped.any():
            return self
        kept = np.flatnonzero(~is_dropped)
        skipped = self.skipped + collections.Counter({reason: len(self) - len(kept)} if reason else {})
        shard_ends = None if self.shard_ends is None else np.searchsorted(kept, self.shard_ends)
        return dataclasses.replace(self.take(kept), shard_ends=shard_ends, skipped=skipped, warnings=self.warnings)

    def without_labels(self) -> Self:
        return dataclasses.replace(self, classes=(), labels=no_labels(len(self)), labeled_by="")

    def labeled_rows(self, reason_to_skip: str = "") -> Self:
        """Returns the images that have a label, with only the classes that they have."""
        return self.without(self.labels == NO_LABEL, reason_to_skip).with_classes(self.classes_present())

    def unlabeled_rows(self) -> list[Self]:
        """Returns a collection of the images that have no label, if there are any."""
        indices = np.flatnonzero(self.labels == NO_LABEL)
        return [self.take(indices).without_labels()] if len(indices) else []

    def with_warnings(self, *warnings: str) -> Self:
        return dataclasses.replace(self, warnings=(*self.warnings, *warnings))

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.labels[self.labels != NO_LABEL], minlength=len(self.classes))

    def classes_present(self) -> tuple[str, ...]:
        """Returns the classes that some image has. A format may declare more."""
        return tuple(itertools.compress(self.classes, self.class_counts()))

    def with_classes(self, classes: tuple[str, ...]) -> Self:
        """Returns the same images, with labels that index `classes`."""
        if classes == self.classes:
            return self
        label_of = {spelling: label for label, name in enumerate(classes) for spelling in (name.strip(), name)}
        unknown = [name for name in self.classes_present() if name not in label_of]
        if unknown:
            raise UserError(f"{self.origin} has classes that training did not: {', '.join(map(repr, unknown[:5]))}.")
        relabel = np.array([*(label_of.get(name, NO_LABEL) for name in self.classes), NO_LABEL], np.int32)
        return dataclasses.replace(self, classes=classes, labels=relabel[self.labels])

    def log(self, use: str) -> None:
        """Logs what was read. `use` says what the images are for, such as "To score"."""
        counts = self.class_counts()
        found = []
        if counts.any():
            listed = [f"{name}: {count:,}" for name, count in zip(self.classes, counts, strict=True)]
            rest = counts[_MAX_CLASSES_LISTED:]
            if len(rest):
                listed[_MAX_CLASSES_LISTED:] = [f"and {len(rest):,} more classes of {rest.min():,} to {rest.max():,}"]
            found.append(f"{counts.sum():,} labeled ({', '.join(listed)})")
        if counts.sum() < len(self):
            found.append(f"{len(self) - counts.sum():,} unlabeled")
        found += [f"{count:,} passed over ({reason})" for reason, count in self.skipped.items() if count]
        labeled_by = f", by {self.labeled_by}" if self.labeled_by else ""
        logger.info("%s: %s%s: %s.", use, self.origin, labeled_by, "; ".join(found) or "no images")
        for warning in self.warnings:
            logger.warning("Warning: %s", warning)

    def deep_sample(self, indices: Sequence[int] | np.ndarray) -> Iterator[np.ndarray]:
        """Yields the stored values of some of these images, where they have more than 8 bits."""
        for index in indices[:: 1 + len(indices) // _SAMPLED_FOR_DEPTH] if self.may_be_deep else ():
            with contextlib.suppress(images.DamagedImage):  # it is named when all are read
                values = images.deep_values(self.read([int(index)])[0])
                if values is not None and values.dtype != np.uint8:
                    yield values

    def each(
        self,
        use: Callable[[Image.Image, bytes], T],
        indices: np.ndarray,
        damage: DamageCount,
        doing: str = "Reading images",
        depth: Depth | None = None,
        decode_all: Callable[..., Iterator[Any]] = decoding.in_threads,
    ) -> Iterator[tuple[int, T]]:
        """Yields the index of each whole image, and what `use` makes of it and its bytes."""

        def use_and_check(image: Image.Image, content: bytes) -> tuple[T, bool]:
            return use(image, content), images.is_blank(image)

        results = decode_all(self.read, indices, use_and_check, depth or self.depth)
        blank = []
        for index, result in zip(map(int, indices), with_progress(results, len(indices), doing), strict=True):
            if isinstance(result, images.DamagedImage):
                damage.add(self.name(index), result)
                continue
            made, is_blank = result
            if is_blank:
                blank.append(index)
            yield index, made
        if blank:
            damage.note_blank(self.name(min(blank)), len(blank))

    def framed(self, framing: Framing, indices: np.ndarray, damage: DamageCount) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the pixels of each whole image."""
        return self.each(functools.partial(_frame, framing), indices, damage, depth=framing.depth)

    def decoded(
        self, framing: Framing, indices: np.ndarray | None = None, damage: DamageCount | None = None
    ) -> "Decoded":
        """Returns all images, or those at `indices`, in memory. Damaged ones are named, counted and left out."""
        wanted = np.arange(len(self)) if indices is None else indices
        pixels, kept = self._framed_stack(framing, wanted, damage or DamageCount(self.origin, len(self)))
        keeps_shards = self.shard_ends is not None and indices is None
        return Decoded(
            origin=self.origin,
            classes=self.classes,
            labels=self.labels[kept],
            skipped=self.skipped + collections.Counter(damaged=len(wanted) - len(kept)),
            shard_ends=np.searchsorted(kept, np.asarray(self.shard_ends)) if keeps_shards else None,
            levels=self.levels,
            depth=framing.depth,
            array=LazyArray.of(pixels),
            kept=kept,
        )

    def _framed_stack(
        self, framing: Framing, indices: np.ndarray, damage: DamageCount
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pixels of the whole images among `indices` as one array, and their indices."""
        pixels = np.empty((len(indices), framing.size, framing.size, framing.channels), np.uint8)
        kept: list[int] = []
        decode_all = decoding.in_processes if decoding.needs_processes(self.read, indices) else decoding.in_threads
        frame = functools.partial(_frame, framing)
        for index, image in self.each(frame, indices, damage, depth=framing.depth, decode_all=decode_all):
            pixels[len(kept)] = image
            kept.append(index)
        return pixels[: len(kept)], np.array(kept, np.int64)


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """An array of which a header has told the shape and the type. Limits are checked on those, before it is loaded."""

    shape: tuple[int, ...]
    dtype: np.dtype  # as it is stored
    load: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.shape, array.dtype, lambda: array)

    @functools.cached_property
    def values(self) -> np.ndarray:
        return self.load()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrays(Collection):
    """Images that are loaded into memory all at once, when the first is needed."""

    may_be_deep = False

    array: LazyArray  # loads as uint8 or float32, of shape (count, height, width, channels)

    @property
    def channels(self) -> int:
        return self.array.shape[-1]

    @property
    def pixels(self) -> np.ndarray:
        return self.array.values if self.taken is None else self.array.values[self.taken]

    def holds_pictures(self) -> bool:
        """Returns whether image files could hold them. It loads them only if the header leaves that open."""
        return self.array.dtype.kind in "ui" and self.channels in (1, 3) and images.is_picture(self.array.values)

    def read(self, indices: Sequence[int]) -> list[bytes]:
        """Images that no file could hold give their raw values, which serve only to compare them."""
        encode = images.as_file if self.holds_pictures() else np.ndarray.tobytes
        return [encode(self.array.values[position]) for position in self.positions(indices)]

    def framed(self, framing: Framing, indices: np.ndarray, damage: DamageCount) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, len(indices), BLOCK):
            pixels, kept = self._framed_stack(framing, indices[start : start + BLOCK], damage)
            yield from zip(kept.tolist(), pixels, strict=True)

    def _framed_stack(
        self, framing: Framing, indices: np.ndarray, damage: DamageCount
    ) -> tuple[np.ndarray, np.ndarray]:
        values = self.array.values
        positions = self.positions(indices)
        is_everything = len(positions) == len(values) and np.array_equal(positions, np.arange(len(values)))
        if not is_everything:  # indexing would copy gigabytes
            values = values[positions]
        if not isinstance(self, Decoded):
            values = images.on_pixel_scale(values, framing)
        return images.frame_arrays(values, framing), indices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoded(Arrays):
    """Framed images, in which white is 255 even in floats."""

    kept: np.ndarray  # the index of each image in the collection that it came from


def _frame(framing: Framing, image: Image.Image, content: bytes) -> np.ndarray:
    return images.frame(image, framing)


def checksum(size: int, ending: bytes) -> int:
    """Returns a number that copies of a file share, from its size and its last bytes. It is 0 for an empty file."""
    return size % 2**32 << 32 | zlib.crc32(ending[-CHECKSUM_TAIL:])


def measured_depth(parts: Sequence[Collection]) -> Depth:
    """Returns the levels of a sample of these images. Shards hold 8 bits, and record the depth of their source."""
    measured = Depth.of_images(values for part in parts for values in part.deep_sample(range(len(part))))
    return measured or parts[0].depth


def no_labels(count: int) -> np.ndarray:
    """Returns the labels of unlabeled images, in no memory."""
    return np.broadcast_to(np.int32(NO_LABEL), count)


def numbered(count: int) -> tuple[str, ...]:
    """Returns names for classes that have none."""
    return tuple(map(str, range(count)))
