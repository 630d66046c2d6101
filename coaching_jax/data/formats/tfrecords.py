"""TFRecord shards in ImageNet's classic form, and those of `coaching data shard`, which adds a manifest."""

import dataclasses
import functools
import re
from typing import Any

import numpy as np

from coaching_jax.data.collection import numbered
from coaching_jax.data.depth import Depth
from coaching_jax.data.location import Location
from coaching_jax.data.parts import UNLABELED, DataSet, ReadOptions
from coaching_jax.data.shards.collection import Shards, open_shards
from coaching_jax.data.shards.index import find_shard
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_stored

MANIFEST = "shards.json"
MANIFEST_VERSION = 1
_SHARD_NAME = re.compile(r"(?P<prefix>\w+)-\d+-of-(?P<total>\d+)")


def shard_name(prefix: str, number: int, total: int) -> str:
    return f"{prefix}-{number:05d}-of-{total:05d}"


def matches(location: Location) -> bool:
    return MANIFEST in location.names or any(_SHARD_NAME.fullmatch(name) for name in location.names)


def read(location: Location, options: ReadOptions) -> DataSet:
    if MANIFEST in location.names:
        return _read_with_manifest(location, options)
    totals: dict[str, set[int]] = {}
    for match in filter(None, map(_SHARD_NAME.fullmatch, sorted(location.names))):
        totals.setdefault(match["prefix"], set()).add(int(match["total"]))
    classes = () if options.given_as == UNLABELED else numbered(options.num_classes)
    readers = {prefix: functools.partial(_read_classic, location, prefix, totals[prefix], classes) for prefix in totals}
    return DataSet.of(location.url, readers).with_validation_as_test(options, is_imagenet=True)


def _read_classic(location: Location, prefix: str, totals: set[int], classes: tuple[str, ...]) -> Shards:
    if len(totals) > 1:
        raise UserError(f"{location.url} mixes sets of {' and '.join(map(str, sorted(totals)))} shards.")
    (total,) = totals
    shards = [find_shard(location, shard_name(prefix, number, total)) for number in range(total)]
    collection = open_shards(location, shards, classes, first_label=1)

    # A file that is cut between two records looks whole. But the converters fill every shard alike, save the last.
    counts = np.bincount(collection.index["shard"], minlength=total)
    usual = np.median(counts)
    short = np.flatnonzero(counts[:-1] < usual - 1)
    if len(short) and np.mean(abs(counts - usual) <= 1) >= 2 / 3:
        name = location.join(shards[short[0]].name)
        raise UserError(f"The shard {name} is cut: it has {counts[short[0]]:,} records, and the others {usual:,.0f}.")
    return collection


def _read_with_manifest(location: Location, options: ReadOptions) -> DataSet:
    manifest = read_stored(location.join(MANIFEST), MANIFEST_VERSION)
    if not manifest["complete"]:
        raise UserError(f"`coaching data shard` has not finished {location.url}. Run it again.")
    classes = () if options.given_as == UNLABELED else tuple(manifest["classes"])
    if not classes and options.given_as != UNLABELED:
        raise UserError(f"The shards in {location.url} have no labels, so they belong in data.unlabeled.")

    def read_part(entries: list[dict[str, Any]]) -> Shards:
        shards = [find_shard(location, entry["name"], entry["records"]) for entry in entries]
        for shard, entry in zip(shards, entries, strict=True):
            if shard.size != entry["bytes"]:
                state = "cut or changed" if shard.size else "empty"
                name = location.join(shard.name)
                raise UserError(f"The shard {name} is {state}: {shard.size:,} bytes of {entry['bytes']:,}.")
        collection = open_shards(location, shards, classes, first_label=1)
        return dataclasses.replace(collection, depth=Depth.of_stored(manifest.get("depth")), has_checked_labels=True)

    readers = {part: functools.partial(read_part, entries) for part, entries in manifest["parts"].items()}
    return DataSet.of(location.url, readers)
