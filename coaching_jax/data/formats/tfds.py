"""Data sets of TensorFlow Datasets. TFDS downloads and prepares them; its shards are then read like any others."""

import contextlib
import functools
import logging
import sys

import filelock

from coaching_jax.data.labels import without_wordnet_ids
from coaching_jax.data.location import Location
from coaching_jax.data.parts import UNLABELED, DataSet, ReadOptions
from coaching_jax.data.shards.collection import Shards, open_shards
from coaching_jax.data.shards.index import find_shard
from coaching_jax.support.errors import UserError, is_mistake
from coaching_jax.support.paths import cache_directory

logger = logging.getLogger(__name__)


def matches(location: Location) -> bool:
    return "dataset_info.json" in location.names and "state.json" not in location.names  # that is Hugging Face's


def read(location: Location, options: ReadOptions) -> DataSet:
    import tensorflow_datasets as tfds

    info = tfds.builder_from_directory(location.url).info
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        stored_as = info.file_format.value
        raise UserError(f"{location.url} is stored as {stored_as}. Prepare it with file_format='tfrecord'.")
    classes: tuple[str, ...] = ()
    if options.given_as != UNLABELED:
        label = dict(info.features).get("label")
        if not isinstance(label, tfds.features.ClassLabel):
            raise UserError(f"The TFDS data set {info.name} has no class `label`, so it can only be data.unlabeled.")
        classes = without_wordnet_ids(label.names)

    def read_split(name: str) -> Shards:
        files = zip(info.splits[name].filenames, info.splits[name].shard_lengths, strict=True)
        return open_shards(location, [find_shard(location, file, count) for file, count in files], classes)

    dataset = DataSet.of(location.url, {str(name): functools.partial(read_split, name) for name in info.splits})
    return dataset.with_validation_as_test(options, is_imagenet=info.name.startswith("imagenet"))


def prepare(name: str, data_dir: str | None = None) -> str:
    """Returns the folder of the prepared data set. It downloads only into TFDS's own directory, the default."""
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name, data_dir=data_dir)
    except Exception as error:  # an unknown name, config or version: each has its own kind
        lines = str(error).strip().splitlines()
        hint = next((line for line in lines if line.startswith("Did you mean")), "")
        raise UserError(f"data.name={name} is neither 'digits' nor in TFDS: {lines[0]} {hint}".strip()) from error
    if not builder.is_prepared():
        if data_dir:
            raise UserError(f"{builder.data_dir} holds no prepared {name}.")
        logger.info("Preparing %s with TFDS in %s.", name, builder.data_dir)
        try:
            # The processes of one job take turns: the first prepares, and the others find it done.
            with filelock.FileLock(cache_directory("locks") / "tfds"), contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(file_format="tfrecord")
        except Exception as error:  # the network, a checksum, or files that must be fetched by hand
            is_outage = isinstance(error, tfds.download.DownloadError) or (
                isinstance(error, OSError) and not is_mistake(error)
            )
            message = f"TFDS could not prepare {name}. If you have its files, set data.path. {error}"
            raise (ConnectionError if is_outage else UserError)(message) from error
    return str(builder.data_dir)
