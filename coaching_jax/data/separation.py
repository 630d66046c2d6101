"""Keeps training, validation and test images apart, whether a copy is found by its path or by its bytes."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from coaching_jax.data.collection import Collection
from coaching_jax.data.copies import content_digest
from coaching_jax.data.parts import TEST, UNLABELED, VALIDATION
from coaching_jax.data.roles import Roles
from coaching_jax.data.shards.collection import Shards
from coaching_jax.data.table import ImageTable, Mark
from coaching_jax.support.errors import UserError


def keep_apart(roles: Roles) -> Roles:
    """Leaves test images out of all other roles, and validation images out of training. Each is counted as skipped."""
    held_out = [(TEST, CopyFinder(part)) for part in roles.test]
    validation = [_without_copies(part, VALIDATION, held_out) for part in roles.validation]
    validation = [part for part in validation if len(part)]
    held_out += [(VALIDATION, CopyFinder(part)) for part in validation]
    labeled = [_without_copies(part, "labeled", held_out) for part in roles.labeled]
    pool = without_repeated_files(roles.unlabeled, roles.labeled)
    unlabeled = [_without_copies(part, UNLABELED, held_out) for part in pool]

    kept_classes = {name for part in labeled for name in part.classes_present()}
    for part in roles.labeled:
        lost = [name for name in part.classes_present() if name not in kept_classes]
        if lost:
            raise UserError(
                f"Every image of the class {lost[0]!r} in {part.origin} is a test or validation image too. "
                "Those are never learned from, so give other images to train on."
            )
    return dataclasses.replace(roles, labeled=labeled, unlabeled=unlabeled, validation=validation)


def keep_apart_as_tables(roles: Roles) -> Roles:
    """Returns each part as an `ImageTable`, for a command that reads every image anyway. So shards are compared too."""
    tables = roles.map(ImageTable.of_collection)
    roles.check_scales()
    return keep_apart(tables)


def without_repeated_files(pool: Sequence[Collection], labeled: Sequence[Collection]) -> list[Collection]:
    """Returns the pool without files that are labeled, listed before, or marked as none of the classes."""
    if not any(isinstance(part, ImageTable) for part in pool):
        return list(pool)
    tables = [part for part in labeled if isinstance(part, ImageTable)]
    seen = {path for table in tables for path in table.whole_paths()}
    marks = {path: mark for table in tables for path, mark in table.marks.items()}
    kept = []
    for part in pool:
        if isinstance(part, ImageTable):
            paths = part.whole_paths()
            is_repeated = np.array([path in seen for path in paths], bool)
            seen.update(paths)
            part = part.without(is_repeated | dataclasses.replace(part, marks=marks).marked(Mark.NONE_OF_THESE))
        kept.append(part)
    return kept


def _without_copies(part: Collection, role: str, held_out: Sequence[tuple[str, "CopyFinder"]]) -> Collection:
    finder = CopyFinder(part)
    for other_role, other in held_out:
        is_shared = finder.also_in(other)
        if is_shared.any():
            first = part.name(int(is_shared.argmax()))
            warning = f"{is_shared.sum():,} {role} images are {other_role} images too, and are left out: {first}, ..."
            part = part.without(is_shared, f"{other_role} and {role}").with_warnings(warning)
            finder = CopyFinder(part)
    return part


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
