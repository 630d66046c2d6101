"""Data sets of TensorFlow Datasets. TFDS downloads and prepares them; its shards are then read like any others."""

import contextlib
import logging
import sys

import filelock

from coaching_jax.data.collection import class_names
from coaching_jax.data.shards.collection import Shards, open_shards
from coaching_jax.data.shards.index import Folder
from coaching_jax.data.shards.layouts import find
from coaching_jax.support.errors import UserError, is_mistake
from coaching_jax.support.paths import cache_directory

logger = logging.getLogger(__name__)

INFO = "dataset_info.json"


def prepare(name: str, data_dir: str | None = None) -> str:
    """The folder of the prepared data set. Only TFDS's own directory, the default, is downloaded into."""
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


def open_prepared(folder: Folder, part: str, labeled: bool) -> Shards | None:
    import tensorflow_datasets as tfds

    info = tfds.builder_from_directory(folder.url).info
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(f"{folder.url} is stored as {info.file_format.value}. Prepare it with file_format='tfrecord'.")
    # ImageNet's "test" split has no labels.
    if part == "test" and (info.name.startswith("imagenet") or "test" not in info.splits):
        part = "validation"
    if part not in info.splits:
        return None
    if labeled and not isinstance(dict(info.features).get("label"), tfds.features.ClassLabel):
        raise UserError(f"The TFDS data set {info.name} has no class `label`, so it can only be data.unlabeled.")
    split = info.splits[part]
    shards = [find(folder, name, count) for name, count in zip(split.filenames, split.shard_lengths, strict=True)]
    return open_shards(folder, shards, class_names(info.features["label"].names) if labeled else ())
