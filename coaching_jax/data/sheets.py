"""Reads a CSV file of paths and labels as a sheet of cells, however a spreadsheet saved it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from coaching_jax.data.settings import Columns
from coaching_jax.support.errors import UserError

_DELIMITERS = ",;\t"
# As `column_key` gives them. The first that a file has is its column of paths.
_PATH_COLUMNS = (
    *("path", "filename", "filepath", "imagepath", "imgpath", "imagefile", "image", "file", "imagename", "img"),
    *("imageid", "idcode", "id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "choice", "category", "target", "groundtruth")


class NoLabels(UserError):
    """The file has no columns that can be taken for paths and labels."""


class Sheet(NamedTuple):
    header: list[str]
    lines: list[tuple[str, list[str]]]  # the place of each, such as "line 3", and as many cells as the header has
    above: str = ""  # the text before the header
    delimiter: str = ","

    @property
    def keys(self) -> list[str]:
        return [column_key(name) for name in self.header]

    def column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.lines]


def column_key(name: str) -> str:
    """Returns a column's name without case and separators."""
    return re.sub(r"[\s_.-]", "", name).casefold()


def path_column(keys: Sequence[str], columns: Columns) -> int | None:
    wanted = [column_key(columns.path)] if columns.path else _PATH_COLUMNS
    return next((keys.index(name) for name in wanted if name in keys), None)


def read_text(file: Path) -> str:
    try:
        return file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not text in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error


def read_sheet(file: Path, text: str, columns: Columns) -> Sheet:
    """Reads a CSV file from its header on. A title may stand above that."""
    try:
        delimiter, header_line = _find_header(file, text, columns)
        lines = [(number, cells) for number, cells in _lines(text, delimiter) if number >= header_line and any(cells)]
    except csv.Error as error:
        raise UserError(f"{file} is not a CSV file ({error}).") from error
    _, header = lines[0]
    for number, cells in lines[1:]:
        if any(cells[len(header) :]):
            raise UserError(f"{file}, line {number}: more cells than columns. Quote a cell that holds {delimiter!r}.")
    if text.count('"') % 2 and any("\n" in cell for cell in lines[-1][1]):
        raise UserError(f"{file}: a quote is opened and never closed, so that the last lines would be one cell.")
    padding = [""] * len(header)
    rows = [(f"line {number}", (cells + padding)[: len(header)]) for number, cells in lines[1:]]
    lines_above = header_line - 1 - sum(cell.count("\n") for cell in header)
    return Sheet(header, rows, "".join(itertools.islice(io.StringIO(text, newline=""), lines_above)), delimiter)


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _find_header(file: Path, text: str, columns: Columns) -> tuple[str, int]:
    """Returns the delimiter and the first line that names paths and labels, or else paths and something more."""
    label_names = {column_key(columns.label)} if columns.label else set(LABEL_COLUMNS)
    partly = []
    for delimiter in _DELIMITERS:
        for number, cells in _lines(text, delimiter):
            keys = [column_key(cell) for cell in cells if cell]
            if len(keys) > 1 and path_column(keys, columns) is not None:
                if label_names.intersection(keys):
                    return delimiter, number
                partly.append((delimiter, number))
    if partly:
        return partly[0]
    raise NoLabels(
        f"{file} needs a header row with the columns {columns.path or 'path'!r} and {columns.label or 'label'!r}. "
        "If it has others for them, name those with --path-column and --label-column."
    )
