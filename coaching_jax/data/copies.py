"""Tells images apart by their bytes."""

import dataclasses
import functools
import hashlib
from collections.abc import Container

import numpy as np

from coaching_jax.data import images
from coaching_jax.data.collection import Collection
from coaching_jax.data.shards.collection import Shards
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.progress import with_progress


def content_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


class CopyFinder:
    """Finds the images that two collections share. It reads in full only those whose cheap checksums agree."""

    def __init__(self, collection: Collection) -> None:
        self.collection = collection

    def also_in(self, other: "CopyFinder") -> np.ndarray:
        """Returns a mask of the images that `other` has too. Shards are too large to read, and go by their parts."""
        ours, theirs = self.collection, other.collection
        if isinstance(ours, Shards) or isinstance(theirs, Shards):
            return np.full(len(ours), ours.origin == theirs.origin)
        if not len(ours) or not len(theirs):
            return np.zeros(len(ours), bool)
        # np.isin would sort both, in ten times their memory. An empty file is damaged, and no copy.
        known = np.sort(other._checksums)
        nearest = known.take(np.searchsorted(known, self._checksums), mode="clip")
        is_shared = (nearest == self._checksums) & (nearest != 0)
        their_candidates = np.flatnonzero(np.isin(other._checksums, self._checksums[is_shared]))
        their_digests = {other._digest(index) for index in their_candidates.tolist()}
        for index in np.flatnonzero(is_shared).tolist():
            is_shared[index] = self._digest(index) in their_digests
        return is_shared

    @functools.cached_property
    def _checksums(self) -> np.ndarray:
        return self.collection.checksums()

    def _digest(self, index: int) -> bytes:
        return content_digest(self.collection.read([index])[0])


def with_digests(table: ImageTable, known_whole: Container[bytes] = ()) -> ImageTable:
    """Reads every file, and decodes none. The headers of those whose digests are in `known_whole` are not checked."""
    digests = []
    first_row: dict[bytes, int] = {}
    for row in with_progress(range(len(table)), len(table), "Reading files"):
        (content,) = table.read([row])
        digest = content_digest(content)
        if digest not in known_whole and not _has_header(content, table.name(row)):
            # Two empty files or two error pages are no copies: each must be named as damaged.
            digest = content_digest(content + b"%d" % len(first_row))
        first_row.setdefault(digest, row)
        digests.append(digest)
    originals = np.array([first_row[digest] for digest in digests], np.int64)
    return dataclasses.replace(table, digests=digests, originals=originals)


def without_copies(table: ImageTable) -> ImageTable:
    """Passes over repeated labeled and test images. Unlabeled copies stay, since each file gets a prediction."""
    for role in (Role.LABELED, Role.TEST):
        rows = table.rows(role)
        _refuse_two_labels(table, rows)
        table = table.with_role(np.setdiff1d(rows, distinct(table, rows)), Role.COPY)
    return table


def distinct(table: ImageTable, rows: np.ndarray) -> np.ndarray:
    """Returns the first of `rows` for each different image."""
    _, firsts = np.unique(table.originals[rows], return_index=True)
    return rows[np.sort(firsts)]


def _has_header(content: bytes, name: str) -> bool:
    try:
        images.check_header(content)
    except images.TooLarge as reason:
        raise UserError(f"{name} cannot be read: {reason}. Shrink it or move it away.") from None
    except images.DamagedImage:
        return False
    return True


def _refuse_two_labels(table: ImageTable, rows: np.ndarray) -> None:
    def described(row: int) -> str:
        return f"{table.classes[table.labels[row]]!r} as {table.name(row)}"

    first_row: dict[int, int] = {}
    for row in rows.tolist():
        first = first_row.setdefault(table.originals[row], row)
        if table.labels[first] != table.labels[row]:
            raise UserError(f"One image has two labels: {described(first)}, and {described(row)}.")
