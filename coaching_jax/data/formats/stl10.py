"""STL-10's binary files. Its 100,000 unlabeled images take 2.6 GiB, so each is read from the file when it is needed."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coaching_jax.data import images
from coaching_jax.data.collection import Collection, no_labels, numbered
from coaching_jax.data.formats import binary
from coaching_jax.data.location import Location
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, DataSet, ReadOptions

_FOLDER = "stl10_binary"
_FILES = {part: f"{part}_X.bin" for part in (TRAIN, TEST, UNLABELED)}
_SHAPE = (3, 96, 96)  # channels, columns, rows
_IMAGE_BYTES = math.prod(_SHAPE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Records(Collection):
    may_be_deep = False

    file: Path

    def read(self, indices: Sequence[int]) -> list[bytes]:
        offsets = (self.positions(indices) * _IMAGE_BYTES).tolist()
        with self.file.open("rb") as file:
            blocks = [os.pread(file.fileno(), _IMAGE_BYTES, offset) for offset in offsets]
        return [images.as_file(np.frombuffer(block, np.uint8).reshape(_SHAPE).T) for block in blocks]


def matches(location: Location) -> bool:
    return not location.is_remote and not location.names.isdisjoint({_FOLDER, *_FILES.values()})


def read(location: Location, options: ReadOptions) -> DataSet:
    folder = binary.unpacked_folder(location, _FOLDER)
    parts = [part for part, name in _FILES.items() if (folder / name).exists()]
    return DataSet.of(folder, {part: functools.partial(_read_part, folder, part) for part in parts})


def _read_part(folder: Path, part: str) -> _Records:
    file = folder / _FILES[part]
    with binary.reading(file):
        count, rest = divmod(file.stat().st_size, _IMAGE_BYTES)
        if rest or not count:
            raise ValueError(f"it is cut short after {count:,} images")
    if part == UNLABELED:
        return _Records(classes=(), labels=no_labels(count), file=file)

    class_file = folder / "class_names.txt"
    classes = binary.read_class_names(class_file) if class_file.exists() else numbered(10)
    label_file = folder / f"{part}_y.bin"
    with binary.reading(label_file):
        stored = np.fromfile(label_file, np.uint8)
    labels = binary.checked_labels(file, stored.astype(np.int32) - 1, count, classes)  # they are stored from 1
    return _Records(classes=classes, labels=labels, file=file)
