"""Decides which columns of a label file hold the paths, the labels and the parts, and gives each row's."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

from coaching_jax.data import tool_exports
from coaching_jax.data.part_column import find_part_column, has_usual_name
from coaching_jax.data.parts import TRAIN, ReadOptions
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import LABEL_COLUMNS, NoLabels, Sheet, column_key, path_column, read_sheet, read_text
from coaching_jax.data.spreadsheet import from_text
from coaching_jax.support.errors import UserError

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".xml")
ONE_HOT_FILE = "_classes.csv"  # Roboflow's, whose classes may have any name
HEADERLESS_FILE = "val_annotations.txt"  # Tiny ImageNet's: a name, a class and a box, between tabs
_LOWER_RANK = re.compile(r"label\d+")  # the columns of classes that `predict --top` adds
PAGE_COLUMNS = ("chosen", "status")  # the labeling page adds these
_PREDICTION_COLUMNS = ("confidence", "reviewed", "suggested")


class Row(NamedTuple):
    place: str  # such as "line 3"
    path: str
    label: str
    part: str
    ours: dict[str, str]  # its cells of the columns that `our_columns` finds


class Rows(NamedTuple):
    rows: list[Row]
    labeled_by: str  # where the labels were found, in words
    columns: dict[str, int]  # the indices of those of "path", "label" and "split" that the file has
    label_column: str  # its name, or a blank if there is one for each class


def read_rows(file: Path, options: ReadOptions, guesses: bool = True) -> Rows:
    """Reads a label file of any kind. If it `guesses`, columns of any name may hold the labels."""
    return rows_of_sheet(file, _read_any_sheet(file, options.columns), options, guesses)


def rows_of_sheet(file: Path, sheet: Sheet, options: ReadOptions, guesses: bool) -> Rows:
    """The labels are in one column, or in a column of 0 and 1 for each class."""
    columns = options.columns
    keys = sheet.keys
    listed = ", ".join(repr(name) for name in sheet.header if name)
    path = path_column(keys, columns)
    if path is None:
        raise NoLabels(f"{file} has the columns {listed}. Name that of the paths with --path-column.")
    others = [column for column, key in enumerate(keys) if key and column != path]
    is_roboflows = file.name == ONE_HOT_FILE and not columns.label and _is_one_hot(sheet, others)
    ours = our_columns(sheet)
    if "confidence" in ours and "reviewed" not in ours and not is_roboflows:
        raise UserError(f"{file} holds predictions. Add a column 'reviewed', with yes for each label.")

    split, parts = _parts(file, sheet, [] if is_roboflows or options.for_old_run else others, columns)
    others = [column for column in others if column != split]
    label = None if is_roboflows else _label_column(sheet, others, columns, guesses)
    if label is not None:
        labels = [from_text(cell) for cell in sheet.column(label)]
        labeled_by = f"the columns {sheet.header[path]!r} and {sheet.header[label]!r}"
    elif guesses and not columns.label and _is_one_hot(sheet, others):
        labels = [_hot_label(f"{file}, {place}", sheet.header, cells, others) for place, cells in sheet.lines]
        labeled_by = f"the column {sheet.header[path]!r}, and one for each class"
    else:
        raise NoLabels(f"{file} has the columns {listed}. Name that of the labels with --label-column.")
    roles = {"path": path, "label": label, "split": split}
    found = {role: column for role, column in roles.items() if column is not None}
    for column in found.values():
        if keys.count(keys[column]) > 1:
            raise UserError(f"{file} has two columns named {sheet.header[column]!r}. Rename one.")

    ours = {name: column for name, column in ours.items() if label not in (None, column)}
    rows = [
        Row(place, cells[path], name, part, _our_cells(cells, ours))
        for (place, cells), name, part in zip(sheet.lines, labels, parts, strict=True)
    ]
    label_column = "" if label is None else sheet.header[label]
    return Rows([row for row in rows if row.path or row.label], labeled_by, found, label_column)


def our_columns(sheet: Sheet) -> dict[str, int]:
    """Finds the columns that a fit or the labeling page wrote. A user's own column may well have such a name too."""
    keys = sheet.keys
    names = [name for name in (*PAGE_COLUMNS, *_PREDICTION_COLUMNS) if name in keys]
    found = {name: sheet.header.index(name) if name in sheet.header else keys.index(name) for name in names}
    is_from_page = all(name in found for name in PAGE_COLUMNS)
    if not is_from_page or all(name in sheet.header for name in _PREDICTION_COLUMNS):
        return found
    ours = {name: found[name] for name in PAGE_COLUMNS}
    # The page adds its columns at the end. So a `reviewed` before them may be older, and still hold predictions back.
    if "reviewed" in found and found["reviewed"] < max(ours.values()):
        ours["reviewed"] = found["reviewed"]
    return ours


def _our_cells(cells: list[str], columns: dict[str, int]) -> dict[str, str]:
    ours = {name: cells[column] for name, column in columns.items()}
    was_labeled_on_page = ours.get("chosen") and "status" in ours
    if was_labeled_on_page and "suggested" not in ours:
        ours.pop("reviewed", None)
    return ours


def _read_any_sheet(file: Path, columns: Columns) -> Sheet:
    if file.suffix.lower() == ".xml":
        return tool_exports.read_cvat(file)
    if file.suffix.lower() in (".json", ".jsonl"):
        return tool_exports.read_json(file)
    text = read_text(file)
    if file.name == HEADERLESS_FILE:
        text = "path\tlabel\n" + re.sub(r"(?m)^([^\t]*\t[^\t\n]*).*", r"\1", text)
    return read_sheet(file, text, columns)


def _parts(file: Path, sheet: Sheet, others: list[int], columns: Columns) -> tuple[int | None, list[str]]:
    """Returns which of the `others` gives the parts, if one does, and each row's part."""
    holding_classes = (column_key(columns.label), "suggested", *LABEL_COLUMNS)  # one may be called `train`
    cells = {
        sheet.header[column]: collections.Counter(sheet.column(column))
        for column in others
        if sheet.keys[column] not in holding_classes
        and not _LOWER_RANK.fullmatch(sheet.keys[column])
        and (len(others) > 1 or has_usual_name(sheet.header[column]))
    }
    found = find_part_column(cells, file)
    if found is None:
        return None, [TRAIN] * len(sheet.lines)
    name, part_of = found
    column = max(column for column in others if sheet.header[column] == name)
    return column, [part_of[cell] for cell in sheet.column(column)]


def _label_column(sheet: Sheet, others: list[int], columns: Columns, guesses: bool) -> int | None:
    """Returns the column that the user named, or `label`, or the one with another usual name, or the only one."""
    keys = sheet.keys
    named = [column for column in others if keys[column] == column_key(columns.label or "label")]
    if named or columns.label:
        return next(iter(named), None)
    usual = [column for column in others if keys[column] in LABEL_COLUMNS]
    if len(usual) == 1:
        return usual[0]
    if guesses and len(others) == 1:
        values = sheet.column(others[0])
        if 2 * len(set(values)) <= len(values):  # captions and measurements hardly repeat
            return others[0]
    return None


def _is_one_hot(sheet: Sheet, others: list[int]) -> bool:
    values = {cell for column in others for cell in sheet.column(column)}
    return len(others) > 1 and values <= {"0", "1", "0.0", "1.0"}


def _hot_label(where: str, header: list[str], cells: list[str], others: list[int]) -> str:
    hot = [header[column] for column in others if float(cells[column])]
    if len(set(hot)) > 1:
        raise UserError(f"{where}: one image has the labels {', '.join(map(repr, hot))}, and it can have only one.")
    return hot[0] if hot else ""
