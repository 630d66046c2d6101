"""Features on disk, by the digest of the image's bytes. Several fits may share one cache."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coaching_jax.support.errors import UserError

_IMAGES_PER_COMMIT = 32


class FeatureCache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._pending: list[tuple[bytes, bytes]] = []

    def __contains__(self, digest: object) -> bool:
        return self._database.execute("SELECT 1 FROM features WHERE image = ?", (digest,)).fetchone() is not None

    def get(self, digest: bytes) -> np.ndarray | None:
        row = self._database.execute("SELECT features FROM features WHERE image = ?", (digest,)).fetchone()
        return None if row is None else np.frombuffer(row[0], "<f4")

    def put(self, digest: bytes, features: np.ndarray) -> None:
        self._pending.append((digest, features.astype("<f4").tobytes()))
        if len(self._pending) == _IMAGES_PER_COMMIT:
            self.commit()

    def commit(self) -> None:
        with self._database:  # a short transaction, so that another fit does not wait long
            self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", self._pending)
        self._pending.clear()


@contextlib.contextmanager
def open_cache(file: Path) -> Iterator[FeatureCache]:
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=60)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, features BLOB NOT NULL)")
            cache = FeatureCache(database)
            yield cache
            cache.commit()
    except sqlite3.Error as error:
        raise UserError(f"The feature cache {file} failed: {error}. It can be deleted.") from error
