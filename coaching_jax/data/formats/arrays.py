"""Arrays of images and labels: in an .npz file, or given in Python."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import zipfile
import zlib
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from coaching_jax.data import labels
from coaching_jax.data.collection import Arrays, Collection, LazyArray
from coaching_jax.data.location import Location
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, VALIDATION, DataSet, ReadOptions, standard_part
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError, unknown

_IMAGE_KEYS = {TRAIN: "images", VALIDATION: "validation_images", TEST: "test_images", UNLABELED: "unlabeled"}
_LABEL_KEYS = {TRAIN: "labels", VALIDATION: "validation_labels", TEST: "test_labels"}
KEYS = (*_IMAGE_KEYS.values(), *_LABEL_KEYS.values(), "classes")


def matches(location: Location) -> bool:
    return location.url.lower().endswith(".npz")


def read(location: Location, options: ReadOptions) -> DataSet:
    """Loads the labels, and only the headers of the images."""
    with _opened(location) as archive:
        options.check_size(sum(member.file_size for member in archive.infolist()), location.url)
        arrays = {name.removesuffix(".npy"): _read_header(location, archive, name) for name in archive.namelist()}
    data = {key: array if _our_key(key) in _IMAGE_KEYS.values() else array.values for key, array in arrays.items()}
    return read_object(data, location.url, options)


def read_object(data: Any, origin: str, options: ReadOptions) -> DataSet:
    """`data` is a dict with keys among KEYS, or a pair of images and labels."""
    given = _with_our_keys(data, origin)
    parts = [part for part, key in _IMAGE_KEYS.items() if key in given]
    readers = {part: functools.partial(_read_part, given, part, origin, options) for part in parts}
    return dataclasses.replace(DataSet.of(origin, readers), pools_training_part=True)


def read_list(images: Any, given_labels: Any, origin: str, known_classes: Container[str]) -> ImageTable:
    """Reads a list of paths or uint8 arrays of any sizes, as `fit` takes it. `given_labels` may be None."""
    if given_labels is None:
        return ImageTable.of_list(origin, images)
    names = labels.class_names(given_labels, f"`{origin}`", known_classes)
    labels.refuse_cast_minus_one(given_labels, f"`{origin}`", known_classes)
    return ImageTable.of_list(origin, images, names).with_warnings(*labels.doubts(names, typed=True))


@contextlib.contextmanager
def _opened(location: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with location.system.open(location.url, "rb") as file, zipfile.ZipFile(file) as archive:
            yield archive
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{location.url} does not exist.") from None
    except MemoryError as error:
        raise UserError(f"{location.url} does not fit in memory: {error}") from error
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        message = f"{location.url} is no whole .npz file of plain arrays, as numpy.savez writes: {error}"
        raise UserError(message) from error


def _read_header(location: Location, archive: zipfile.ZipFile, name: str) -> LazyArray:
    def load() -> np.ndarray:
        with _opened(location) as archive, archive.open(name) as member:
            return npy.read_array(member, allow_pickle=False)

    with archive.open(name) as member:
        read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    if dtype.hasobject or math.prod(shape) * dtype.itemsize > archive.getinfo(name).file_size:
        raise ValueError(f"{name} is {'a pickle' if dtype.hasobject else 'cut short'}")
    return LazyArray(shape, dtype, load)


def _our_key(key: str) -> str:
    """Translates names such as Keras's `x_train` and MedMNIST's `val_labels`, and leaves any other as it is."""
    match = re.fullmatch(r"([xy])_([a-z]+)|([a-z]+)_(x|y|images|labels)", key.lower())
    if not match:
        return key
    keys = _LABEL_KEYS if (match[1] or match[4]) in ("y", "labels") else _IMAGE_KEYS
    return keys.get(standard_part(match[2] or match[3]) or "", key)


def _with_our_keys(data: Any, origin: str) -> dict[str, Any]:
    if isinstance(data, tuple | list) and len(data) == 2:
        return {"images": data[0], "labels": data[1]}
    if not isinstance(data, Mapping):
        raise UserError(
            f"{origin} must be a pair of images and labels, a Hugging Face data set, or a dict with keys among: "
            f"{', '.join(KEYS)}."
        )
    given = {_our_key(str(key)): value for key, value in data.items()}
    if len(given) < len(data):
        raise UserError(f"{origin} has one of its arrays twice, under two names: {', '.join(data)}.")
    for key in given:
        if key not in KEYS:
            raise unknown(f"array in {origin}", key, KEYS)
        if key.endswith("labels") and key.replace("labels", "images") not in given:
            raise UserError(f"{origin} has `{key}` and no `{key.replace('labels', 'images')}`.")
    return given


def _read_part(given: dict[str, Any], part: str, origin: str, options: ReadOptions) -> Collection:
    where = f"`{_IMAGE_KEYS[part]}` of {origin}"
    stored = _as_array(given[_IMAGE_KEYS[part]], where)
    are_paths = len(stored.shape) == 1 and all(isinstance(item, str | os.PathLike) for item in stored.values)
    images = stored if are_paths else _as_images(stored, where, options)
    count = images.shape[0]

    names: list[str | None] = [None] * count
    label_key = _LABEL_KEYS.get(part, "")
    if given.get(label_key) is not None and options.given_as != UNLABELED:
        where = f"`{label_key}` of {origin}"
        names = labels.class_names(_as_labels(given[label_key], count, where), where, options.known_classes)
        if "classes" in given:
            names = labels.names_of_indices(names, given["classes"], where)
        else:
            labels.refuse_cast_minus_one(given[label_key], where, options.known_classes)
    warnings = labels.doubts(names, typed=False)
    if are_paths:
        return ImageTable.of_list(origin, images.values.tolist(), names).with_warnings(*warnings)
    classes, indices = labels.number_classes(names)
    return Arrays(classes=classes, labels=indices, array=images, warnings=warnings)


def _as_array(given: Any, where: str) -> LazyArray:
    try:
        return given if isinstance(given, LazyArray) else LazyArray.of(np.asarray(given))
    except ValueError:
        raise UserError(f"{where} must all have one size. Images of many sizes can be given as paths.") from None


def _as_images(stored: LazyArray, where: str, options: ReadOptions) -> LazyArray:
    """Checks the shape. Returns an array that loads as uint8 or float32, with an axis for the channels."""
    if stored.dtype.kind not in "buif" or len(stored.shape) not in (3, 4) or 0 in stored.shape[1:]:
        raise UserError(
            f"{where} must be numbers of shape (count, height, width[, channels]), not {stored.dtype}{stored.shape}. "
            "For feature vectors, use coaching_jax.sklearn.CoachingClassifier."
        )
    shape = (*stored.shape, 1)[:4]
    _, height, width, channels = shape
    has_channels_first = height < min(width, channels) and (channels > 4 or channels == width)
    if has_channels_first and not options.for_old_run:
        raise UserError(
            f"{where} has the shape {shape}. Its channels must come last: transpose(0, 2, 3, 1). "
            f"If it does have {channels} channels, swap its height and its width."
        )

    def load() -> np.ndarray:
        array = stored.load().reshape(shape)
        if array.dtype.kind in "ui" and (not array.size or 0 <= array.min() <= array.max() <= 255):
            return array.astype(np.uint8, copy=False)
        array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise UserError(f"{where} holds a NaN or an infinity.")
        return array

    return LazyArray(shape, stored.dtype, load)


def _as_labels(given: Any, count: int, where: str) -> list[Any]:
    """Returns one label for each image, and None for a masked one."""
    array = np.ma.asarray(given)
    if array.shape not in ((count,), (count, 1)):
        raise UserError(f"{where} must hold one class for each of the {count:,} images, not the shape {array.shape}.")
    values = array.ravel().tolist()
    for value in values:
        if isinstance(value, float) and not value.is_integer() and not np.isnan(value):
            raise UserError(f"{where} holds {value}, and a class is a whole number or a name.")
    return values
