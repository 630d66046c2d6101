"""A cache of arrays on disk, keyed by the digest of their input. Several fits may use it at once."""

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

_VERSION = 2  # raise it when a change to the rows, the decoder, the framing or a backbone would give other bytes
_ROWS_PER_COMMIT = 32
_CHECKSUM_BYTES = 4
# Other errors, such as a lock or a full disk, are no reason to delete the file.
_ERRORS_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT", "SQLITE_TOOBIG")
_CREATE = "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, features BLOB NOT NULL)"
_SELECT = "SELECT CAST(features AS BLOB) FROM features WHERE image = ?"
_INSERT = "INSERT OR REPLACE INTO features VALUES (?, ?)"


class FeatureCache:
    """A row that fails its checksum counts as missing, and a damaged database is replaced by an empty one."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._pending: list[tuple[bytes, bytes]] = []
        with self._replacing_if_damaged():
            self._connect()

    def __contains__(self, digest: object) -> bool:
        return isinstance(digest, bytes) and self.get(digest, np.uint8) is not None

    def get(self, digest: bytes, dtype: type[np.generic] = np.float32) -> np.ndarray | None:
        with self._replacing_if_damaged():
            (stored,) = self._database.execute(_SELECT, (digest,)).fetchone() or (None,)
            if stored and stored == _with_checksum(digest, stored[_CHECKSUM_BYTES:]):
                return np.frombuffer(stored, dtype, offset=_CHECKSUM_BYTES)
        return None

    def put(self, digest: bytes, values: np.ndarray) -> None:
        """Rows are committed in small batches, so an interruption loses little and no other fit waits long."""
        self._pending.append((digest, _with_checksum(digest, values.tobytes())))
        if len(self._pending) >= _ROWS_PER_COMMIT:
            self.commit()

    def commit(self) -> None:
        with self._replacing_if_damaged(), self._database:
            self._database.executemany(_INSERT, self._pending)
        self._pending.clear()

    def close(self) -> None:
        self._database.close()

    def _connect(self) -> None:
        self._database = sqlite3.connect(self._file, timeout=60)
        self._database.execute(_CREATE)

    @contextlib.contextmanager
    def _replacing_if_damaged(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_ERRORS_OF_DAMAGE):
                raise
            logger.warning("The cache %s is damaged (%s). Its content will be computed again.", self._file, error)
            self.close()
            self._file.unlink(missing_ok=True)
            self._connect()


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


def _with_checksum(digest: bytes, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(digest)).to_bytes(_CHECKSUM_BYTES, "little") + content
