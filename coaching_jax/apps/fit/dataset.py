"""Decides which rows of a fit's table are trained on and which are scored, once the files have been read."""

import collections
import dataclasses
import hashlib
import json

import numpy as np

from coaching_jax.apps.features import near_copies
from coaching_jax.apps.features.cache import open_cache
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.copies import content_digest
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.depth import Depth
from coaching_jax.data.listing import Images
from coaching_jax.data.source import Summary
from coaching_jax.data.table import USED, ImageTable, Mark, Role
from coaching_jax.support.errors import UserError
from coaching_jax.training.settings import Settings


def with_image_paths(settings: Settings, images: Images) -> Settings:
    """Records the paths of the unlabeled and the test images, and the names of the label file's columns."""
    data = dataclasses.replace(
        settings.data,
        unlabeled=images.location("unlabeled"),
        test=images.location("test") or "none",
        path_column=images.columns.path,
        label_column=images.columns.label,
    )
    return dataclasses.replace(settings, data=data)


def with_damage_marked(table: ImageTable, whole: np.ndarray) -> ImageTable:
    """`whole` is a mask of the rows whose images could be decoded."""
    used = table.rows(*USED)
    return table.with_role(used[~whole[used]], Role.DAMAGED)


def without_damaged(table: ImageTable, whole: np.ndarray) -> ImageTable:
    """Marks the damaged images, and refuses the table if too few others are left for a fit."""
    labeled_before = table.labels[table.rows(Role.LABELED)]
    table = with_damage_marked(table, whole)
    emptied = np.setdiff1d(labeled_before, table.labels[table.rows(Role.LABELED)])
    if len(emptied):
        raise UserError(f"Every labeled image of the class {table.classes[emptied[0]]!r} is damaged.")
    if len(training_rows(table)) < len(table.classes):
        raise UserError("There are fewer images to learn from than classes, once copies and test images are left out.")
    return table


def training_rows(table: ImageTable) -> np.ndarray:
    """Returns the labeled and the unlabeled rows, with each image once and no test image."""
    learned_from = table.originals[table.rows(Role.LABELED, Role.UNLABELED)]
    return np.setdiff1d(learned_from, table.originals[table.rows(Role.TEST)])


def sorted_by_content(table: ImageTable, rows: np.ndarray) -> np.ndarray:
    """Sorts rows by their images' digests, so that every layout of the same images gives the same model."""
    return np.array(sorted(rows.tolist(), key=table.digests.__getitem__), np.int64)


def training_labels(table: ImageTable) -> np.ndarray:
    """Returns each row's label, with NO_LABEL for the test images."""
    return np.where(table.roles == Role.LABELED, table.labels, NO_LABEL)


def has_chosen_marks(table: ImageTable) -> bool:
    """Returns whether the label file says which images were drawn at random and which were suggested."""
    return not {Mark.RANDOM, Mark.SUGGESTED}.isdisjoint(table.marks.values())


def is_unbiased(table: ImageTable, rows: np.ndarray) -> np.ndarray:
    """Returns a mask over `rows` that leaves out suggested images, which are harder than most."""
    return (table.roles[rows] == Role.TEST) | table.marked(Mark.RANDOM)[rows] | (not has_chosen_marks(table))


def counted_once(table: ImageTable, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns a mask of the `rows` to score: one of each group of near copies, and no copy of a labeled image."""
    unbiased = np.flatnonzero(is_unbiased(table, rows))
    is_first = np.isin(np.arange(len(rows)), unbiased[np.unique(groups[rows[unbiased]], return_index=True)[1]])
    is_leaked = (table.roles[rows] == Role.TEST) & np.isin(groups[rows], groups[table.rows(Role.LABELED)])
    return is_first & ~is_leaked


def measured_depth(table: ImageTable) -> Depth:
    """Measures the bit depth on the training images, or on the test images if only those have more than 8 bits."""
    for rows in (training_rows(table), table.rows(Role.TEST)):
        depth = Depth.of_images(table.deep_sample(sorted_by_content(table, rows)))
        if depth:
            return depth
    return Depth()


def near_copy_groups(table: ImageTable) -> np.ndarray:
    """Returns a number for each row, shared with its near copies. Only labeled and test images are compared."""
    groups = np.arange(len(table))
    labeled = sorted_by_content(table, table.rows(Role.LABELED))
    test = sorted_by_content(table, table.rows(Role.TEST))
    if len(labeled):  # grouped on their own, since what is learned must not depend on the test images
        groups[labeled] = labeled[near_copies.group_near_copies(_thumbnails(table, labeled))]
    if len(test):
        both = np.concatenate([labeled, test])
        firsts = both[near_copies.group_near_copies(_thumbnails(table, both))]
        groups[test] = groups[firsts[len(labeled) :]]
    return groups


def _thumbnails(table: ImageTable, rows: np.ndarray) -> np.ndarray:
    with open_cache(f"thumbnails-{content_digest(repr(table.depth).encode()).hex()}") as cache:
        found = {row: cache.get(table.digests[row], np.uint8) for row in rows.tolist()}
        missing = np.array([row for row, pixels in found.items() if pixels is None], np.int64)
        damage = DamageCount(table.origin, len(rows), has_blank=True)  # blank images have been reported already
        for row, pixels in table.each(lambda image, _: near_copies.thumbnail(image), missing, damage):
            cache.put(table.digests[row], pixels)
            found[row] = pixels.ravel()
    return np.array(list(found.values())).reshape(-1, near_copies.THUMBNAIL_SIZE, near_copies.THUMBNAIL_SIZE)


def fingerprint(table: ImageTable) -> str:
    """Returns a hash of the images' bytes, roles and labels. Fits store it, so it must never change."""
    originals, numbers = np.unique(table.originals, return_inverse=True)
    digest = hashlib.sha256(json.dumps(table.classes).encode())
    digest.update(b"".join(table.digests[row] for row in originals))
    for role in USED:
        rows = table.rows(role)
        digest.update(np.concatenate([[len(rows)], numbers[rows], table.labels[rows]]).astype("<i8").tobytes())
    if table.marks:  # they decide which labels are scored
        digest.update(table.marked(Mark.RANDOM).tobytes())
    return digest.hexdigest()[:16]


def summary(table: ImageTable) -> Summary:
    counts = collections.Counter(table.roles.tolist())
    unused = collections.Counter({role: count for role, count in counts.items() if role not in USED})
    per_class = np.bincount(table.labels[table.rows(Role.LABELED)], minlength=len(table.classes))
    return Summary(
        classes=list(table.classes),
        channels=table.channels,
        labeled=counts[Role.LABELED],
        unlabeled=counts[Role.UNLABELED],
        validation=0,
        test=counts[Role.TEST],
        skipped=dict(table.skipped + unused),
        labeled_per_class=per_class.tolist(),
        fingerprint=fingerprint(table),
        depth=table.depth.to_stored(),
    )
