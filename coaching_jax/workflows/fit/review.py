"""The two files that a user reviews between one fit and the next."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from etils import epath

from coaching_jax.data.spreadsheet import as_kept_text, as_path
from coaching_jax.paths import is_remote, write_whole
from coaching_jax.workflows.findings import doubted, probabilities, top_class
from coaching_jax.workflows.fit.directory import PREDICTIONS, SUSPECTS
from coaching_jax.workflows.fit.gathering import Gathered
from coaching_jax.workflows.fit.training import Fitted


def write_predictions(folder: epath.Path, data: Gathered, fitted: Fitted) -> None:
    """The labeled images stand in it too, as reviewed rows, so that the file alone is the next fit's input."""
    names = list(map(as_kept_text, data.classes))
    guesses, confidences = top_class(fitted.model, fitted.features)
    rows = [
        (path, names[guesses[row]], f"{confidences[row]:.4f}", "no", names[guesses[row]])
        for path, row in zip(_paths(data.unlabeled.names, folder), data.unlabeled.rows, strict=True)
    ]
    paths = _paths(data.labeled.names, folder)
    rows += [
        (path, names[label], "", "yes", names[label]) for path, label in zip(paths, data.labeled.labels, strict=True)
    ]
    _write(folder / PREDICTIONS, [("path", "label", "confidence", "reviewed", "suggested"), *rows])


def write_suspects(folder: epath.Path, data: Gathered, fitted: Fitted) -> None:
    names, worst = list(map(as_kept_text, data.classes)), doubted(fitted.coached_logits, data.labeled.labels)
    suspects, rows = data.labeled[worst], [("path", "label", "confidence", "suggested")]
    beliefs = probabilities(fitted.coached_logits[worst])
    for path, label, belief in zip(_paths(suspects.names, folder), suspects.labels, beliefs, strict=True):
        rows.append((path, names[label], f"{belief[label]:.4f}", names[np.argmax(belief)]))
    _write(folder / SUSPECTS, rows)


def _paths(names: Iterable[str], folder: epath.Path) -> list[str]:
    """Relative to the file, unless that is in a bucket. An array is named by its place in the user's list."""
    if is_remote(folder):
        return list(map(as_path, names))
    return [as_path(os.path.relpath(name, folder)) if Path(name).is_absolute() else name for name in names]


def _write(path: epath.Path, rows: Sequence[Sequence[str]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    write_whole(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark to see UTF-8
