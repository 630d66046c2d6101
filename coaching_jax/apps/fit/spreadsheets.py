"""The two files that a user reviews between one fit and the next."""

import csv
import functools
import io
import os
from collections.abc import Sequence

import numpy as np
from etils import epath
from scipy.special import softmax

from coaching_jax.apps.fit.dataset import has_chosen_marks
from coaching_jax.apps.fit.directory import PREDICTIONS, SUSPECTS
from coaching_jax.apps.fit.fitted import Fitted
from coaching_jax.data.spreadsheet import as_kept_text, as_path
from coaching_jax.data.table import ImageTable, Mark, Role
from coaching_jax.inference import review
from coaching_jax.inference.novelty import ReferenceFeatures, novelty_cells
from coaching_jax.support.paths import is_remote, write_whole


def write_predictions(folder: epath.Path, table: ImageTable, fitted: Fitted, familiar: ReferenceFeatures) -> None:
    """The labeled images stand in it too, as reviewed rows, so that the file alone is the next fit's input."""
    names = [as_kept_text(name) for name in table.classes]
    lines = [["path", "label", "confidence", "reviewed", "suggested", "novelty", "unknown"]]
    chosen = np.where(
        table.marked(Mark.RANDOM), Mark.RANDOM, np.where(table.marked(Mark.SUGGESTED), Mark.SUGGESTED, "")
    )
    has_marks = has_chosen_marks(table)  # they must reach the next fit
    lines[0] += ["chosen"] * has_marks
    for role in (Role.UNLABELED, Role.LABELED):
        for rows in review.blocks(table.rows(role)):
            beliefs = softmax(fitted.logits_of(rows), axis=-1)
            novelties = familiar.novelty(fitted.embeddings[rows]).tolist()
            for row, path, belief, novelty in zip(rows, _paths(table, rows, folder), beliefs, novelties, strict=True):
                if role == Role.LABELED:
                    name = names[table.labels[row]]
                    lines.append([path, name, "", "yes", name, *novelty_cells(novelty)])
                else:
                    name = names[belief.argmax()]
                    lines.append([path, name, f"{belief.max():.4f}", "no", name, *novelty_cells(novelty)])
                lines[-1] += [chosen[row]] * has_marks
    _write(folder / PREDICTIONS, lines)


def write_suspects(folder: epath.Path, table: ImageTable, fitted: Fitted) -> None:
    names = [as_kept_text(name) for name in table.classes]
    beliefs = softmax(fitted.held_out.logits, axis=-1)
    worst = review.suspect_labels(beliefs, table.labels[fitted.held_out.rows])
    suspects = fitted.held_out.rows[worst]
    lines = [("path", "label", "confidence", "suggested")]
    for row, path, belief in zip(suspects, _paths(table, suspects, folder), beliefs[worst], strict=True):
        label = table.labels[row]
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
