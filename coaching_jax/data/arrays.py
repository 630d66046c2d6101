"""A data set that is given as arrays: in Python, in an .npz file, or by a function of the user's own."""

import dataclasses
import inspect
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from coaching_jax.data.collection import NO_LABEL, Arrays, Collection, number_classes
from coaching_jax.data.table import ImageTable
from coaching_jax.support import import_paths
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.paths import local_copy

Data = Mapping[str, Any] | tuple[Any, Any]  # with KEYS, or just the images and their labels

_PARTS = {"train": "", "validation": "validation_", "test": "test_"}  # and the start of their keys
KEYS = (*(start + key for start in _PARTS.values() for key in ("images", "labels")), "unlabeled", "classes")
_OTHER_NAMES = {
    # Keras's.
    "x_train": "images",
    "y_train": "labels",
    "x_test": "test_images",
    "y_test": "test_labels",
    # What people write beside `test_images`.
    "train_images": "images",
    "train_labels": "labels",
    "val_images": "validation_images",
    "val_labels": "validation_labels",
}


def is_npz(location: str) -> bool:
    return location.lower().endswith(".npz")


def read_npz(file: str, labeled: bool = True) -> dict[str, Collection]:
    """Unless it is read as `labeled`, all its training images are the part "unlabeled"."""
    try:
        with local_copy(file) as local, np.load(local, allow_pickle=False) as archive:
            data = dict(archive)
    except FileNotFoundError:
        raise UserError(f"{file} does not exist.") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} is no whole .npz file of plain arrays, as numpy.savez writes: {error}") from error
    given = _with_our_keys(data, file)
    if not labeled:
        given.pop("labels", None)
    return as_parts(given, file)


def call_source(name: str, path: str) -> dict[str, Collection]:
    """`name` is the import path of a function that gives Data. If it takes an argument, that is `data.path`."""
    function, arguments = import_paths.resolve(name)
    if not callable(function):
        raise UserError(f"data.name={name} must be a function, and is a {type(function).__name__}.")
    positional = [path] if path else []
    try:
        inspect.signature(function).bind(*positional, **arguments)
    except TypeError as error:
        raise UserError(f"data.name={name} is called with data.path if that is set, else without: {error}.") from None
    return as_parts(function(*positional, **arguments), name)


def as_parts(data: Data, origin: str) -> dict[str, Collection]:
    """Those of "train", "unlabeled", "validation" and "test" that have any images."""
    given = _with_our_keys(data, origin)
    parts: dict[str, Collection] = {}
    unlabeled = [_as_images(given["unlabeled"], f"`unlabeled` of {origin}")] if "unlabeled" in given else []
    for part, start in _PARTS.items():
        if f"{start}images" not in given:
            continue
        pixels = _as_images(given[f"{start}images"], f"`{start}images` of {origin}")
        names = _class_names(given.get(f"{start}labels"), len(pixels), given.get("classes"), f"`{start}labels`")
        known = np.array([name is not None for name in names], bool)
        if part == "train":
            unlabeled.insert(0, pixels[~known])
        elif not known.all():
            raise UserError(f"Each of the `{start}images` of {origin} needs its label in `{start}labels`.")
        if known.any():
            parts[part] = _collection(origin, pixels[known], [name for name in names if name is not None])
    unlabeled = [pixels for pixels in unlabeled if len(pixels)]
    if len({(pixels.shape[1:], pixels.dtype) for pixels in unlabeled}) > 1:
        raise UserError(f"`images` and `unlabeled` of {origin} differ in their size or their type.")
    if unlabeled:
        pixels = np.concatenate(unlabeled)
        parts["unlabeled"] = _collection(origin, pixels, [None] * len(pixels))
    return _with_levels(parts)


def _with_our_keys(data: Data, origin: str) -> dict[str, Any]:
    if isinstance(data, tuple | list) and len(data) == 2:
        return {"images": data[0], "labels": data[1]}
    if not isinstance(data, Mapping):
        raise UserError(f"{origin} must be a pair of images and labels, or a dict with keys among: {', '.join(KEYS)}.")
    given = {_OTHER_NAMES.get(key, key): value for key, value in data.items()}
    if len(given) < len(data):
        raise UserError(f"{origin} has one of its arrays twice, under two names: {', '.join(data)}.")
    for key in given:
        if key not in KEYS:
            raise unknown(f"array in {origin}", str(key), KEYS)
        if key.endswith("labels") and key.replace("labels", "images") not in given:
            raise UserError(f"{origin} has `{key}` and no `{key.replace('labels', 'images')}`.")
    return given


def _as_images(given: Any, what: str) -> np.ndarray:
    """Paths, or pixels of shape (count, height, width, channels) that are uint8 or float32."""
    try:
        array = np.asarray(given)
    except ValueError:
        raise UserError(f"{what} must all have one size. Images of many sizes can be given as paths.") from None
    if array.ndim == 1 and all(isinstance(item, str | os.PathLike) for item in array):
        return array.astype(object)
    if array.dtype.kind not in "buif" or array.ndim not in (3, 4) or 0 in array.shape[1:]:
        raise UserError(
            f"{what} must be numbers of shape (count, height, width[, channels]), not {array.dtype}{array.shape}. "
            "For feature vectors, use coaching_jax.sklearn.CoachingClassifier."
        )
    if array.ndim == 3:
        array = array[..., None]
    _, height, width, channels = array.shape
    if width == channels > height:
        raise UserError(f"{what} has the shape {array.shape}. Its channels must come last: transpose(0, 2, 3, 1).")
    if array.dtype.kind in "ui" and (not array.size or 0 <= array.min() <= array.max() <= 255):
        return array.astype(np.uint8, copy=False)
    array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise UserError(f"{what} holds a NaN or an infinity.")
    return array


def _class_names(labels: Any, count: int, classes: Any, what: str) -> list[str | None]:
    """None where the label is -1, NaN or blank. `classes` names labels that are numbers."""
    if labels is None:
        return [None] * count
    array = np.asarray(labels)
    if array.shape not in ((count,), (count, 1)):
        raise UserError(
            f"{what} must hold one class for each of the {count:,} images, and has the shape {array.shape}."
        )
    names = [_class_name(label, what) for label in array.ravel().tolist()]
    if classes is None:
        return names
    name_of: dict[str | None, str | None] = {str(number): str(name) for number, name in enumerate(classes)}
    strays = set(names) - {None, *name_of}
    if strays:
        raise UserError(f"{what} holds {strays.pop()}, which is no index into the {len(classes)} `classes`.")
    return [name_of.get(name) for name in names]


def _class_name(label: Any, what: str) -> str | None:
    if label is None or label != label or label in (NO_LABEL, str(NO_LABEL), ""):
        return None
    if isinstance(label, float):
        if not label.is_integer():
            raise UserError(f"{what} holds {label}, and a class is a whole number or a name.")
        return str(int(label))
    return label.decode() if isinstance(label, bytes) else str(label)


def _collection(origin: str, pixels: np.ndarray, names: list[Any]) -> Collection:
    if pixels.dtype == object:
        return ImageTable.of_list(origin, pixels.tolist(), names)
    classes, labels = number_classes(names)
    return Arrays(origin=origin, classes=classes, labels=labels, pixels=pixels)


def _with_levels(parts: dict[str, Collection]) -> dict[str, Collection]:
    """Floats from 0 to 1 are taken as they are. In any others, the lowest value is black and the highest white."""
    train = parts.get("train")
    if not isinstance(train, Arrays) or train.pixels.dtype == np.uint8:
        return parts
    learned_from = [part.pixels for part in (train, parts.get("unlabeled")) if isinstance(part, Arrays)]
    black = min(float(pixels.min()) for pixels in learned_from)
    white = max(float(pixels.max()) for pixels in learned_from)
    if black == white:
        raise UserError(f"Every pixel of {train.origin} is {black}.")
    is_unit_range = black >= 0 and 0.5 <= white <= 1
    return parts | {"train": dataclasses.replace(train, levels=(0.0, 1.0) if is_unit_range else (black, white))}
