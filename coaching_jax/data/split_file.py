"""split.csv, which says what part each image had in a run, and which `data.split_file` reads back.

An id is a file's path, or a position such as `train[17]`. For shards, `train[0:1251]` stands for a range of records.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from coaching_jax.data.collection import Arrays, Collection, Decoded
from coaching_jax.data.roles import Roles
from coaching_jax.data.settings import Columns, DataSettings
from coaching_jax.data.sheets import NoLabels, Sheet, read_sheet, read_text
from coaching_jax.data.splits import Split, refuse_one_class, refuse_unlabeled_class, split
from coaching_jax.data.spreadsheet import as_kept_text, from_text
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.paths import local_copy

_COLUMNS = ("id", "part", "label")
_PARTS = ("labeled", "unlabeled", "validation", "test")
_LABELED, _UNLABELED, _VALIDATION, _TEST = range(len(_PARTS))
_UNUSED = -1
_POSITIONS = re.compile(r"train\[([0-9]{1,10})(?::([0-9]{1,10}))?\]")


def choose_split(roles: Roles, settings: DataSettings, whole: Decoded | None = None) -> Split:
    """Returns the split that the keys or their file give: of all training images, or of the `whole` ones."""
    train = roles.labeled[0] if whole is None else whole
    if not settings.split_file:
        return split(train, settings, bool(roles.validation))
    refuse_one_class(train)
    chosen = _read_split(settings.split_file, roles)
    if whole is not None:
        chosen = chosen.among(whole.kept)
    refuse_unlabeled_class(train, chosen.labeled, f"Mark more as labeled in {settings.split_file}.")
    return chosen


def encode_split(roles: Roles, chosen: Split) -> bytes:
    """Returns the content of split.csv. It leaves out the labels that were withheld from the pool."""
    (train,) = roles.labeled
    parts = np.full(len(train), _UNUSED)
    parts[chosen.pool] = _UNLABELED
    parts[chosen.labeled] = _LABELED
    parts[chosen.validation] = _VALIDATION
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows(_rows(train, "train", parts))
    for part in (_UNLABELED, _VALIDATION, _TEST):
        for number, images in enumerate(roles.by_role()[_PARTS[part]], start=1):
            name = _PARTS[part] if number == 1 else f"{_PARTS[part]}_{number}"
            writer.writerows(_rows(images, name, np.full(len(images), part)))
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel would misread all but ASCII


def _rows(images: Collection, name: str, parts: np.ndarray) -> Iterator[tuple[str, str, str]]:
    positions = images.positions(np.arange(len(images)))
    begins_row = np.ones(len(images), bool)
    if not isinstance(images, Arrays | ImageTable):
        begins_row[1:] = (np.diff(positions) != 1) | (np.diff(parts) != 0)
    firsts = np.flatnonzero(begins_row)
    for first, count in zip(firsts.tolist(), np.diff(firsts, append=len(images)).tolist(), strict=True):
        if parts[first] == _UNUSED:
            continue
        if isinstance(images, ImageTable):  # training files are named from their root, so that they can be moved
            image = _printable(images.paths[first] if name == "train" else images.name(first))
        else:
            start = positions[first]
            image = f"{name}[{start}]" if count == 1 else f"{name}[{start}:{start + count}]"
        label = images.classes[images.labels[first]] if count == 1 and parts[first] != _UNLABELED else ""
        yield as_kept_text(image), _PARTS[parts[first]], as_kept_text(_printable(label))


def _read_split(file: str, roles: Roles) -> Split:
    """Returns the split of the training images that the file gives. Those that it does not list are left out."""
    (train,) = roles.labeled
    finder = _Finder(train)
    parts = np.full(len(train), _UNUSED)
    for place, image, part, label in _read_rows(file):
        indices = finder.indices(image)
        has_other_images = part == _TEST or (part != _LABELED and bool(roles.by_role()[_PARTS[part]]))
        if indices is None and has_other_images:  # they come from keys of their own
            continue
        if indices is None:
            raise UserError(f"{place}: {image!r} is not among the training images of {train.origin}.")
        if has_other_images and part != _UNLABELED:
            raise UserError(f"{place}: {image!r} is a training image, and the {_PARTS[part]} images are another set.")
        if ((parts[indices] != _UNUSED) & (parts[indices] != part)).any():
            raise UserError(f"{place}: {image!r} is in two parts.")
        actual = _printable(train.classes[train.labels[indices[0]]]).strip()
        if label and label != actual:
            raise UserError(f"{place}: {image!r} has the label {actual!r} in {train.origin}, and not {label!r}.")
        parts[indices] = part
    pool = np.flatnonzero(np.isin(parts, (_LABELED, _UNLABELED)))
    return Split(np.flatnonzero(parts == _VALIDATION), np.flatnonzero(parts == _LABELED), pool)


def _read_rows(file: str) -> Iterator[tuple[str, str, int, str]]:
    """Yields the place of each row, its id, its part and its label."""
    try:
        with local_copy(file) as local:
            sheet = read_sheet(local, read_text(local), Columns("id", "part"))
    except NoLabels:
        sheet = Sheet([], [])
    header = sheet.keys
    if "part" not in header:
        raise UserError(f"{file} needs the columns id and part, as a run's split.csv has them.")
    for line, cells in sheet.lines:
        row = dict(zip(header, map(_printable, map(from_text, cells)), strict=True))
        part = row["part"].casefold()
        if part not in _PARTS:
            raise UserError(f"{file}, {line}: {unknown('part', row['part'], _PARTS)}")
        yield f"{file}, {line}", row["id"], _PARTS.index(part), row.get("label", "")


class _Finder:
    """Finds training images by their ids."""

    def __init__(self, train: Collection) -> None:
        paths = train.paths if isinstance(train, ImageTable) else ()
        self._by_path = {_printable(path).strip(): index for index, path in enumerate(paths)}
        positions = train.positions(np.arange(len(train)))
        self._by_position = np.full(positions.max() + 1, _UNUSED)
        self._by_position[positions] = np.arange(len(train))

    def indices(self, image: str) -> np.ndarray | None:
        if self._by_path:
            return np.array([self._by_path[image]]) if image in self._by_path else None
        match = _POSITIONS.fullmatch(image)
        if not match:
            return None
        start = int(match[1])
        stop = int(match[2] or start + 1)
        indices = self._by_position[start:stop]
        return indices if 0 < len(indices) == stop - start and _UNUSED not in indices else None


def _printable(name: str) -> str:
    """A file's name need not be valid UTF-8, and macOS spells its accents in another way."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))
