"""Decodes many images on every core, and keeps count of the damaged ones."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from PIL import Image

from coaching_jax.data import images
from coaching_jax.data.depth import Depth
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Read = Callable[[Sequence[int]], list[bytes]]
Use = Callable[[Image.Image, bytes], T]

BLOCK = 512  # bounds the images that wait in memory
_CHUNK = 16  # images that a thread reads at a time
_MANY_FILES = 10_000  # fewer take less time to decode than processes take to start
_SMALL_FILE = 2**15  # bytes
_IDLE_SECONDS = 5  # after which a process ends. Until then, the next part of the data set can use it
# A few damaged images are part of any large collection. More than both of these means that something else is wrong.
_DAMAGED_SHARE = 0.05
_DAMAGED_COUNT = 10


def in_threads(read: Read, indices: np.ndarray, use: Use[T], depth: Depth) -> Iterator[T | images.DamagedImage]:
    """Yields in order what `use` makes of each image and its bytes, or else why the image is damaged."""

    def decode_chunk(chunk: list[int]) -> list[T | images.DamagedImage]:
        return _decode_each(use, depth, read(chunk))

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for start in range(0, len(indices), BLOCK):
            block = indices[start : start + BLOCK].tolist()
            chunks = (block[first : first + _CHUNK] for first in range(0, len(block), _CHUNK))
            yield from itertools.chain.from_iterable(threads.map(decode_chunk, chunks))


def in_processes(read: Read, indices: np.ndarray, use: Use[T], depth: Depth) -> Iterator[T | images.DamagedImage]:
    """The same, for a caller that keeps every result, and a `use` that can be pickled and changes nothing."""
    import joblib  # here, since most commands never need it

    decode = joblib.delayed(functools.partial(_decode_each, use, depth))
    blocks = (read(indices[start : start + BLOCK].tolist()) for start in range(0, len(indices), BLOCK))
    processes = joblib.Parallel(-1, "loky", return_as="generator", batch_size=1, idle_worker_timeout=_IDLE_SECONDS)
    return itertools.chain.from_iterable(processes(map(decode, blocks)))


def needs_processes(read: Read, indices: np.ndarray) -> bool:
    """Threads share out large files well. A small one's time is mostly spent in Python, under the GIL."""
    if len(indices) < _MANY_FILES:
        return False
    sample = read(indices[:: 1 + len(indices) // _CHUNK].tolist())
    return max(map(len, sample)) <= _SMALL_FILE


def _decode_each(use: Use[T], depth: Depth, contents: list[bytes]) -> list[T | images.DamagedImage]:
    results: list[T | images.DamagedImage] = []
    for content in contents:
        try:
            results.append(use(images.decode(content, depth), content))
        except images.DamagedImage as reason:
            results.append(reason)
    return results


@dataclasses.dataclass
class DamageCount:
    """Names each damaged image once, and stops the job when there are too many."""

    origin: str
    total: int
    stops: bool = True
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # by the image's name
    has_blank: bool = False

    def add(self, name: str, reason: Exception) -> None:
        if name not in self.reasons:
            self.reasons[name] = str(reason)
            logger.warning("Damaged image, passed over: %s (%s)", name, reason)
        allowed = min(max(_DAMAGED_COUNT, _DAMAGED_SHARE * self.total), self.total - 1)
        if self.stops and len(self.reasons) > allowed:
            raise UserError(
                f"Too many images of {self.origin} are damaged ({len(self.reasons):,} of {self.total:,}; the limit is "
                f"{_DAMAGED_SHARE:.0%}). The last was {name}: {reason}."
            )

    def note_blank(self, first: str, count: int) -> None:
        if not self.has_blank:
            logger.warning(
                "Warning: blank images (%s so far), such as %s. Each has one colour, or has more than 8 bits and "
                "other levels than the training images.",
                f"{count:,}",
                first,
            )
        self.has_blank = True
