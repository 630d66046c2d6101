"""Arrays of images and labels: in an .npz file, or given in Python."""

import contextlib
import dataclasses
import functools
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from coaching_jax.data import labels
from coaching_jax.data.collection import Arrays, Collection
from coaching_jax.data.depth import Levels
from coaching_jax.data.location import Location
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, VALIDATION, DataSet, ReadOptions
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError, unknown

_IMAGE_KEYS = {TRAIN: "images", VALIDATION: "validation_images", TEST: "test_images", UNLABELED: "unlabeled"}
_LABEL_KEYS = {TRAIN: "labels", VALIDATION: "validation_labels", TEST: "test_labels"}
KEYS = (*_IMAGE_KEYS.values(), *_LABEL_KEYS.values(), "classes")
_OTHER_NAMES = {
    # Keras's.
    "x_train": "images",
    "y_train": "labels",
    "x_val": "validation_images",
    "y_val": "validation_labels",
    "x_test": "test_images",
    "y_test": "test_labels",
    # MedMNIST's.
    "train_images": "images",
    "train_labels": "labels",
    "val_images": "validation_images",
    "val_labels": "validation_labels",
}
_MAX_SCALE_RATIO = 16  # between the largest values of two parts


def matches(location: Location) -> bool:
    return location.url.lower().endswith(".npz")


def read(location: Location, options: ReadOptions) -> DataSet:
    check_npz(location, options)
    with _reading(location) as file, np.load(file, allow_pickle=False) as archive:
        data = dict(archive)
    return read_object(data, location.url, options)


def check_npz(location: Location, options: ReadOptions) -> None:
    """Refuses a file that is too large, from its table of contents alone."""
    with _reading(location) as file, zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    options.check_size(size, location.url)


@contextlib.contextmanager
def _reading(location: Location) -> Iterator[IO[bytes]]:
    try:
        with location.system.open(location.url, "rb") as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{location.url} does not exist.") from None
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        message = f"{location.url} is no whole .npz file of plain arrays, as numpy.savez writes: {error}"
        raise UserError(message) from error


def read_object(data: Any, origin: str, options: ReadOptions) -> DataSet:
    """`data` is a dict with keys among KEYS, or a pair of images and labels."""
    given = _with_our_keys(data, origin)
    parts = [part for part, key in _IMAGE_KEYS.items() if key in given]
    readers = {part: functools.partial(_read_part, given, part, origin, options) for part in parts}
    return dataclasses.replace(DataSet.of(origin, readers), pools_training_part=True)


def read_list(images: Any, given_labels: Any, origin: str) -> ImageTable:
    """Reads a list of paths or uint8 arrays of any sizes, as `fit` takes it. `given_labels` may be None."""
    if given_labels is None:
        return ImageTable.of_list(origin, images)
    names = labels.class_names(given_labels, f"`{origin}`")
    return ImageTable.of_list(origin, images, names).with_warnings(*labels.doubts(names, typed=True))


def _with_our_keys(data: Any, origin: str) -> dict[str, Any]:
    if isinstance(data, tuple | list) and len(data) == 2:
        return {"images": data[0], "labels": data[1]}
    if not isinstance(data, Mapping):
        raise UserError(
            f"{origin} must be a pair of images and labels, a Hugging Face data set, or a dict with keys among: "
            f"{', '.join(KEYS)}."
        )
    given = {_OTHER_NAMES.get(key, str(key)): value for key, value in data.items()}
    if len(given) < len(data):
        raise UserError(f"{origin} has one of its arrays twice, under two names: {', '.join(data)}.")
    for key in given:
        if key not in KEYS:
            raise unknown(f"array in {origin}", key, KEYS)
        if key.endswith("labels") and key.replace("labels", "images") not in given:
            raise UserError(f"{origin} has `{key}` and no `{key.replace('labels', 'images')}`.")
    return given


def _read_part(given: dict[str, Any], part: str, origin: str, options: ReadOptions) -> Collection:
    pixels = _as_images(given[_IMAGE_KEYS[part]], f"`{_IMAGE_KEYS[part]}` of {origin}")
    names: list[str | None] = [None] * len(pixels)
    label_key = _LABEL_KEYS.get(part, "")
    if given.get(label_key) is not None and options.given_as != UNLABELED:
        where = f"`{label_key}` of {origin}"
        names = labels.class_names(_as_labels(given[label_key], len(pixels), where), where, options.known_classes)
        if "classes" in given:
            names = labels.names_of_indices(names, given["classes"], where)
    if pixels.dtype == object:
        return ImageTable.of_list(origin, pixels.tolist(), names)
    classes, indices = labels.number_classes(names)
    return Arrays(classes=classes, labels=indices, pixels=pixels)


def _as_images(given: Any, where: str) -> np.ndarray:
    """Returns paths, or pixels of shape (count, height, width, channels) that are uint8 or float32."""
    try:
        array = np.asarray(given)
    except ValueError:
        raise UserError(f"{where} must all have one size. Images of many sizes can be given as paths.") from None
    if array.ndim == 1 and all(isinstance(item, str | os.PathLike) for item in array):
        return array.astype(object)
    if array.dtype.kind not in "buif" or array.ndim not in (3, 4) or 0 in array.shape[1:]:
        raise UserError(
            f"{where} must be numbers of shape (count, height, width[, channels]), not {array.dtype}{array.shape}. "
            "For feature vectors, use coaching_jax.sklearn.CoachingClassifier."
        )
    if array.ndim == 3:
        array = array[..., None]
    if array.dtype.kind in "ui" and (not array.size or 0 <= array.min() <= array.max() <= 255):
        return array.astype(np.uint8, copy=False)
    array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise UserError(f"{where} holds a NaN or an infinity.")
    return array


def _as_labels(given: Any, count: int, where: str) -> np.ndarray:
    """Returns one label for each image, with whole floats as integers."""
    array = np.asarray(given)
    if array.shape not in ((count,), (count, 1)):
        raise UserError(f"{where} must hold one class for each of the {count:,} images, not the shape {array.shape}.")
    if array.dtype.kind not in "fO":
        return array.ravel()
    values = array.ravel().astype(object)
    for index, value in enumerate(values):
        if isinstance(value, float) and not np.isnan(value):
            if not value.is_integer():
                raise UserError(f"{where} holds {value}, and a class is a whole number or a name.")
            values[index] = int(value)
    return values


def with_levels(train: Collection, pool: Sequence[Collection]) -> Collection:
    """Sets black and white for floats: 0 and 1 where those fit, and else the lowest and the highest value."""
    if not isinstance(train, Arrays) or train.pixels.dtype == np.uint8:
        return train
    ranges = [_value_range(part) for part in (train, *pool) if isinstance(part, Arrays) and len(part)]
    black = min(low for low, _ in ranges)
    white = max(high for _, high in ranges)
    if black == white:
        raise UserError(f"Every pixel of {train.origin} is {black}.")
    is_unit_range = black >= 0 and 0.5 <= white <= 1
    return dataclasses.replace(train, levels=(0.0, 1.0) if is_unit_range else (black, white))


def check_arrays(train: Collection, others: list[Collection]) -> None:
    """Refuses arrays whose channels come first, and floats whose scale differs from that of the training images."""
    for part in (train, *others):
        if isinstance(part, Arrays):
            _, height, width, channels = part.pixels.shape
            if height < min(width, channels) and (channels > 4 or channels == width):
                raise UserError(
                    f"{part.origin} has the shape {part.pixels.shape}. "
                    "Its channels must come last: transpose(0, 2, 3, 1)."
                )
    for part in others:
        if isinstance(train, Arrays) and len(train) and part.origin != train.origin:
            check_scale(part, _value_range(train), train.origin)


def check_scale(part: Collection, expected: Levels, expected_of: str) -> None:
    """Refuses floats that run from 0 to 255 beside others from 0 to 1, or from -1 to 1 beside others from 0."""
    if not isinstance(part, Arrays) or part.pixels.dtype == np.uint8 or not len(part):
        return
    found = _value_range(part)
    smaller_peak, larger_peak = sorted(max(-low, high) for low, high in (found, expected))
    (lowest, its_highest), (other_lowest, _) = sorted([found, expected])
    is_one_centred = lowest < -its_highest / 2 and other_lowest >= 0
    if is_one_centred or 0 < _MAX_SCALE_RATIO * smaller_peak < larger_peak:
        raise UserError(
            f"The values of {part.origin} run from {found[0]:g} to {found[1]:g}, and those of {expected_of} from "
            f"{expected[0]:g} to {expected[1]:g}. Scale both alike."
        )


def _value_range(part: Arrays) -> Levels:
    return float(part.pixels.min()), float(part.pixels.max())
