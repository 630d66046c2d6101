"""Reads single images out of Parquet files.

Parquet compresses many rows together, so one image cannot be read alone. As Hugging Face's own library does, we
therefore unpack the images once into the cache. Only their index is kept in memory.
"""

import contextlib
import dataclasses
import hashlib
import io
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from coaching_jax.data import images
from coaching_jax.data.collection import Collection, checksum, no_labels
from coaching_jax.data.location import Location
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import cache_directory, write_whole, writing

logger = logging.getLogger(__name__)

_ROW = np.dtype([("offset", "<u8"), ("length", "<u4"), ("checksum", "<u8")])
_ROWS_AT_A_TIME = 256


class ArrowImages(Collection):
    def is_upright(self, content: bytes) -> bool:
        return images.is_upright(content)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _UnpackedImages(ArrowImages):
    file: Path  # the images' bytes, one after another
    index: np.ndarray

    def read(self, indices: Sequence[int]) -> list[bytes]:
        rows = self.index[self.positions(indices)].tolist()
        with self.file.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), length, offset) for offset, length, _ in rows]

    def checksums(self) -> np.ndarray:
        return self.index["checksum"] if self.taken is None else self.index["checksum"][self.taken]


def image_bytes(cell: bytes | dict[str, Any] | None, folder: str = "") -> bytes:
    """Returns the image in a cell of Hugging Face's type `Image`, which holds its bytes or else its file's path."""
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"] is not None or not cell.get("path"):
        return cell["bytes"] or b""
    if "://" in cell["path"]:
        raise UserError(
            f"The image {cell['path']} is not on this machine. Save the data set with `save_to_disk` first."
        )
    return Path(folder, cell["path"]).read_bytes()


def read_schema(location: Location, file: str) -> Any:
    with _opened(location, file) as parquet:
        return parquet.schema_arrow


def read_column(location: Location, files: Sequence[str], column: str) -> Any:
    import pyarrow as pa

    tables = []
    for file in files:
        with _opened(location, file) as parquet:
            tables.append(parquet.read([column], use_threads=False).combine_chunks())
    return pa.concat_tables(tables, promote_options="permissive").column(0)


def open_images(location: Location, files: Sequence[str], column: str) -> Collection:
    """Returns a column of images without labels. The first call for these files unpacks them."""
    details = [location.system.info(location.join(file)) for file in files]
    stamps = [(found["size"], str(found.get("mtime"))) for found in details]
    key = hashlib.sha256(repr((location.url, files, stamps, column)).encode()).hexdigest()[:32]
    unpacked = cache_directory("parquet") / f"{key}.images"
    index_file = unpacked.with_suffix(".npy")
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(unpacked.with_suffix(".lock")):  # the processes of one job take turns
        if not _is_whole(unpacked, index_file):
            logger.info(
                "Unpacking %d Parquet files of %s into %s. This happens once.", len(files), location.url, unpacked
            )
            index_file.unlink(missing_ok=True)
            write_whole(index_file, _unpack(location, files, column, unpacked))
    index = np.load(index_file, mmap_mode="r")
    return _UnpackedImages(classes=(), labels=no_labels(len(index)), file=unpacked, index=index)


def _unpack(location: Location, files: Sequence[str], column: str, target: Path) -> bytes:
    """Writes the images to `target`, and returns their index as an .npy file."""

    def contents() -> Iterator[bytes]:
        for file in files:
            with _opened(location, file) as parquet:
                for batch in parquet.iter_batches(_ROWS_AT_A_TIME, columns=[column], use_threads=False):
                    yield from (image_bytes(cell, location.url) for cell in batch.column(0).to_pylist())

    def write_each(output: io.BufferedWriter) -> Iterator[tuple[int, int, int]]:
        offset = 0
        for content in contents():
            with writing(target):
                output.write(content)
            yield offset, len(content), checksum(len(content), content)
            offset += len(content)

    with target.open("wb") as output:
        index = np.fromiter(write_each(output), _ROW)
        output.flush()
        os.fsync(output.fileno())
    content = io.BytesIO()
    np.save(content, index)
    return content.getvalue()


def _is_whole(unpacked: Path, index_file: Path) -> bool:
    try:
        return int(np.load(index_file, mmap_mode="r")["length"].sum()) == unpacked.stat().st_size
    except (OSError, ValueError, EOFError):
        return False


@contextlib.contextmanager
def _opened(location: Location, file: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with location.system.open(location.join(file), "rb") as opened:
            yield pq.ParquetFile(opened, buffer_size=2**20, pre_buffer=False)  # a row group may be larger than memory
    except (pa.ArrowInvalid, OSError) as error:
        if type(error) not in (pa.ArrowInvalid, OSError) or getattr(error, "errno", None):
            raise
        raise UserError(f"{location.join(file)} is cut or damaged, or is no Parquet file: {error}") from error
