"""Finds a data set from the `data.` keys, and tells its format from the files that are there."""

from pathlib import Path

from coaching_jax.data import binary_formats, folders
from coaching_jax.data.collection import Collection
from coaching_jax.data.digits import read_digits
from coaching_jax.data.in_memory import InMemorySource
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.source import Source
from coaching_jax.data.splits import split
from coaching_jax.errors import UserError

MAX_BYTES_IN_MEMORY = 4 * 2**30


def open_source(settings: DataSettings) -> Source:
    train = open_part(settings, "train")
    assert train is not None
    split(train, settings)  # refuses a split that cannot be made before any time goes into decoding
    others: dict[str, Collection] = {}
    if settings.unlabeled:
        others["unlabeled"] = folders.list_images(_folder(settings.unlabeled))
    if settings.validation:
        others["validation"] = open_labeled(settings.validation).with_classes(train.classes)
    if (test := open_test(settings)) is not None:
        others["test"] = test.with_classes(train.classes)
    return InMemorySource(train, others, settings)


def open_test(settings: DataSettings) -> Collection | None:
    if settings.test == "none":
        return None
    return open_labeled(settings.test) if settings.test else open_part(settings, "test")


def open_labeled(path: str) -> Collection:
    return folders.list_class_folders(_folder(path))


def open_part(settings: DataSettings, part: str) -> Collection | None:
    """The "train" or the "test" part of the data set. Only the latter may be absent."""
    if not settings.path:
        return read_digits(part)
    root = _folder(settings.path)
    if (root / "cifar-10-batches-bin").is_dir():
        root /= "cifar-10-batches-bin"
    for read in (binary_formats.read_idx, binary_formats.read_cifar, binary_formats.read_svhn):
        if (arrays := read(root, part)) is not None:
            return arrays
    if (root / part).is_dir():
        return folders.list_class_folders(root / part)
    if part == "train":
        raise UserError(f"No training data in {root}.")
    return None


def _folder(path: str) -> Path:
    if not Path(path).is_dir():
        raise UserError(f"{path} is not a folder." if Path(path).exists() else f"The folder {path} does not exist.")
    return Path(path)
