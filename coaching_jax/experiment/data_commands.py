"""`coaching data check` and `coaching data shard`."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from coaching_jax.data import locate
from coaching_jax.data.account import say_what_was_read
from coaching_jax.data.collection import NO_LABEL, Arrays, Collection, DamageCount, Encoded
from coaching_jax.data.label_formats import Columns
from coaching_jax.data.shards.writer import write_shards
from coaching_jax.data.table import ImageTable, measured_depth
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute

_MAX_LISTED = 100


def shard(location: str, output: str, num_shards: int | None, unlabeled: bool, columns: Columns) -> dict[str, Any]:
    found = locate.open_parts(location, 0 if unlabeled else 1000, columns)
    depth = measured_depth([found["train"]])
    parts = {}
    for part, collection in found.items():
        if not isinstance(collection, ImageTable):
            raise UserError(f"{location} is not folders of image files. Training reads it as it is.")
        table = collection if unlabeled else _without_unlabeled(collection)
        is_packed = part in ("train", "test") and len(table)
        say_what_was_read(f"As the {part} shards" if is_packed else "Not packed", table if is_packed else collection)
        if is_packed:
            parts[part] = dataclasses.replace(table, depth=depth)
    if "train" not in parts:
        raise UserError(f"No image in {location} has a label. Add --unlabeled.")
    target = epath.Path(absolute(output))
    manifest = write_shards(parts, target, num_shards)
    counts = {
        part: {"shards": len(shards), "images": sum(shard["records"] for shard in shards)}
        for part, shards in manifest["parts"].items()
    }
    return {"output": str(target), "classes": len(manifest["classes"]), **counts, "skipped": manifest["skipped"]}


def _without_unlabeled(table: ImageTable) -> ImageTable:
    return table.labeled_part(others_are="not reviewed").with_classes(table.classes)


def check(location: str, num_classes: int, unlabeled: bool, test: str | None, columns: Columns) -> dict[str, Any]:
    """Decodes every image. Two images are duplicates if their pixels are the same."""
    report = {}
    first_seen = dict[bytes, tuple[str, int]]()
    parts = locate.open_parts(location, 0 if unlabeled else num_classes, columns)
    parts |= {"test": locate.open_labeled(test, num_classes, columns)} if test else {}
    for part, collection in parts.items():
        say_what_was_read(part.capitalize(), collection)
    depth = measured_depth([parts["train"]])
    for part, collection in parts.items():
        damage = DamageCount(collection.origin, len(collection), stops=False)
        whole = np.zeros(len(collection), bool)
        twins = collections.defaultdict[str, list[tuple[int, int]]](list)
        for index, digest in _digests(dataclasses.replace(collection, depth=depth), damage):
            whole[index] = True
            first = first_seen.setdefault(digest, (part, index))
            if first != (part, index):
                twins[first[0]].append((index, first[1]))
        report[part] = {
            "images": int(whole.sum()),
            **_balance(collection, whole),
            "skipped": dict(collection.skipped),
            "damaged": damage.reasons,
            "duplicates": _named(twins[part], collection, collection),
        }
        if part != "train":
            report[part]["also_in_train"] = _named(twins["train"], collection, parts["train"])
    return report


def _named(pairs: list[tuple[int, int]], later: Collection, earlier: Collection) -> dict[str, Any]:
    return {"count": len(pairs), "first": [[later.name(a), earlier.name(b)] for a, b in pairs[:_MAX_LISTED]]}


def _digests(collection: Collection, damage: DamageCount) -> Iterator[tuple[int, bytes]]:
    def digest(pixels: np.ndarray) -> bytes:
        return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()[:12]

    if isinstance(collection, Arrays):
        return enumerate(map(digest, collection.pixels))
    assert isinstance(collection, Encoded)
    return collection.each(lambda image, _: digest(np.asarray(image)), np.arange(len(collection)), damage)


def _balance(collection: Collection, whole: np.ndarray) -> dict[str, Any]:
    if not collection.classes:
        return {}
    labels = collection.labels[whole]
    counts = np.bincount(labels[labels != NO_LABEL], minlength=len(collection.classes)).tolist()
    per_class = dict(zip(collection.classes, counts, strict=True))
    unlabeled = {"unlabeled": len(labels) - sum(counts)} if NO_LABEL in labels else {}
    return {"smallest_class": min(counts), "largest_class": max(counts), "per_class": per_class, **unlabeled}
