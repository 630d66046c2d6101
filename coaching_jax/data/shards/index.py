"""The index of a list of shards: where every image lies, and its label.

Making it reads all the shards once, and so finds a damaged one before training does. It is then cached and
memory-mapped, so that resuming takes little time and memory however large the data set is.
"""

import dataclasses
import hashlib
import io
import logging
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from coaching_jax.data.location import Location
from coaching_jax.data.shards.records import BrokenShard, example_type, scan_tar, scan_tfrecord
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import cache_directory, write_whole

logger = logging.getLogger(__name__)

_VERSION = 1
_CHECKSUM_BYTES = 4
_ROW = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("length", "<u4"), ("label", "<i8"), ("number", "<i4")])


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    size: int
    modified: str
    records: int | None = None  # if its writer recorded how many


def find_shard(folder: Location, name: str, records: int | None = None) -> Shard:
    if name not in folder.details:
        raise UserError(f"The shard {folder.join(name)} is missing.")
    details = folder.details[name]
    return Shard(name, details["size"], str(details.get("mtime", "")), records)


def load_index(folder: Location, shards: Sequence[Shard]) -> np.ndarray:
    """Returns one row for each image, in the order of the shards."""
    key = hashlib.sha256(repr((_VERSION, folder.url, list(shards))).encode()).hexdigest()[:32]
    local = cache_directory("indexes") / f"{key}.npy"
    if local.exists() and _is_whole(local.read_bytes()):
        return np.load(local, mmap_mode="r")
    # A new TPU slice starts with an empty disk, so a bucket keeps a copy beside the shards.
    shared = folder.join(f".coaching_index_{key}.npy") if folder.is_remote else None
    content = folder.system.cat_file(shared) if shared and folder.system.exists(shared) else b""
    if not _is_whole(content):
        content = _scan(folder, shards)
        if shared:
            try:
                folder.system.pipe_file(shared, content)
            except OSError as error:
                logger.warning("Every new machine will index %s again: it is not writable (%s).", folder.url, error)
    local.parent.mkdir(parents=True, exist_ok=True)
    write_whole(local, content)
    return np.load(local, mmap_mode="r")


def _scan(folder: Location, shards: Sequence[Shard]) -> bytes:
    def scan_one(number: int) -> np.ndarray:
        shard = shards[number]
        scan = scan_tar if shard.name.endswith(".tar") else scan_tfrecord
        try:
            with folder.system.open(folder.join(shard.name), "rb", block_size=2**24) as file:
                rows = np.array([(number, *record) for record in scan(file)], _ROW)
            if shard.records is not None and len(rows) != shard.records:
                raise BrokenShard(f"is cut: it has {len(rows):,} of its {shard.records:,} records")
        except BrokenShard as reason:
            raise UserError(f"The shard {folder.join(shard.name)} {reason}.") from reason
        return rows

    logger.info("Indexing %d shards in %s. This happens once.", len(shards), folder.url)
    example_type()  # imports TFDS before any thread starts
    with ThreadPoolExecutor(16) as threads:
        scans = threads.map(scan_one, range(len(shards)))
        rows = np.concatenate(list(tqdm(scans, total=len(shards), unit="shard", disable=None, leave=False, delay=1)))
    content = io.BytesIO()
    np.save(content, rows)
    return content.getvalue() + _checksum(content.getbuffer())  # NumPy reads no further than the array


def _checksum(content: memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def _is_whole(content: bytes) -> bool:
    array = memoryview(content)[:-_CHECKSUM_BYTES]
    return len(array) > 0 and content[-_CHECKSUM_BYTES:] == _checksum(array)
