"""A CSV of paths and labels, as people and spreadsheets save it."""

import csv
import io
import unicodedata
from pathlib import Path
from typing import NamedTuple

from coaching_jax.data.spreadsheet import from_text
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError

_DELIMITERS = ",;\t"
_REVIEWED = dict.fromkeys(("yes", "y", "x", "true", "1"), True) | dict.fromkeys(("no", "n", "", "false", "0"), False)


class _Row(NamedTuple):
    """The cells of the columns with these names. The last two are in the predictions that `coaching fit` writes."""

    path: str = ""
    label: str = ""
    reviewed: str = "yes"
    suggested: str = ""


def read_label_file(file: Path) -> ImageTable:
    """The header names the columns `path` and `label`. Paths are relative to the file, with either kind of slash.

    A row whose label is only a prediction that nobody has reviewed is unlabeled.
    """
    labels: dict[str, str] = {}
    spellings: dict[str, str] = {}
    unreviewed: set[str] = set()
    rows = _rows(file)
    offered = {from_text(row.suggested) for _, row in rows}  # the classes of an earlier fit, such as "A" and "a"
    for line, row in rows:
        where = f"{file}, line {line}"
        label = unicodedata.normalize("NFC", from_text(row.label))
        if not row.path:
            raise UserError(f"{where}: the path is missing.")
        path = _as_on_disk(file.parent, row.path)
        if not _is_reviewed(row, where):
            unreviewed.add(path)
            continue
        if not label:
            raise UserError(f"{where}: the label is missing.")
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise UserError(f"{where}: the label {label!r} holds a control character.")
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if spellings.setdefault(plain, label) != label and not {label, spellings[plain]} <= offered:
            raise UserError(f"{where}: is {label!r} the class {spellings[plain]!r}? Spell it one way.")
        if not (file.parent / path).is_file():
            raise UserError(f"{where}: {file.parent / path} does not exist.")
        if labels.setdefault(path, label) != label:
            raise UserError(f"{where}: {path} is labeled both {labels[path]!r} and {label!r}.")
    if not labels:
        raise UserError(f"{file} has a header and no {'reviewed ' * bool(unreviewed)}rows.")
    paths = sorted(labels) + sorted(unreviewed - labels.keys())  # so that the order of rows changes nothing
    return ImageTable.of_paths(str(file), paths, [labels.get(path) for path in paths], root=file.parent)


def _as_on_disk(folder: Path, written: str) -> str:
    """Windows writes other slashes, and macOS other accents."""
    slashed = written.replace("\\", "/")
    spellings = (written, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    return Path(next((path for path in spellings if (folder / path).exists()), slashed)).as_posix()


def _is_reviewed(row: _Row, where: str) -> bool:
    reviewed = _REVIEWED.get(row.reviewed.lower())
    if reviewed is None:
        raise UserError(f"{where}: 'reviewed' must be yes or no, not {row.reviewed!r}.")
    if not reviewed and row.label and row.suggested and from_text(row.label) != from_text(row.suggested):
        raise UserError(
            f"{where}: the label was changed from {row.suggested!r} to {row.label!r}, and would not count. "
            "Set 'reviewed' to yes, or change it back."
        )
    return reviewed


def _rows(file: Path) -> list[tuple[int, _Row]]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for cells in reader:  # a title may stand above the header
                header = [cell.strip().lower() for cell in cells]
                if "path" in header and "label" in header:
                    if "confidence" in header and "reviewed" not in header:
                        raise UserError(f"{file} holds predictions. Add a column 'reviewed', with yes for each label.")
                    columns = {name: header.index(name) for name in _Row._fields if name in header}
                    rows = [(reader.line_num, _row(cells, columns)) for cells in reader]
                    return [(line, row) for line, row in rows if row.path or row.label]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{file} is not a CSV file in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    raise UserError(f"{file} needs a header row with the columns 'path' and 'label'.")


def _row(cells: list[str], columns: dict[str, int]) -> _Row:
    return _Row(**{name: cells[column].strip() if column < len(cells) else "" for name, column in columns.items()})
