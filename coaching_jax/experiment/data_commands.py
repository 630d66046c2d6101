"""`coaching data check` and `coaching data shard`."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from coaching_jax.data.collection import Arrays, Collection, measured_depth
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.formats import open_dataset
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, VALIDATION, ReadOptions
from coaching_jax.data.roles import Inputs, Roles, assign_roles
from coaching_jax.data.separation import keep_apart_as_tables
from coaching_jax.data.settings import Columns
from coaching_jax.data.shards.writer import write_shards
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute

_MAX_LISTED = 100

_Image = tuple[Collection, int]  # a collection, and an index into it


def shard(location: str, output: str, num_shards: int | None, unlabeled: bool, columns: Columns) -> dict[str, Any]:
    """Packs every part that training would use, and returns the counts."""
    options = ReadOptions(columns, expects_parts=True)
    if unlabeled:
        inputs = Inputs(unlabeled=[location], test=_held_out_parts(location, options))
        roles = dataclasses.replace(keep_apart_as_tables(assign_roles(inputs, options)), test=())
    else:
        roles = keep_apart_as_tables(assign_roles(Inputs(labeled=[location]), options))
        if not len(roles.labeled[0]):
            raise UserError(f"No image in {location} has a label. Add --unlabeled.")
        roles = roles.with_training_classes()
    roles.log()
    depth = measured_depth([*roles.labeled, *roles.unlabeled])
    tables = {}
    for name, parts in _by_part(roles).items():
        members = [ImageTable.of_collection(part) for part in parts]
        table = members[0] if len(members) == 1 else ImageTable.joined(roles.pool_origin, members)
        if len(table):
            tables[name] = dataclasses.replace(table, depth=depth)

    target = epath.Path(absolute(output))
    manifest = write_shards(tables, target, num_shards)
    counts = {
        part: {"shards": len(shards), "images": sum(shard["records"] for shard in shards)}
        for part, shards in manifest["parts"].items()
    }
    return {"output": str(target), "classes": len(manifest["classes"]), **counts, "skipped": manifest["skipped"]}


def check(location: str, num_classes: int, unlabeled: bool, test: str | None, columns: Columns) -> dict[str, Any]:
    """Decodes every image, and reports on each part as it is stored. Images with the same pixels are duplicates."""
    options = ReadOptions(columns, num_classes, expects_parts=True)
    tests = [test] if test else []
    inputs = Inputs(unlabeled=[location], test=tests)
    if not unlabeled:
        dataset = open_dataset(location, options)
        if dataset.find(TRAIN) is None:  # such as shards of test images alone
            dataset = dataset.with_part_as(next(iter(dataset.parts)), TRAIN)
        inputs = Inputs(labeled=[dataset], test=tests)
    roles = assign_roles(inputs, options)
    roles.check_scales()
    if not unlabeled and not test and len(roles.labeled[0]):
        roles = roles.with_training_classes()
    roles.log()
    depth = measured_depth([*roles.labeled, *roles.unlabeled])

    report: dict[str, Any] = {}
    seen: dict[str, dict[bytes, _Image]] = {}  # for each part, the first image with each digest
    for name, parts in _by_part(roles.map(lambda part: dataclasses.replace(part, depth=depth))).items():
        report[name] = _check_part(parts, seen.setdefault(name, {}), {other: seen[other] for other in report})
    return report


def _held_out_parts(location: str, options: ReadOptions) -> list[Collection]:
    """Returns the labeled validation and test images of a data set. Once in a pool's shards, they cannot be told."""
    try:
        dataset = open_dataset(location, options)
        parts = [part.read() for part in map(dataset.find, (VALIDATION, TEST)) if part]
    except UserError:  # a pool may be any tree of folders
        return []
    return [part for part in parts if len(part.classes_present()) > 1]


def _by_part(roles: Roles) -> dict[str, Sequence[Collection]]:
    """Returns the parts that exist. Data without labels is stored and reported as "train"."""
    parts = {TRAIN: roles.labeled, UNLABELED: roles.unlabeled} if roles.labeled else {TRAIN: roles.unlabeled}
    return {name: found for name, found in (parts | {VALIDATION: roles.validation, TEST: roles.test}).items() if found}


def _check_part(
    parts: Sequence[Collection], seen: dict[bytes, _Image], earlier: dict[str, dict[bytes, _Image]]
) -> dict[str, Any]:
    """Returns the report on one part, and adds its images to `seen`."""
    damage = DamageCount(parts[0].origin, sum(map(len, parts)), stops=False)
    labels = []
    duplicates = []
    shared: dict[str, list[tuple[_Image, _Image]]] = {name: [] for name in earlier}
    for part in parts:
        for index, digest in _digests(part, damage):
            labels.append(part.labels[index])
            if digest in seen:
                duplicates.append(((part, index), seen[digest]))
            seen.setdefault(digest, (part, index))
            for name, images in earlier.items():
                if digest in images:
                    shared[name].append(((part, index), images[digest]))
    return {
        "images": len(labels),
        **_balance(parts[0].classes, np.array(labels, np.int64)),
        "skipped": dict(sum((part.skipped for part in parts), collections.Counter[str]())),
        "damaged": damage.reasons,
        "duplicates": _named(duplicates),
        **{f"also_in_{name}": _named(pairs) for name, pairs in shared.items()},
    }


def _named(pairs: list[tuple[_Image, _Image]]) -> dict[str, Any]:
    return {"count": len(pairs), "first": [[part.name(index) for part, index in pair] for pair in pairs[:_MAX_LISTED]]}


def _digests(collection: Collection, damage: DamageCount) -> Iterator[tuple[int, bytes]]:
    def digest(pixels: np.ndarray) -> bytes:
        return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()[:12]

    if isinstance(collection, Arrays):
        return enumerate(map(digest, collection.pixels))
    return collection.each(lambda image, _: digest(np.asarray(image)), np.arange(len(collection)), damage)


def _balance(classes: tuple[str, ...], labels: np.ndarray) -> dict[str, Any]:
    if not classes:
        return {}
    counts = np.bincount(labels, minlength=len(classes)).tolist()
    per_class = dict(zip(classes, counts, strict=True))
    return {"smallest_class": min(counts), "largest_class": max(counts), "per_class": per_class}
