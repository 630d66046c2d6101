"""Decodes many images on every core, and keeps count of the damaged ones."""

import dataclasses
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

BLOCK = 512  # bounds the images that wait in memory
_CHUNK = 16  # images that a thread reads at a time
# A few damaged images are part of any large collection. More than both of these means that something else is wrong.
_DAMAGED_SHARE = 0.05
_DAMAGED_COUNT = 10


def decode_all(
    read: Callable[[Sequence[int]], list[bytes]],
    indices: np.ndarray,
    use: Callable[[Image.Image, bytes], T],
    depth: Depth,
) -> Iterator[T | images.DamagedImage]:
    """Yields in order what `use` makes of each image and its bytes, or else why the image is damaged."""

    def decode(content: bytes) -> T | images.DamagedImage:
        try:
            return use(images.decode(content, depth), content)
        except images.DamagedImage as reason:
            return reason

    def decode_chunk(chunk: list[int]) -> list[T | images.DamagedImage]:
        return [decode(content) for content in read(chunk)]

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for start in range(0, len(indices), BLOCK):
            block = indices[start : start + BLOCK].tolist()
            chunks = (block[first : first + _CHUNK] for first in range(0, len(block), _CHUNK))
            yield from itertools.chain.from_iterable(threads.map(decode_chunk, chunks))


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
