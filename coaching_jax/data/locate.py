"""Finds a data set from the `data.` keys, and tells its format from the files that are there."""

import collections
import dataclasses
import logging
import re
from pathlib import Path

from coaching_jax.data import arrays, binary_formats, folders
from coaching_jax.data.collection import Collection
from coaching_jax.data.digits import read_digits
from coaching_jax.data.label_file import read_label_file
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.shards import layouts, tfds
from coaching_jax.data.shards.index import Folder
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute, is_remote

logger = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"
GIVEN_TO_FIT = "fit"  # the `data.name` of a fit and of the runs inside it


def absolute_location(location: str) -> str:
    return location if location in ("", "none") or location.startswith(TFDS_PREFIX) else absolute(location)


def open_train(settings: DataSettings) -> Collection:
    if settings.name == GIVEN_TO_FIT:
        raise UserError("This config is a fit's, and only `coaching fit` can read its images.")
    train = _open_part(settings, "train")
    if train is None:
        raise UserError(
            f"No training data in {settings.path or settings.name}. It should hold train/CLASS folders, IDX files, "
            "CIFAR-10's binary version (the python version is not read), SVHN's train_32x32.mat, or shards."
        )
    if isinstance(train, ImageTable):
        used = {
            train.root,
            train.root.parent / "test",
            *map(Path, (settings.validation, settings.test, settings.unlabeled)),
        }
        for other in sorted({path for path in train.root.parent.glob("[!.]*") if path.is_dir()} - used):
            logger.warning("%s is not read. To use it, set data.validation, data.test or data.unlabeled.", other)
    return train


def open_test(settings: DataSettings) -> Collection | None:
    if settings.test == "none":
        return None
    return open_labeled(settings.test, settings.num_classes) if settings.test else _open_part(settings, "test")


def open_labeled(location: str, num_classes: int) -> Collection:
    """Images to evaluate on: class folders, a label file, or a data set's test part (else its only part)."""
    if arrays.is_npz(location):
        return _first_part(location, "test", "train")
    plain = _open_without_parts(location)
    if plain is not None:
        return _reviewed(plain)
    folder = _folder(location)
    for part in ("test", "train"):
        collection = _open_in(folder, part, num_classes)
        if collection is not None:
            return collection
    return folders.list_class_folders(_local(folder))


def open_labeled_files(path: Path) -> ImageTable:
    """Class folders or a label file, and nothing else. The file's unreviewed rows are there too, unlabeled."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    plain = _open_without_parts(str(path))
    if plain is not None:
        return plain
    if (path / "train").is_dir():
        raise UserError(
            f"{path} is split into parts. Give the folder that holds the classes, such as {path / 'train'}."
        )
    return folders.list_class_folders(path)


def open_unlabeled(location: str) -> Collection:
    if arrays.is_npz(location):
        return _first_part(location, "unlabeled")
    folder = _folder(location)
    shards = _open_shards(folder, "train", 0)
    if shards is not None:
        return shards
    if not is_remote(folder.url) and folders.has_images(Path(folder.url)):  # a tar beside them is just their archive
        return folders.list_images(Path(folder.url))
    shards = layouts.open_img2dataset(folder)
    if shards is not None:
        return shards
    return folders.list_images(_local(folder))


def open_parts(location: str, num_classes: int) -> dict[str, Collection]:
    """All that is at `location`: "train", and "test" if there is one. With no classes, it is read as unlabeled."""
    if not num_classes:
        return {"train": open_unlabeled(location)}
    if arrays.is_npz(location):
        return {"train": _first_part(location, "train"), **arrays.read_npz(location)}
    plain = _open_without_parts(location)
    if plain is not None:
        return {"train": _reviewed(plain)}
    train = _open_in(_folder(location), "train", num_classes)
    if train is None:
        return {"train": open_labeled(location, num_classes)}
    test = _open_in(_folder(location), "test", num_classes)
    return {"train": train} | ({} if test is None else {"test": test.with_classes(train.classes)})


def _first_part(file: str, *wanted: str) -> Collection:
    parts = arrays.read_npz(file, labeled="unlabeled" not in wanted)
    for name in wanted:
        if name in parts:
            return parts[name]
    raise UserError(f"{file} has no {' or '.join(wanted)} images with the arrays that they need.")


def _reviewed(table: ImageTable) -> ImageTable:
    unreviewed = collections.Counter({"not reviewed": len(table.rows(Role.UNLABELED))})
    return dataclasses.replace(table.take(table.rows(Role.LABELED)), skipped=table.skipped + unreviewed)


def _open_without_parts(location: str) -> ImageTable | None:
    """A label file, or class folders among which "train" or "test" is simply the name of a class."""
    if is_remote(location) or location.startswith(TFDS_PREFIX):
        return None
    root = Path(absolute(location))
    if root.is_file():
        return read_label_file(root)
    parts = [root / part for part in ("train", "test") if (root / part).is_dir()]
    if parts and not any(child.is_dir() for part in parts for child in part.glob("[!.]*")):
        return folders.list_class_folders(root)
    return None


def _open_part(settings: DataSettings, part: str) -> Collection | None:
    if not settings.path and settings.name == "digits":
        return read_digits(part)
    folder = _folder(settings.path or TFDS_PREFIX + settings.name)
    if "cifar-10-batches-bin" in folder.files:  # as its archive unpacks
        folder = _folder(folder.path("cifar-10-batches-bin"))
    collection = _open_in(folder, part, settings.num_classes)
    name = re.split("[/:]", settings.name)[0]  # without TFDS's config and version
    if collection is None and name in folder.files and _open_in(folder, "train", settings.num_classes) is None:
        inner = _folder(folder.path(name))  # the data set's own folder, or else its place in TFDS's data directory
        if _open_in(inner, "train", settings.num_classes) is None:
            inner = _folder(tfds.prepare(settings.name, folder.url))
        return _open_in(inner, part, settings.num_classes)
    return collection


def _open_in(folder: Folder, part: str, num_classes: int) -> Collection | None:
    shards = _open_shards(folder, part, num_classes)
    if shards is not None or is_remote(folder.url):
        return shards
    root = Path(folder.url)
    for read in (binary_formats.read_idx, binary_formats.read_cifar, binary_formats.read_svhn):
        found = read(root, part)
        if found is not None:
            return found
    return folders.list_class_folders(root / part) if (root / part).is_dir() else None


def _open_shards(folder: Folder, part: str, num_classes: int) -> Collection | None:
    if tfds.INFO in folder.files:
        return tfds.open_prepared(folder, part, labeled=num_classes > 0)
    return layouts.open_classic(folder, part, num_classes)


def _folder(location: str) -> Folder:
    url = tfds.prepare(location.removeprefix(TFDS_PREFIX)) if location.startswith(TFDS_PREFIX) else absolute(location)
    if not is_remote(url) and Path(url).is_file():
        raise UserError(f"{url} is a file, and a folder is needed.")
    try:
        return Folder.at(url)
    except FileNotFoundError:
        raise UserError(f"The folder {url} does not exist.") from None


def _local(folder: Folder) -> Path:
    if is_remote(folder.url):
        raise UserError(f"No shards in {folder.url}. Images in a bucket must be shards: see `coaching data shard`.")
    return Path(folder.url)
