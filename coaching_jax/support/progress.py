"""Progress through many images: a bar in a terminal, and a line now and then in a log file."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30


def with_progress(images: Iterable[T], total: int, doing: str) -> Iterator[T]:
    started = last_line = time.monotonic()
    with tqdm(images, doing, total, unit="image", disable=None, leave=False, delay=2, smoothing=0) as bar:
        for done, image in enumerate(bar, start=1):
            yield image
            now = time.monotonic()
            if bar.disable and now - last_line >= _SECONDS_BETWEEN_LINES:
                left = tqdm.format_interval((now - started) * (total - done) / done)
                last_line = now
                logger.info("%s: %d of %d, %s left.", doing, done, total, left)
