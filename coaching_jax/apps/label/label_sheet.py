"""The content of the label file, which is a session's only state. An edit changes cells, and keeps everything else."""

import csv
import dataclasses
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from coaching_jax.data.formats.label_file import check_rows
from coaching_jax.data.label_rows import rows_of_sheet
from coaching_jax.data.parts import TRAIN, UNLABELED, ReadOptions, standard_part
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import column_key, read_sheet
from coaching_jax.data.spreadsheet import as_kept_text, as_path
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links

HEADER = "path,label,chosen,status\r\n"


class Entry(NamedTuple):
    """What the file says of one image."""

    label: str = ""
    chosen: str = ""
    status: str = ""


BLANK = Entry()


@dataclasses.dataclass(frozen=True)
class LabelSheet:
    above: str  # any text above the header
    delimiter: str
    header: list[str]
    lines: list[list[str]]
    columns: Mapping[str, int]  # the indices of "path", of an entry's fields, and perhaps of "reviewed" and "split"
    root: Path  # what its paths are relative to
    images: list[str | None]  # for each line, the absolute path of its image, if there is one
    entries: Mapping[str, Entry]  # by those paths, in the order of the file
    has_bare_names: bool  # file names without folders, which are only looked up if no line has a folder
    held_out: frozenset[str | None]  # the images of the rows that are for neither training nor the pool

    @classmethod
    def parse(cls, file: Path, text: str, columns: Columns) -> "LabelSheet":
        """Refuses the same files as `fit`."""
        sheet = read_sheet(file, text, columns)
        rows, _, indices, _ = rows_of_sheet(file, sheet, ReadOptions(columns), guesses=False)
        root, checked = check_rows(file, rows)
        image_at: dict[str, str | None] = {}
        entries: dict[str, Entry] = {}
        for row, (path, name, mark) in zip(rows, checked, strict=True):
            image = image_at[row.place] = path and past_links(root / path)
            if image and (name or mark) and not entries.get(image, BLANK).label:
                entries[image] = Entry(name, chosen=str(mark or "")) if name else Entry(status=str(mark))

        header = list(sheet.header)
        keys = [column_key(name) for name in header]
        header += [name for name in ("chosen", "status") if name not in keys]
        keys = [column_key(name) for name in header]
        indices |= {name: keys.index(name) for name in ("chosen", "status", "reviewed") if name in keys}
        for name in ("chosen", "status"):
            cells = [row.ours.get(name, "") for row in rows]
            _refuse_other_use(file, name, cells, is_label=indices[name] == indices["label"])
        lines = [cells + [""] * (len(header) - len(cells)) for _, cells in sheet.lines]
        images = [image_at.get(place) for place, _ in sheet.lines]
        written = [row.path for row, found in zip(rows, checked, strict=True) if found.path]
        has_bare_names = bool(written) and not (root / written[0]).is_file()
        held_out = frozenset(image_at[row.place] for row in rows if row.part not in (TRAIN, UNLABELED)) - {None}
        return cls(
            sheet.above, sheet.delimiter, header, lines, indices, root, images, entries, has_bare_names, held_out
        )

    def changed(self, changes: Mapping[str, Entry]) -> "LabelSheet":
        """Returns the sheet with these entries, by absolute path. An image without a line gets one at the end."""
        known = set(self.images)
        new = [image for image in changes if image not in known]
        lines = [
            *self.lines,
            *(self._filled([""] * len(self.header), {"path": self._path_cell(image)}) for image in new),
        ]
        images = [*self.images, *new]
        for number, image in enumerate(images):
            if image and image in changes:
                lines[number] = self._filled(lines[number], changes[image]._asdict())
            if image and new and self.has_bare_names:
                lines[number] = self._filled(lines[number], {"path": self._path_cell(image)})
        entries = {image: entry for image, entry in {**self.entries, **changes}.items() if entry != BLANK}
        return dataclasses.replace(
            self, lines=lines, images=images, entries=entries, has_bare_names=self.has_bare_names and not new
        )

    def encode(self) -> bytes:
        text = io.StringIO(newline="")
        text.write(self.above)
        csv.writer(text, delimiter=self.delimiter).writerows([self.header, *self.lines])
        return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the BOM to see UTF-8

    def _path_cell(self, image: str) -> str:
        return as_path(Path(os.path.relpath(image, self.root)).as_posix())

    def _filled(self, line: list[str], cells: dict[str, str]) -> list[str]:
        if "label" in cells:
            name = as_kept_text(cells["label"])
            cells = cells | {"label": name, "reviewed": "yes" if name else "no"}
            if name and "split" in self.columns and standard_part(line[self.columns["split"]]) == UNLABELED:
                cells["split"] = TRAIN  # a label in the unlabeled part would not be read
        filled = list(line)
        for key, column in self.columns.items():
            filled[column] = cells.get(key, line[column])
        return filled


def _refuse_other_use(file: Path, name: str, cells: list[str], is_label: bool) -> None:
    words = {cell.lower() for cell in cells} - {"", "random", "suggested", "skipped", "none_of_these"}
    if words or is_label:
        raise UserError(f"The page writes the column {name!r}, and {file} has other values in it. Rename that column.")
