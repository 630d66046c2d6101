"""Tells the images of one table apart by their bytes."""

import dataclasses
import hashlib
from collections.abc import Container

import numpy as np

from coaching_jax.data import images
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.progress import with_progress


def content_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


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
