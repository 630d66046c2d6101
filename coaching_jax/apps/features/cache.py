"""Arrays on disk, by the digest of what they were computed from. Several fits may share one cache."""

import contextlib
import logging
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import cache_directory

logger = logging.getLogger(__name__)

_VERSION = 2  # raise it when the rows' form, the reader, the framing or a backbone's code would give other bytes
_ROWS_PER_COMMIT = 32
_CHECKSUM_BYTES = 4
_SIGNS_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT", "SQLITE_TOOBIG")
_INSERT = "INSERT OR REPLACE INTO features VALUES (?, ?)"


class FeatureCache:
    """A row that fails its checksum counts as missing, so it is computed again."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._pending: list[tuple[bytes, bytes]] = []
        self._database = self._connect()
        with self._mending():
            _make_table(self._database)

    def __contains__(self, digest: object) -> bool:
        return isinstance(digest, bytes) and self.get(digest, np.uint8) is not None

    def get(self, digest: bytes, dtype: type[np.generic] = np.float32) -> np.ndarray | None:
        row = None
        with self._mending():
            query = "SELECT CAST(features AS BLOB) FROM features WHERE image = ?"
            row = self._database.execute(query, (digest,)).fetchone()
        if row is None or not _is_whole(digest, row[0]):
            return None
        return np.frombuffer(row[0][_CHECKSUM_BYTES:], dtype)

    def put(self, digest: bytes, values: np.ndarray) -> None:
        content = values.tobytes()
        self._pending.append((digest, _checksum(digest, content) + content))
        if len(self._pending) >= _ROWS_PER_COMMIT:
            self.commit()

    def commit(self) -> None:
        with self._mending(), self._database:  # a short transaction, so that another fit does not wait long
            self._database.executemany(_INSERT, self._pending)
        self._pending.clear()

    def close(self) -> None:
        self._database.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._file, timeout=60)

    @contextlib.contextmanager
    def _mending(self) -> Iterator[None]:
        """Where the database itself is damaged, its whole rows move to a new one."""
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_SIGNS_OF_DAMAGE):
                raise
            logger.warning("The cache %s is damaged (%s). What is lost will be computed again.", self._file, error)
            rows = [*self._whole_rows(), *self._pending]
            self._database.close()
            self._file.unlink(missing_ok=True)
            self._database = self._connect()
            _make_table(self._database)
            with self._database:
                self._database.executemany(_INSERT, rows)

    def _whole_rows(self) -> Iterator[tuple[bytes, bytes]]:
        query = "SELECT CAST(image AS BLOB), CAST(features AS BLOB) FROM features WHERE rowid = ?"
        for number in range(1, self._file.stat().st_size // 256):  # no row is smaller, and they are numbered from 1
            with contextlib.suppress(sqlite3.Error, UnicodeDecodeError):
                yield from (row for row in self._database.execute(query, (number,)) if _is_whole(*row))


@contextlib.contextmanager
def open_cache(name: str) -> Iterator[FeatureCache]:
    file = cache_directory("features") / f"{name}-{_VERSION}.sqlite"
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(FeatureCache(file)) as cache:
            yield cache
            cache.commit()
    except sqlite3.Error as error:
        raise UserError(f"The feature cache {file} failed: {error}. It can be deleted.") from error


def _make_table(database: sqlite3.Connection) -> None:
    database.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, features BLOB NOT NULL)")


def _checksum(digest: bytes, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(digest)).to_bytes(_CHECKSUM_BYTES, "little")


def _is_whole(digest: bytes | None, stored: bytes | None) -> bool:
    return bool(digest and stored and stored[:_CHECKSUM_BYTES] == _checksum(digest, stored[_CHECKSUM_BYTES:]))
