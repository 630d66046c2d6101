"""`coaching suggest`: the images most worth labeling next."""

import csv
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from coaching_jax.apps.features.projection import Projection
from coaching_jax.apps.features.selection import select
from coaching_jax.apps.fit import dataset
from coaching_jax.apps.fit.fitting import fast_encoder
from coaching_jax.data import copies
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.table import ImageTable, Mark, Role
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

MAX_POOL = 10_000  # a larger pool is sampled, in the same way in every round


def suggest(table: ImageTable, count: int, overrides: Mapping[str, Any]) -> list[str]:
    """Returns the absolute paths of up to `count` of the table's unlabeled images, the best first."""
    prepare_process()
    encoder = fast_encoder(overrides)
    rows = np.union1d(table.rows(Role.LABELED), _sampled(table, max(MAX_POOL, 2 * count)))
    with encoder.cache() as cache:
        table = copies.without_copies(copies.with_digests(table.take(rows), known_whole=cache))
    table = dataclasses.replace(table, depth=dataset.measured_depth(table))
    features, whole = encoder.with_depth(table.depth).encode(table, DamageCount(table.origin, len(table)))
    table = dataset.with_damage_marked(table, whole)

    rows = dataset.sorted_by_content(table, dataset.training_rows(table))
    is_candidate = (table.roles[rows] == Role.UNLABELED) & ~table.marked(Mark.SKIPPED)[rows]
    if not is_candidate.any():
        raise UserError("Every image has a label already, or was skipped.")
    projection = Projection.of(features, rows, len(table.classes))
    labels = dataset.training_labels(table)[rows]
    chosen = rows[select(projection.projected(features[rows]), labels, np.flatnonzero(is_candidate), count)]
    if len(chosen) < count:
        logger.warning("Warning: only %d different images are left to label.", len(chosen))
    return [table.paths[row] for row in chosen]


def write_blank_labels(paths: Sequence[str], output: TextIO) -> None:
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["path", "label"])
    writer.writerows([path.encode(errors="backslashreplace").decode(), ""] for path in paths)


def _sampled(table: ImageTable, count: int) -> np.ndarray:
    """Samples by a hash of each path, so that the sample and its cached features outlast changes to the pool."""
    unlabeled = table.rows(Role.UNLABELED).tolist()
    if len(unlabeled) > count:
        logger.info("Choosing among a random %s of the %s unlabeled images.", f"{count:,}", f"{len(unlabeled):,}")
    unlabeled.sort(key=lambda row: copies.content_digest(os.fsencode(table.paths[row])))
    return np.array(unlabeled[:count], np.int64)
