"""The content of the label file. An edit changes cells, and keeps everything else."""

import csv
import dataclasses
import io
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

from coaching_jax.data import labels
from coaching_jax.data.formats.label_file import MISSING, CheckedRow, check_rows
from coaching_jax.data.label_rows import PAGE_COLUMNS, Row, our_columns, rows_of_sheet
from coaching_jax.data.parts import TRAIN, UNLABELED, ReadOptions, standard_part
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import Sheet, read_sheet
from coaching_jax.data.spreadsheet import as_kept_text, as_path
from coaching_jax.data.table import Mark
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links

HEADER = "path,label,chosen,status\r\n"
CONFIRMED = "confirmed"  # the `status` of a label that was looked at again, and is no longer suspect
_PAGE_WORDS = {"", *Mark, CONFIRMED, MISSING}


class Entry(NamedTuple):
    """What the file says of one image."""

    label: str = ""
    chosen: str = ""
    status: str = ""


BLANK = Entry()
Cells = Mapping[str, str]  # of one line, by the keys of `LabelSheet.columns`


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelSheet:
    above: str  # any text above the header
    delimiter: str
    header: list[str]
    lines: list[list[str]]
    columns: Mapping[str, int]  # the indices of "path", of an entry's fields, and perhaps of "reviewed" and "split"
    root: Path  # what its paths are relative to
    images: list[str | None]  # for each line, the absolute path of its image, if it names one
    entries: Mapping[str, Entry]  # by those paths, in the order of the file
    has_bare_names: bool  # file names without folders, which are only looked up if no line has a folder
    held_out: frozenset[str]  # the images of the rows that are for neither training nor the pool
    unreviewed: frozenset[str]  # the images whose label did not count when the file was read, by the column `reviewed`
    missing: frozenset[str] = frozenset()  # the labeled images that have gone, as `with_missing_marked` found them

    @classmethod
    def parse(cls, file: Path, text: str, columns: Columns) -> "LabelSheet":
        """Refuses the same files as `fit`, except that images may be missing."""
        sheet = read_sheet(file, text, columns)
        rows, _, indices, _ = rows_of_sheet(file, sheet, ReadOptions(columns), guesses=False)
        root, checked = check_rows(file, rows, allows_missing=True)
        image_at: dict[str, str] = {}
        entries: dict[str, Entry] = {}
        for row, found in zip(rows, checked, strict=True):
            image = image_at[row.place] = past_links(root / (found.path or row.path))
            if (found.name or found.mark) and not entries.get(image, BLANK).label:
                entries[image] = _entry_of(row, found)

        header, indices = _with_page_columns(file, sheet, indices)
        written = [row.path for row, found in zip(rows, checked, strict=True) if found.path]
        unreviewed = {image_at[row.place] for row in rows if not labels.is_no_label(row.label)} - entries.keys()
        return cls(
            above=sheet.above,
            delimiter=sheet.delimiter,
            header=header,
            lines=[cells + [""] * (len(header) - len(cells)) for _, cells in sheet.lines],
            columns=indices,
            root=root,
            images=[image_at.get(place) for place, _ in sheet.lines],
            entries=entries,
            has_bare_names=bool(written) and not (root / written[0]).is_file(),
            held_out=frozenset(image_at[row.place] for row in rows if row.part not in (TRAIN, UNLABELED)),
            unreviewed=frozenset(unreviewed),
        )

    def cells_of(self, images: Container[str]) -> dict[str, Cells]:
        """Returns the cells that a change would overwrite, for those of the images that have a line."""
        columns = {key: column for key, column in self.columns.items() if key != "path"}
        return {
            image: {key: line[column] for key, column in columns.items()}
            for image, line in zip(self.images, self.lines, strict=True)
            if image and image in images
        }

    def changed(self, changes: Mapping[str, Entry], blank_cells: Mapping[str, Cells]) -> "LabelSheet":
        """Returns the sheet with these entries, by absolute path. An image without a line gets one at the end.

        An entry that becomes blank gets its `blank_cells` back. If it has none, its line was the page's, and goes.
        """
        known = set(self.images)
        new = [image for image in changes if image not in known]
        empty_line = [""] * len(self.header)
        lines = []
        images = []
        for image, line in zip([*self.images, *new], self.lines + [empty_line] * len(new), strict=True):
            if image and (image not in known or (new and self.has_bare_names)):
                line = self._filled(line, {"path": as_path(self.name(image))})
            if image and image in changes:
                is_blank = changes[image] == BLANK
                cells = blank_cells.get(image) if is_blank else None
                line = self._filled(line, cells or self._cells(image, changes[image], line))
                if is_blank and not cells and not self._has_users_cells(line):
                    continue
            lines.append(line)
            images.append(image)
        entries = {image: entry for image, entry in {**self.entries, **changes}.items() if entry != BLANK}
        return dataclasses.replace(
            self, lines=lines, images=images, entries=entries, has_bare_names=self.has_bare_names and not new
        )

    def with_missing_marked(self) -> "LabelSheet":
        """Looks for each labeled image. The `status` of one that has gone tells `fit` to leave its row out."""
        labeled = {image: entry for image, entry in self.entries.items() if entry.label}
        missing = frozenset(image for image in labeled if not os.path.isfile(image))  # noqa: PTH113
        marked = {image for image, cells in self.cells_of(labeled).items() if cells["status"].lower() == MISSING}
        sheet = dataclasses.replace(self, missing=missing)
        return sheet.changed({image: labeled[image] for image in missing ^ marked}, {})

    def name(self, image: str) -> str:
        return Path(os.path.relpath(image, self.root)).as_posix()

    def encode(self) -> bytes:
        text = io.StringIO(newline="")
        text.write(self.above)
        csv.writer(text, delimiter=self.delimiter).writerows([self.header, *self.lines])
        return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the BOM to see UTF-8

    def _cells(self, image: str, entry: Entry, line: list[str]) -> Cells:
        cells = entry._asdict() | {"label": as_kept_text(entry.label), "reviewed": "yes" if entry.label else "no"}
        if entry.label and image in self.missing:
            cells["status"] = MISSING
        if entry.label and "split" in self.columns and standard_part(line[self.columns["split"]]) == UNLABELED:
            cells["split"] = TRAIN  # a label in the unlabeled part would not be read
        return cells

    def _filled(self, line: list[str], cells: Cells) -> list[str]:
        filled = list(line)
        for key, column in self.columns.items():
            filled[column] = cells.get(key, line[column])
        return filled

    def _has_users_cells(self, line: list[str]) -> bool:
        return any(self._filled(line, {"path": "", "reviewed": ""}))


def _entry_of(row: Row, found: CheckedRow) -> Entry:
    mark = str(found.mark or "")
    if not found.name:
        return Entry(status=mark)
    is_confirmed = row.ours.get("status", "").lower() == CONFIRMED
    return Entry(found.name, chosen=mark, status=CONFIRMED if is_confirmed else "")


def _with_page_columns(file: Path, sheet: Sheet, indices: Mapping[str, int]) -> tuple[list[str], dict[str, int]]:
    """Returns the header and the indices, with every column that the page writes. It adds those that are lacking."""
    header = list(sheet.header)
    indices = dict(indices)
    ours = our_columns(sheet)
    if "reviewed" in ours and "suggested" in ours:  # a fit's predictions. In any other file, `chosen` marks a label
        indices["reviewed"] = ours["reviewed"]
    for name in PAGE_COLUMNS:
        column = ours.get(name)
        if (
            column is not None
            and column != indices["label"]
            and _PAGE_WORDS.issuperset(map(str.lower, sheet.column(column)))
        ):
            indices[name] = column
        elif name in header:
            raise UserError(f"The page writes the column {name!r}, and {file} has other values in it. Rename it.")
        else:
            indices[name] = len(header)
            header.append(name)
    return header, indices
