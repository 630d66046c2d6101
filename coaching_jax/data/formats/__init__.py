"""A reader for each format of data.

To add a format, write a module here with these two functions, and list it in FORMATS. `svhn.py` is a short example.

    def matches(location: Location) -> bool: ...
    def read(location: Location, options: ReadOptions) -> DataSet: ...

A reader only names the parts that it finds. `roles.py` decides what they are used for, in every command.
"""

import os
from types import ModuleType
from typing import Any

from coaching_jax.data.collection import Collection
from coaching_jax.data.formats import (
    arrays,
    cifar,
    hugging_face,
    idx,
    image_folders,
    label_file,
    stl10,
    svhn,
    tfds,
    tfrecords,
    webdataset,
)
from coaching_jax.data.location import TFDS_PREFIX, Location, absolute_location, split_part
from coaching_jax.data.parts import TRAIN, UNLABELED, DataSet, ReadOptions
from coaching_jax.support.errors import UserError

# The first that matches is taken. The last two match any other local file and any other local folder.
FORMATS = (arrays, tfds, tfrecords, idx, cifar, stl10, svhn, hugging_face, webdataset, label_file, image_folders)
_SLOW_TO_OPEN = (hugging_face, tfds, tfrecords, webdataset)

# A path, `tfds:NAME` or either with `@PART`; arrays; a Hugging Face data set; or what a reader has given already.
Data = Any


def open_dataset(data: Data, options: ReadOptions, name: str = "data") -> DataSet:
    """Returns the parts of `data`, without reading their images. `name` is for data that has no path."""
    if isinstance(data, DataSet):
        return data
    if isinstance(data, Collection):
        return DataSet.of(data.origin, {options.given_as: lambda: data})
    if hugging_face.is_dataset(data):
        return hugging_face.read_object(data, name, options)
    if not isinstance(data, str | os.PathLike):
        return arrays.read_object(data, name, options)

    url, part = split_part(absolute_location(os.fspath(data)))
    location = Location(tfds.prepare(url.removeprefix(TFDS_PREFIX)) if url.startswith(TFDS_PREFIX) else url)
    dataset = detect(location).read(location, options)
    return dataset.with_part_as(part, options.given_as) if part else dataset


def detect(location: Location) -> ModuleType:
    """Returns the reader for the files that are there."""
    for reader in FORMATS:
        if reader.matches(location):
            return reader
    if location.is_remote:
        raise UserError(f"No shards in {location.url}. Images in a bucket must be shards: see `coaching data shard`.")
    raise UserError(f"{location.url} does not exist.")


def check_quickly(text: str, options: ReadOptions) -> None:
    """Raises what reading local data would raise, for a command that has yet to import JAX. Shards are not opened."""
    location = Location(split_part(absolute_location(text))[0])
    if location.is_remote or text.startswith(TFDS_PREFIX):
        return
    reader = detect(location)
    may_hold_many_datasets = options.given_as == TRAIN and TRAIN not in location.names  # data.name then chooses one
    is_any_folder = reader is image_folders and (may_hold_many_datasets or options.given_as == UNLABELED)
    if is_any_folder or reader in _SLOW_TO_OPEN:
        return
    dataset = open_dataset(text, options)
    part = dataset.find(options.given_as) or dataset.find(TRAIN)
    if part:
        part.read()
