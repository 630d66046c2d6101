"""Unlabeled WebDataset tars or TFRecords of any sizes, as img2dataset writes them."""

import json
import re

import numpy as np

from coaching_jax.data import folders
from coaching_jax.data.location import Location
from coaching_jax.data.parts import UNLABELED, DataSet, ReadOptions
from coaching_jax.data.shards.collection import Shards, open_shards
from coaching_jax.data.shards.index import find_shard
from coaching_jax.support.errors import UserError

_SHARD_NAME = re.compile(r"[^.].*\.(tar|tfrecords?)")
_STATS = "_stats.json"  # img2dataset writes each shard's count beside it


def matches(location: Location) -> bool:
    """A tar beside image files is just their archive."""
    has_shards = any(_SHARD_NAME.fullmatch(name) for name in location.names)
    return has_shards and (location.is_remote or not folders.has_images(location.path))


def read(location: Location, options: ReadOptions) -> DataSet:
    return DataSet.of(location.url, {UNLABELED: lambda: _read_shards(location)})


def _read_shards(location: Location) -> Shards:
    names = _expected_names(location)
    stats = {name: name.rpartition(".")[0] + _STATS for name in names}
    stats = {name: location.join(file) for name, file in stats.items() if file in location.names}
    contents = location.system.cat_ranges(list(stats.values()), None, None, on_error="raise") if stats else []
    counts = {name: json.loads(content).get("successes") for name, content in zip(stats, contents, strict=True)}
    collection = open_shards(location, [find_shard(location, name, counts.get(name)) for name in names])
    if not len(collection):
        raise UserError(f"No shard in {location.url} has an image.")
    empty = np.flatnonzero(np.bincount(collection.index["shard"], minlength=len(names)) == 0)
    return collection.with_warnings(*(f"{location.join(names[n])} has no images, and is passed over." for n in empty))


def _expected_names(location: Location) -> list[str]:
    """Returns the shards' names in order. Where they are numbered, any that is missing is among them."""
    names = sorted(name for name in location.names if _SHARD_NAME.fullmatch(name))
    stems = [name.rpartition(".")[0] for name in names]
    if not all(stem.isdecimal() for stem in stems):
        return names
    reported = [name.removesuffix(_STATS) for name in location.names if name.endswith(_STATS)]
    numbers = [int(stem) for stem in (*stems, *reported) if stem.isdecimal()]
    suffix = names[0].removeprefix(stems[0])
    return [f"{number:0{len(stems[0])}d}{suffix}" for number in range(min(numbers), max(numbers) + 1)]
