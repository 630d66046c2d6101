"""A file of paths and labels. `check_rows` is the one check of such a file, for the labeling page too."""

import collections
import functools
import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from coaching_jax.data import labels
from coaching_jax.data.image_finder import SearchHint, find_images
from coaching_jax.data.label_rows import Row, Rows, read_rows
from coaching_jax.data.location import Location
from coaching_jax.data.parts import TRAIN, DataSet, ReadOptions
from coaching_jax.data.spreadsheet import from_text
from coaching_jax.data.table import ImageTable, Mark
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links

MISSING = "missing"  # the `status` that the labeling page gives a labeled row whose image has gone
_REVIEWED = dict.fromkeys(("yes", "y", "x", "true", "1"), True) | dict.fromkeys(("no", "n", "", "false", "0"), False)


class CheckedRow(NamedTuple):
    path: str | None  # of the image, relative to the root. None if the row names no file
    name: str | None  # of the class. None for no label, and for a prediction that nobody has reviewed
    mark: Mark | None


def matches(location: Location) -> bool:
    return not location.is_remote and location.path.is_file()


def read(location: Location, options: ReadOptions) -> DataSet:
    return as_dataset(location.path, read_rows(location.path, options), options)


def as_dataset(file: Path, rows: Rows, options: ReadOptions) -> DataSet:
    """Returns a part for each value of the column `split`. A file without one is a single training part."""
    by_part: dict[str, list[Row]] = {}
    for row in rows.rows:
        by_part.setdefault(row.part, []).append(row)
    readers = {
        part: functools.partial(as_table, file, rows._replace(rows=own_rows), options)
        for part, own_rows in (by_part or {TRAIN: []}).items()
    }
    return DataSet.of(file, readers)


def as_table(file: Path, rows: Rows, options: ReadOptions, hint: SearchHint | None = None) -> ImageTable:
    """Returns the images of these rows, in an order that the rows' own has no part in."""
    root, checked = check_rows(file, rows.rows, options.known_classes, hint)
    name_of = {row.path: row.name for row in checked if row.path and row.name}
    marks = {row.path: row.mark for row in checked if row.path and row.mark}
    blank = {row.path for row in checked if row.path} - name_of.keys()
    left_out = {path for path in blank if marks.get(path) == Mark.NONE_OF_THESE}
    paths = sorted(name_of) + sorted(blank - left_out)
    labels.refuse_stand_ins(name_of.values(), file, options.known_classes)
    if all(name.isdecimal() for name in name_of.values()):
        labels.refuse_cast_minus_one([int(name) for name in name_of.values()], str(file), options.known_classes)

    offered = _offered(rows.rows)
    if offered:  # a file of predictions may lack some of the model's classes
        offered |= options.known_classes
    warnings = [*labels.doubts(name_of.values(), typed=not offered), *_new_classes(name_of.values(), offered)]
    missing = [row.path for row, found in zip(rows.rows, checked, strict=True) if not found.path]
    if missing:
        warnings.append(f"{len(missing):,} rows name no file, and are left out: {missing[0]}, ...")
    if not name_of and any(row.label and "reviewed" in row.ours for row in rows.rows):
        warnings.append(f"{file} has no reviewed rows, and only those are labels.")
    return ImageTable.of_paths(
        str(file),
        paths,
        [name_of.get(path) for path in paths],
        root=root,
        labeled_by=rows.labeled_by,
        skipped=+collections.Counter({"unreviewed and missing": len(missing), "none of these": len(left_out)}),
        marks={past_links(root / path): mark for path, mark in marks.items()},
        warnings=tuple(warnings),
    )


def check_rows(
    file: Path,
    rows: list[Row],
    known_classes: Iterable[str] = (),
    hint: SearchHint | None = None,
    allows_missing: bool = False,
) -> tuple[Path, list[CheckedRow]]:
    """Returns the folder that the paths are relative to, and each row's image, class and mark, or refuses the file."""
    names = _class_names(file, rows, {*known_classes, *_offered(rows)})
    root, paths = find_images(file, [row.path for row in rows], hint)
    is_any_found = any(paths)
    name_of: dict[str, str] = {}
    checked = []
    for row, name, path in zip(rows, names, paths, strict=True):
        # If not even its folder exists, and no other image does, the label file is in the wrong place.
        may_be_missing = allows_missing and (is_any_found or os.path.isdir((root / row.path).parent))  # noqa: PTH112
        if name and path is None and not may_be_missing and row.ours.get("status", "").lower() != MISSING:
            advice = "" if is_any_found else " Nor does any other: move the file to the folder above the images."
            raise UserError(f"{file}, {row.place}: {root / row.path} does not exist.{advice}")
        if name and path and name_of.setdefault(path, name) != name:
            raise UserError(f"{file}, {row.place}: {path} is labeled both {name_of[path]!r} and {name!r}.")
        checked.append(CheckedRow(path, name, _mark(row, is_labeled=bool(name))))
    return root, checked


def _mark(row: Row, is_labeled: bool) -> Mark | None:
    """Returns how a label was chosen, or why an image has none. Any other word is from a column of the user's own."""
    word = row.ours.get("chosen" if is_labeled else "status", "").lower()
    known = (Mark.RANDOM, Mark.SUGGESTED) if is_labeled else (Mark.SKIPPED, Mark.NONE_OF_THESE)
    return Mark(word) if word in known else None


def _class_names(file: Path, rows: list[Row], known_classes: Container[str]) -> list[str | None]:
    names = []
    first_spelling: dict[str, str] = {}
    for row in rows:
        where = f"{file}, {row.place}"
        if not row.path:
            raise UserError(f"{where}: the path is missing.")
        name = labels.class_name(row.label, where, known_classes) if _is_reviewed(row, where) else None
        names.append(name)
        if name is None:
            continue
        if labels.is_list(name) and name not in known_classes:
            raise UserError(f"{where}: {name} is a list of several labels, and an image can have only one.")
        first = first_spelling.setdefault(labels.plain(name), name)
        are_known = name in known_classes and first in known_classes  # folders may well be called "A" and "a"
        if first != name and not are_known:
            raise UserError(f"{where}: is {name!r} the class {first!r}? Spell it one way.")
    return names


def _offered(rows: list[Row]) -> set[str]:
    """Returns the classes of the fit that wrote these rows, if one did."""
    return {from_text(row.ours.get("suggested", "")) for row in rows} - {""}


def _is_reviewed(row: Row, where: str) -> bool:
    cell = row.ours.get("reviewed", "yes")
    reviewed = _REVIEWED.get(cell.lower())
    if reviewed is None:
        raise UserError(f"{where}: 'reviewed' must be yes or no, not {cell!r}.")
    suggested = from_text(row.ours.get("suggested", ""))
    if not reviewed and row.label and suggested and row.label != suggested:
        raise UserError(
            f"{where}: the label was changed from {suggested!r} to {row.label!r}, and would not count. "
            "Set 'reviewed' to yes, or change it back."
        )
    return reviewed


def _new_classes(names: Iterable[str], offered: set[str]) -> Iterator[str]:
    """Warns of classes that the fit did not have. In a reviewed file, such a class is most often a typo."""
    for name, count in collections.Counter(names).items():
        if offered and name not in offered:
            yield f"{name!r} ({count:,}) is taken for a new class.{labels.spelling_hint(name, offered)}"
