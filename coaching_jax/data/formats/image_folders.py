"""Folders of image files, as people and labeling tools lay them out. docs/data.md lists the layouts.

A folder is one part, or holds a folder or a CSV file for each part. A part is labeled by class folders or by a file.
"""

import collections
import dataclasses
import functools
import os
import re
from pathlib import Path

import numpy as np

from coaching_jax.data import folders, images, label_rows, labels
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.formats import label_file
from coaching_jax.data.image_finder import SearchHint
from coaching_jax.data.label_rows import NoLabels, Rows
from coaching_jax.data.location import Location
from coaching_jax.data.parts import (
    TEST,
    TRAIN,
    UNLABELED,
    VALIDATION,
    DataSet,
    Part,
    ReadOptions,
    find_name,
    standard_part,
)
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError

_METADATA = ("metadata.csv", "metadata.jsonl")  # Hugging Face's
_USUAL_LABEL_FILES = (
    *(*_METADATA, "labels.csv", "labels.json", "annotations.xml"),
    *(label_rows.ONE_HOT_FILE, label_rows.HEADERLESS_FILE),
)
_NO_LABEL_FILE = re.compile(r".*submission.*|suspect_labels\.csv", re.IGNORECASE)


def matches(location: Location) -> bool:
    return not location.is_remote and location.path.is_dir()


def read(location: Location, options: ReadOptions) -> DataSet:
    if options.given_as == UNLABELED:
        return DataSet.of(location.url, {UNLABELED: lambda: folders.list_images(location.path)})
    root = unwrap(location.path, needs_two_classes=options.given_as == TRAIN)
    if _holds_parts(root, options):
        return DataSet(str(root), _find_parts(root, options))
    _refuse_possible_parts(root)
    return DataSet(str(root), _PartFiles.find(TRAIN, root, None, options).parts())


def unwrap(folder: Path, needs_two_classes: bool) -> Path:
    """Passes through folders that hold just one more, as archives unpack. Such a folder may also be the only class."""
    for _ in range(folders.MAX_DEPTH):
        inside = folders.subfolders(folder)
        if len(inside) != 1 or _find_label_file(folder) or _part_sheets(folder) or _has_images_itself(folder):
            break
        (inner,) = inside
        is_a_dataset = _find_label_file(inner) or _holds_parts(inner, ReadOptions())
        may_be_a_class = _has_images_itself(inner) or not needs_two_classes
        if may_be_a_class and not is_a_dataset and inner.name.lower() != folder.name.lower():
            break
        folder = inner
    return folder


def _holds_parts(root: Path, options: ReadOptions) -> bool:
    """Tells parts from classes, which may be called `train` or `test tube` too."""
    if options.expects_parts and (root / TRAIN).is_dir() and folders.subfolders(root / TRAIN):
        return True
    part_of = {folder: standard_part(folder.name) for folder in folders.subfolders(root)}
    others = [folder for folder, part in part_of.items() if part is None and folders.has_images(folder)]
    named = {folder: part for folder, part in part_of.items() if part not in (None, UNLABELED)}
    with_classes = {part for folder, part in named.items() if _holds_classes(folder)}
    if len(with_classes) > 1:
        return True
    if TRAIN in map(standard_part, _part_sheets(root)) and len(others) < 2:  # `train.csv`, beside `images/`
        return True
    return not others and (bool(with_classes) or len(set(named.values())) > 1)


def _refuse_possible_parts(root: Path) -> None:
    """Refuses class folders that may be parts, or may hold parts. Their test images would be learned from."""
    if _find_label_file(root):
        return
    for folder in folders.subfolders(root):
        part = standard_part(folder.name)
        if part not in (None, UNLABELED) and (_holds_classes(folder) or folder.name.lower() == TEST):
            raise UserError(
                f"{folder} may be a class, or the {'training' if part == TRAIN else part} part of {root}. If it is "
                "the part, give each part itself: with --labeled, --unlabeled and --test, or as data.path, "
                "data.unlabeled and data.test. If it is a class, rename it."
            )
        inner_parts = {standard_part(inner.name) for inner in folders.subfolders(folder)}
        if TRAIN in inner_parts and inner_parts & {VALIDATION, TEST}:
            raise UserError(
                f"{folder} holds parts of its own. If it is the data set, give it itself. If it is a class, put the "
                "classes inside the parts, or give a label file with a column `split`."
            )


def _find_parts(root: Path, options: ReadOptions) -> dict[str, Part]:
    # An empty `train` is kept, so that the error names it.
    subfolders = {f.name: f for f in folders.subfolders(root) if f.name == TRAIN or folders.has_images(f)}
    sheets = _part_sheets(root)
    shared_file = _find_label_file(root)
    found: list[_PartFiles] = []
    for part in (TRAIN, VALIDATION, TEST, UNLABELED):
        folder = subfolders.pop(find_name(subfolders, part, root) or "", None)
        has_class_folders = folder is not None and len(folders.subfolders(folder)) > 1
        has_many_sheets = sum(standard_part(name) == part for name in sheets) > 1
        file = None if has_class_folders and has_many_sheets else sheets.get(find_name(sheets, part, root) or "")
        if folder or file:
            files = _PartFiles.find(part, folder, file or shared_file, options)
            found.append(dataclasses.replace(files, first=found[0] if found else None, shared_file=shared_file))

    parts: dict[str, Part] = {}
    for files in found:
        for name, own in files.parts().items():
            if parts.setdefault(name, own).origin != own.origin:
                raise UserError(f"Both {parts[name].origin} and {own.origin} are the {name} part. Give one itself.")
    if all(files.folder for files in found):  # or else the other folders hold the images of a label file
        for name, folder in subfolders.items():
            parts.setdefault(name, Part(str(folder), _PartFiles(name, folder, None, options).read))
    return parts


@dataclasses.dataclass(frozen=True)
class _PartFiles:
    """Where one part is: a folder, a label file, or both."""

    part: str
    folder: Path | None
    file: Path | None
    options: ReadOptions
    first: "_PartFiles | None" = None  # the data set's training part, if this is another
    shared_file: Path | None = None  # the label file of all parts, if there is one

    @classmethod
    def find(cls, part: str, folder: Path | None, file: Path | None, options: ReadOptions) -> "_PartFiles":
        """A label file inside the folder comes before `file`. Beside bare training images, it may have any name."""
        if folder is None:
            return cls(part, None, file, options)
        folder = unwrap(folder, needs_two_classes=False)
        any_name = part == TRAIN and file is None and not _filled_subfolders(folder)
        return cls(part, folder, _find_label_file(folder, any_name) or file, options)

    def parts(self) -> dict[str, Part]:
        """Returns this part, or those into which a column `split` of its label file divides it."""
        if self.file and self.options.reads_split_column and self._has_split_column():
            return dict(label_file.as_dataset(self.file, self._rows, self.options).parts)
        return {self.part: Part(str(self.folder or self.file), self.read)}

    def read(self) -> ImageTable:
        if self._has_class_folders:
            return self._read_class_folders()
        if self.file:
            return self._read_file_or_unlabeled()
        assert self.folder is not None
        if self.part == TRAIN or _filled_subfolders(self.folder):
            return folders.list_class_folders(self.folder, self.options.known_classes)
        return folders.list_images(self.folder)

    @functools.cached_property
    def _has_class_folders(self) -> bool:
        return self.folder is not None and len(_filled_subfolders(self.folder)) > 1

    @functools.cached_property
    def _rows(self) -> Rows:
        """A column of any name may hold the labels only in training files, and in files with the same header."""
        assert self.file is not None
        training_file = self.first.file if self.first else None
        is_like_training = self.part == TRAIN or bool(training_file and _header(training_file) == _header(self.file))
        guesses = self.file.name == label_rows.ONE_HOT_FILE or (is_like_training and not self._has_class_folders)
        return label_rows.read_rows(self.file, self.options.columns, guesses)

    def _has_split_column(self) -> bool:
        try:
            return len({row.part for row in self._rows.rows}) > 1
        except UserError:  # `read` raises it, if this part is used
            return False

    def _read_file_or_unlabeled(self) -> ImageTable:
        """A competition's test images are listed without their labels, or not at all."""
        try:
            table = self._read_file()
        except NoLabels:
            if self.part == TRAIN:
                raise
            advice = f"{self.file} has no labels. Give its images as --unlabeled or data.unlabeled."
            table = ImageTable.of_paths("", []).with_warnings(advice)
        return table if len(table) or self.folder is None else folders.list_images(self.folder)

    def _read_file(self) -> ImageTable:
        assert self.file is not None
        if self.folder is None:
            return label_file.as_table(self.file, self._rows, self.options)
        is_shared = self.file == self.shared_file
        training_folder = self.first and self.first.folder
        hint = SearchHint((training_folder if is_shared else None) or self.folder, is_exclusive=not is_shared)
        table = label_file.as_table(self.file, self._rows, self.options, hint)

        listed = table.whole_paths()
        rows = [row for row, path in enumerate(listed) if not is_shared or path.startswith(f"{self.folder}{os.sep}")]
        names = ["" if label == NO_LABEL else table.classes[label] for label in table.labels]
        rows.sort(key=lambda row: (names[row], Path(listed[row]).name))  # as class folders would list them
        skipped = collections.Counter[str]()
        present = {str(self.folder / path) for path in folders.walk_images(self.folder, skipped)}
        skipped["not in the label file"] = len(present.difference(listed, table.marks))
        own = table.take(np.array(rows, np.int64))
        return dataclasses.replace(own, skipped=table.skipped + skipped, warnings=table.warnings)

    def _read_class_folders(self) -> ImageTable:
        """The folders are the classes, unless a label file says otherwise. Then they may be mere batches."""
        assert self.folder is not None
        list_folders = functools.partial(folders.list_class_folders, self.folder, self.options.known_classes)
        if self.file is None:
            sheets = [file for file in _possible_label_files(self.folder) if file.suffix.lower() == ".csv"][:3]
            return list_folders().with_warnings(*(f"{f} is not read. If it holds the labels, give it." for f in sheets))
        if any(self.options.columns):
            return self._read_file()
        try:
            by_file = self._read_file()
        except UserError as reason:
            if self._file_names_other_classes():
                raise
            return list_folders().with_warnings(f"The folders are taken for the classes. {reason}")
        by_folder = list_folders()
        if _agree(by_file, by_folder) and self.file.name not in _METADATA:
            return by_folder
        if self.file.name not in _METADATA:
            raise UserError(
                f"{self.file} and the folders in {self.folder} sort the images differently. To use the file, give it "
                "in place of the folder, or name its --label-column. To use the folders, move it."
            )
        taken = by_file if self._has_label_column() else by_folder  # as Hugging Face decides
        warning = f"{self.file} and the folders sort the images differently. These are by {taken.labeled_by}."
        return taken if _agree(by_file, by_folder) else taken.with_warnings(warning)

    def _has_label_column(self) -> bool:
        return self._rows.labeled_by.lower().endswith(" and 'label'")

    def _file_names_other_classes(self) -> bool:
        """If it does, a mistake in the file must not make classes of the folders."""
        assert self.folder is not None
        try:
            named = {labels.plain(row.label) for row in self._rows.rows if row.label}
        except UserError:
            return False
        of_folders = {labels.plain(inner.name) for inner in folders.subfolders(self.folder)}
        return bool(named) and named.isdisjoint(of_folders) and self._has_label_column()


def _agree(by_file: ImageTable, by_folder: ImageTable) -> bool:
    """Returns whether the two have the same classes, perhaps under other names."""
    folder_label = dict(zip(by_folder.whole_paths(), by_folder.labels.tolist(), strict=True))
    labeled = zip(by_file.whole_paths(), by_file.labels.tolist(), strict=True)
    pairs = {(label, folder_label.get(path)) for path, label in labeled if label != NO_LABEL}
    return len(pairs) == len({label for label, _ in pairs}) == len({other for _, other in pairs})


def _holds_classes(folder: Path) -> bool:
    return bool(folders.subfolders(folder) or _find_label_file(folder))


def _filled_subfolders(folder: Path) -> list[Path]:
    return [inner for inner in folders.subfolders(folder) if folders.has_images(inner)]


def _has_images_itself(folder: Path) -> bool:
    return any(Path(name).suffix.lower() in images.SUFFIXES for name in _visible_names(folder))


def _visible_names(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not folders.is_hidden(name)]  # noqa: PTH208, which is slower


def _possible_label_files(folder: Path) -> list[Path]:
    endings = (*label_rows.SUFFIXES, label_rows.HEADERLESS_FILE)
    names = [name for name in _visible_names(folder) if name.lower().endswith(endings)]
    return [folder / name for name in sorted(names) if not _NO_LABEL_FILE.fullmatch(name)]


def _part_sheets(folder: Path) -> dict[str, Path]:
    """Returns the CSV files that are named after a part, by their stems."""
    sheets = [file for file in _possible_label_files(folder) if file.suffix.lower() in (".csv", ".tsv")]
    return {file.stem: file for file in sheets if standard_part(file.stem)}


def _find_label_file(folder: Path, any_name: bool = False) -> Path | None:
    possible = _possible_label_files(folder)
    usual = [file for file in possible if file.name.lower() in _USUAL_LABEL_FILES]
    files = usual or (possible if any_name else [])
    if len(files) > 1 and any_name:
        raise UserError(f"Both {files[0]} and {files[1]} may hold the labels. Give the right one in place of {folder}.")
    return files[0] if files else None


def _header(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.readline().strip()
