"""Fetches many ranges of bytes from a folder's files at once."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from coaching_jax.data.location import Location
from coaching_jax.support.tensorstore_buckets import CREDENTIALS_ADVICE, open_store, takes_credentials

logger = logging.getLogger(__name__)


class Range(NamedTuple):
    name: str
    start: int
    stop: int


def fetch(folder: Location, ranges: Sequence[Range]) -> list[bytes]:
    """Returns the bytes of each range. One that runs past the end of its file comes back short."""
    if folder.url.startswith("gs://") and _can_use_tensorstore(folder.url):
        return _from_bucket(folder, ranges)
    paths = [folder.join(part.name) for part in ranges]
    starts = [part.start for part in ranges]
    stops = [part.stop for part in ranges]
    blocks = folder.system.cat_ranges(paths, starts, stops)
    for block in blocks:
        if isinstance(block, Exception):
            raise block
    return blocks


def _from_bucket(folder: Location, ranges: Sequence[Range]) -> list[bytes]:
    """Reads through TensorStore's own threads. gcsfs runs in Python, where one core could not feed a TPU."""
    store = open_store(folder.url)
    requests = [store.read(part.name, byte_range=slice(part.start, part.stop)) for part in ranges]
    return [_content(request, folder.join(part.name)) for request, part in zip(requests, ranges, strict=True)]


def _content(request: Any, path: str) -> bytes:
    try:
        reply = request.result()
    except ValueError as error:  # TensorStore names a failure only in its message, after it has tried again
        if "OUT_OF_RANGE" in str(error):
            return b""
        kind = PermissionError if "PERMISSION_DENIED" in str(error) else ConnectionError
        raise kind(f"{path} could not be read: {error}") from error
    if reply.state == "missing":
        raise FileNotFoundError(f"The shard {path} is missing.")
    return reply.value


@functools.cache
def _can_use_tensorstore(url: str) -> bool:
    if not takes_credentials(url):
        logger.warning("Warning: %s is read through gcsfs, which is slower. %s", url, CREDENTIALS_ADVICE)
    return takes_credentials(url)
