"""The table of a fit's images: the labeled rows, then the test rows, then the unlabeled ones."""

import collections
import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coaching_jax.data import folders
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.locate import open_labeled_files
from coaching_jax.data.source import Summary
from coaching_jax.data.splits import refuse_one_class
from coaching_jax.data.table import USED, ImageTable, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike, absolute

logger = logging.getLogger(__name__)

Labeled = PathLike | tuple[Sequence[Any], Sequence[Any]]
Unlabeled = PathLike | Sequence[Any]


def list_images(labeled: Labeled, unlabeled: Unlabeled | None, test: Labeled | None) -> ImageTable:
    """Reads no image, so that most mistakes are refused at once."""
    given = _list_labeled(labeled, "labeled")
    refuse_one_class(given)
    known = dataclasses.replace(given.take(given.rows(Role.LABELED)), skipped=given.skipped)
    pool = _list_pool(unlabeled, unreviewed=given.take(given.rows(Role.UNLABELED)), known=known)
    if test is None:
        return ImageTable.joined("this fit", [known, pool])
    given = _list_labeled(test, "test")
    scored = dataclasses.replace(given.take(given.rows(Role.LABELED)), skipped=given.skipped)
    scored = scored.with_classes(known.classes).with_role(np.arange(len(scored)), Role.TEST)
    return ImageTable.joined("this fit", [known, scored, pool])


def without_damaged(table: ImageTable, whole: np.ndarray) -> ImageTable:
    used = table.rows(*USED)
    table = table.with_role(used[~whole[used]], Role.DAMAGED)
    emptied = np.setdiff1d(np.arange(len(table.classes)), table.labels[table.rows(Role.LABELED)])
    if len(emptied):
        raise UserError(f"Every labeled image of the class {table.classes[emptied[0]]!r} is damaged.")
    return table


def pool_of(table: ImageTable) -> np.ndarray:
    """The rows to learn from without labels: each image once, and no test image."""
    learned_from = table.originals[table.rows(Role.LABELED, Role.UNLABELED)]
    return np.setdiff1d(learned_from, table.originals[table.rows(Role.TEST)])


def training_labels(table: ImageTable) -> np.ndarray:
    """For each row. A test image's label is not among them."""
    return np.where(table.roles == Role.LABELED, table.labels, NO_LABEL)


def fingerprint(table: ImageTable) -> str:
    """Of the images' bytes, their roles and their labels. It is stored, so it must never change."""
    originals, numbers = np.unique(table.originals, return_inverse=True)
    digest = hashlib.sha256(json.dumps(table.classes).encode())
    digest.update(b"".join(table.digests[row] for row in originals))
    for role in USED:
        rows = table.rows(role)
        digest.update(np.concatenate([[len(rows)], numbers[rows], table.labels[rows]]).astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def summary(table: ImageTable) -> Summary:
    counts = collections.Counter(table.roles.tolist())
    passed_over = collections.Counter({role: count for role, count in counts.items() if role not in USED})
    per_class = np.bincount(table.labels[table.rows(Role.LABELED)], minlength=len(table.classes))
    return Summary(
        classes=list(table.classes),
        channels=table.channels,
        labeled=counts[Role.LABELED],
        unlabeled=counts[Role.UNLABELED],
        validation=0,
        test=counts[Role.TEST],
        skipped=dict(table.skipped + passed_over),
        labeled_per_class=per_class.tolist(),
        fingerprint=fingerprint(table),
    )


def _list_labeled(given: Labeled, what: str) -> ImageTable:
    if isinstance(given, str | os.PathLike):
        return open_labeled_files(Path(absolute(given)))
    if len(given) != 2 or not len(given[0]) or len(given[0]) != len(given[1]):
        raise UserError(f"`{what}` must be a path, or a pair of images and as many labels.")
    images, labels = given
    return ImageTable.of_list(what, images, [str(label) for label in labels])


def _list_pool(given: Unlabeled | None, unreviewed: ImageTable, known: ImageTable) -> ImageTable:
    """The unlabeled images, and the rows of the label file that nobody has reviewed. No path stands twice."""
    if isinstance(given, str | os.PathLike):
        root = Path(absolute(given))
        if not root.is_dir():
            raise UserError(f"{root} is not a folder.")
        pool = folders.list_images(root)
    else:
        pool = ImageTable.of_list("unlabeled", () if given is None else given)

    missing = {path for path in unreviewed.whole_paths() if not Path(path).is_file()}
    if missing:
        logger.warning("%d unreviewed rows name no file, and are left out: %s, ...", len(missing), min(missing))
    left_out = missing | set(known.whole_paths())
    paths = [path for path in dict.fromkeys(pool.whole_paths() + unreviewed.whole_paths()) if path not in left_out]
    skipped = pool.skipped + collections.Counter({"unreviewed and missing": len(missing)})
    return ImageTable.of_paths(pool.origin, paths, arrays=pool.arrays, skipped=skipped)
