"""Reads one part of a folder of image files. Its labels are in class folders, in a label file, or nowhere."""

import collections
import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coaching_jax.data import folders, label_rows, labels
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.formats import label_file
from coaching_jax.data.image_finder import SearchHint
from coaching_jax.data.parts import TEST, TRAIN, VALIDATION, Part, ReadOptions
from coaching_jax.data.sheets import NoLabels
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError

_METADATA = ("metadata.csv", "metadata.jsonl")  # Hugging Face's
_USUAL_LABEL_FILES = (
    *(*_METADATA, "labels.csv", "labels.json", "annotations.xml"),
    *(label_rows.ONE_HOT_FILE, label_rows.HEADERLESS_FILE),
)
_NO_LABEL_FILE = re.compile(r".*submission.*|suspect_labels\.csv", re.IGNORECASE)


class Place(NamedTuple):
    """Where a part is: a folder, a label file, or both."""

    part: str
    folder: Path | None
    file: Path | None = None
    shares_file: bool = False  # whether the file lists the images of the other parts too


def parts_at(place: Place, training: Place, options: ReadOptions) -> dict[str, Part]:
    """Returns the part at this place, or those into which a column of its label file divides it."""
    if place.file is None:
        return {place.part: Part(str(place.folder), functools.partial(_read_without_file, place, options))}
    reader = _FileReader(place.file, place, training, options)
    if reader.gives_parts():
        return dict(label_file.as_dataset(place.file, reader.rows, options).parts)
    return {place.part: Part(str(place.folder or place.file), reader.read)}


def possible_label_files(folder: Path) -> list[Path]:
    endings = (*label_rows.SUFFIXES, label_rows.HEADERLESS_FILE)
    names = [name for name in folders.visible_names(folder) if name.lower().endswith(endings)]
    return [folder / name for name in sorted(names) if not _NO_LABEL_FILE.fullmatch(name)]


def find_label_file(folder: Path, any_name: bool = False) -> Path | None:
    possible = possible_label_files(folder)
    usual = [file for file in possible if file.name.lower() in _USUAL_LABEL_FILES]
    files = usual or (possible if any_name else [])
    if len(files) > 1 and any_name:
        raise UserError(f"Both {files[0]} and {files[1]} may hold the labels. Give the right one in place of {folder}.")
    return files[0] if files else None


def _read_without_file(place: Place, options: ReadOptions) -> ImageTable:
    assert place.folder is not None
    if place.part != TRAIN and not folders.filled_subfolders(place.folder):
        return folders.list_images(place.folder)
    sheets = [file for file in possible_label_files(place.folder) if file.suffix.lower() == ".csv"]
    warnings = [f"{file} is not read. If it holds the labels, give it." for file in sheets[:3]]
    return folders.list_class_folders(place.folder, options.known_classes).with_warnings(*warnings)


@dataclasses.dataclass
class _FileReader:
    """Reads a part that has a label file."""

    file: Path
    place: Place
    training: Place
    options: ReadOptions

    @functools.cached_property
    def rows(self) -> label_rows.Rows:
        """Columns of any name may hold the labels only in the training file, and in files with the same header."""
        is_like_training = self.training.file is not None and _header(self.training.file) == _header(self.file)
        guesses = self.file.name == label_rows.ONE_HOT_FILE or (is_like_training and not self._has_class_folders)
        return label_rows.read_rows(self.file, self.options, guesses)

    def gives_parts(self) -> bool:
        try:
            parts = {row.part for row in self.rows.rows}
        except UserError:  # `read` raises it, if this part is used
            return False
        return len(parts) > 1 or (self.place.part == TRAIN and not parts.isdisjoint((VALIDATION, TEST)))

    def read(self) -> ImageTable:
        folder = self.place.folder
        if folder and self._has_class_folders:
            return self._by_file_or_by_folders(folder)
        try:
            table = self._by_file(folder) if folder else label_file.as_table(self.file, self.rows, self.options)
        except NoLabels:  # a competition's test images are listed without their labels
            if self.place.part == TRAIN:
                raise
            advice = f"{self.file} has no labels. Give its images as --unlabeled or data.unlabeled."
            table = ImageTable.of_paths("", []).with_warnings(advice)
        return folders.list_images(folder) if folder and not len(table) else table

    @functools.cached_property
    def _has_class_folders(self) -> bool:
        return self.place.folder is not None and len(folders.filled_subfolders(self.place.folder)) > 1

    def _by_file(self, folder: Path) -> ImageTable:
        """Returns the images of `folder` that the file lists, in the order in which class folders would list them."""
        is_shared = self.place.shares_file
        hint = SearchHint((self.training.folder or folder) if is_shared else folder, is_exclusive=not is_shared)
        table = label_file.as_table(self.file, self.rows, self.options, hint)

        listed = table.whole_paths()
        rows = [row for row, path in enumerate(listed) if not is_shared or path.startswith(f"{folder}{os.sep}")]
        names = ["" if label == NO_LABEL else table.classes[label] for label in table.labels]
        rows.sort(key=lambda row: (names[row], Path(listed[row]).name))
        skipped = collections.Counter[str]()
        present = {str(folder / path) for path in folders.walk_images(folder, skipped)}
        skipped["not in the label file"] = len(present.difference(listed, table.marks))
        own = table.take(np.array(rows, np.int64))
        return dataclasses.replace(own, skipped=table.skipped + skipped, warnings=table.warnings)

    def _by_file_or_by_folders(self, folder: Path) -> ImageTable:
        """The folders are the classes, unless the file says otherwise. Then they may be mere batches."""
        if any(self.options.columns):
            return self._by_file(folder)
        try:
            by_file = self._by_file(folder)
        except UserError as reason:
            if self._names_other_classes(folder):  # a mistake in such a file must not make classes of the folders
                raise
            by_folders = folders.list_class_folders(folder, self.options.known_classes)
            return by_folders.with_warnings(f"The folders are taken for the classes. {reason}")

        by_folders = folders.list_class_folders(folder, self.options.known_classes)
        is_metadata = self.file.name in _METADATA
        taken = by_file if is_metadata and self._has_column_called_label() else by_folders  # as Hugging Face decides
        if _agree(by_file, by_folders):
            return taken
        conflict = f"{self.file} and the folders in {folder} sort the images differently."
        if not is_metadata:
            raise UserError(
                f"{conflict} To use the file, give it in place of the folder, or name its --label-column. "
                "To use the folders, move it."
            )
        return taken.with_warnings(f"{conflict} These are by {taken.labeled_by}.")

    def _has_column_called_label(self) -> bool:
        return self.rows.label_column.lower() == "label"

    def _names_other_classes(self, folder: Path) -> bool:
        try:
            named = {labels.plain(row.label) for row in self.rows.rows if row.label}
        except UserError:
            return False
        of_folders = {labels.plain(inner.name) for inner in folders.subfolders(folder)}
        return bool(named) and named.isdisjoint(of_folders) and self._has_column_called_label()


def _agree(by_file: ImageTable, by_folders: ImageTable) -> bool:
    """Returns whether the two have the same classes, perhaps under other names."""
    folder_label = dict(zip(by_folders.whole_paths(), by_folders.labels.tolist(), strict=True))
    labeled = zip(by_file.whole_paths(), by_file.labels.tolist(), strict=True)
    pairs = {(label, folder_label.get(path)) for path, label in labeled if label != NO_LABEL}
    return len(pairs) == len({label for label, _ in pairs}) == len({other for _, other in pairs})


def _header(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.readline().strip()
