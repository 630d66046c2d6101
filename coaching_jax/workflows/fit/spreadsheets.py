"""The two files that a user reviews between one fit and the next."""

import csv
import functools
import io
import os
from collections.abc import Sequence

import numpy as np
from etils import epath

from coaching_jax.data.spreadsheet import as_kept_text, as_path
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.features import review
from coaching_jax.inference.scores import probabilities
from coaching_jax.support.paths import is_remote, write_whole
from coaching_jax.workflows.fit.directory import PREDICTIONS, SUSPECTS
from coaching_jax.workflows.fit.fitted import Fitted


def write_predictions(folder: epath.Path, table: ImageTable, fitted: Fitted) -> None:
    """The labeled images stand in it too, as reviewed rows, so that the file alone is the next fit's input."""
    names = [as_kept_text(name) for name in table.classes]
    lines = [("path", "label", "confidence", "reviewed", "suggested")]
    for rows in review.blocks(table.rows(Role.UNLABELED)):
        beliefs = probabilities(fitted.logits_of(rows))
        guesses = zip(_paths(table, rows, folder), beliefs.argmax(axis=1), beliefs.max(axis=1), strict=True)
        lines += [(path, names[guess], f"{confidence:.4f}", "no", names[guess]) for path, guess, confidence in guesses]
    labeled = table.rows(Role.LABELED)
    for path, label in zip(_paths(table, labeled, folder), table.labels[labeled], strict=True):
        lines.append((path, names[label], "", "yes", names[label]))
    _write(folder / PREDICTIONS, lines)


def write_suspects(folder: epath.Path, table: ImageTable, fitted: Fitted) -> None:
    names = [as_kept_text(name) for name in table.classes]
    labeled = table.rows(Role.LABELED)
    beliefs = probabilities(fitted.coached_logits)
    worst = review.doubted(beliefs, table.labels[labeled])
    suspects = labeled[worst]
    lines = [("path", "label", "confidence", "suggested")]
    for path, label, belief in zip(
        _paths(table, suspects, folder), table.labels[suspects], beliefs[worst], strict=True
    ):
        lines.append((path, names[label], f"{belief[label]:.4f}", names[belief.argmax()]))
    _write(folder / SUSPECTS, lines)


def _paths(table: ImageTable, rows: np.ndarray, folder: epath.Path) -> list[str]:
    """Relative to the file, unless that is in a bucket. An array is named by its place in the user's list."""

    @functools.cache
    def way_to(parent: str) -> str:
        way = os.path.relpath(parent, folder)
        return "" if way == os.curdir else way + os.sep

    def written(path: str) -> str:
        if path in table.arrays or is_remote(folder):
            return as_path(path)
        parent, name = os.path.split(path)
        return as_path(way_to(parent) + name)

    return [written(table.paths[row]) for row in rows]


def _write(path: epath.Path, lines: Sequence[Sequence[str]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    write_whole(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark to see UTF-8
