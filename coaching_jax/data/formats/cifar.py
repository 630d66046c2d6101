"""The binary versions of CIFAR-10 and CIFAR-100. A record is its label bytes, then 3x32x32 pixels."""

import functools
from pathlib import Path

import numpy as np

from coaching_jax.data.collection import Arrays, numbered
from coaching_jax.data.formats import binary
from coaching_jax.data.location import Location
from coaching_jax.data.parts import TEST, TRAIN, DataSet, ReadOptions

_CIFAR10_FOLDER = "cifar-10-batches-bin"
_CIFAR10_FILES = {TRAIN: [f"data_batch_{number}.bin" for number in range(1, 6)], TEST: ["test_batch.bin"]}
_CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR100_FOLDER = "cifar-100-binary"
_CIFAR100_FILES = {TRAIN: ["train.bin"], TEST: ["test.bin"]}
_CIFAR10_NAMES = {_CIFAR10_FOLDER, *_CIFAR10_FILES[TRAIN], *_CIFAR10_FILES[TEST]}
_CIFAR100_NAMES = {_CIFAR100_FOLDER, *_CIFAR100_FILES[TRAIN], *_CIFAR100_FILES[TEST]}


def matches(location: Location) -> bool:
    return not location.is_remote and not location.names.isdisjoint(_CIFAR10_NAMES | _CIFAR100_NAMES)


def read(location: Location, options: ReadOptions) -> DataSet:
    if location.names & _CIFAR10_NAMES:
        folder = binary.unpacked_folder(location, _CIFAR10_FOLDER)
        names_by_part = _CIFAR10_FILES
        classes: tuple[str, ...] = _CIFAR10_CLASSES
        label_bytes = 1
    else:
        folder = binary.unpacked_folder(location, _CIFAR100_FOLDER)
        names_by_part = _CIFAR100_FILES
        class_file = folder / "fine_label_names.txt"
        classes = binary.read_class_names(class_file) if class_file.exists() else numbered(100)
        label_bytes = 2  # the coarse label, then the fine one
    readers = {}
    for part, names in names_by_part.items():
        files = [folder / name for name in names]
        if any(file.exists() for file in files):
            readers[part] = functools.partial(_read_part, files, label_bytes, classes, options)
    return DataSet.of(folder, readers)


def _read_part(files: list[Path], label_bytes: int, classes: tuple[str, ...], options: ReadOptions) -> Arrays:
    record_size = label_bytes + 3 * 32 * 32
    with binary.reading(files[0]):
        sizes = [file.stat().st_size for file in files]
    options.check_size(sum(sizes), files[0].parent)
    batches = []
    for file, size in zip(files, sizes, strict=True):
        with binary.reading(file):
            if not size or size % record_size or size < max(sizes):
                raise ValueError(f"it is cut short at {size:,} bytes")
            batches.append(np.memmap(file, np.uint8, "r").reshape(-1, record_size))

    def load() -> np.ndarray:
        planes = np.concatenate([records[:, label_bytes:] for records in batches])
        return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)

    labels = np.concatenate([records[:, label_bytes - 1] for records in batches])
    return binary.as_arrays(files[0].parent, (len(labels), 32, 32, 3), load, labels, classes)
