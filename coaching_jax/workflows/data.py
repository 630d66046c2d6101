"""`coaching data check` and `coaching data shard`."""

import collections
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from coaching_jax.data import locate
from coaching_jax.data.collection import Arrays, Collection, DamageCount, Encoded
from coaching_jax.data.shards.writer import write_shards
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute

_MAX_LISTED = 100


def shard(location: str, output: str, num_shards: int | None, unlabeled: bool) -> dict[str, Any]:
    parts = {}
    for part, collection in locate.open_parts(location, 0 if unlabeled else 1000).items():
        if not isinstance(collection, ImageTable):
            raise UserError(f"{location} is not folders of image files. Training reads it as it is.")
        parts[part] = collection
    target = epath.Path(absolute(output))
    manifest = write_shards(parts, target, num_shards)
    counts = {
        part: {"shards": len(shards), "images": sum(shard["records"] for shard in shards)}
        for part, shards in manifest["parts"].items()
    }
    return {"output": str(target), "classes": len(manifest["classes"]), **counts, "skipped": manifest["skipped"]}


def check(location: str, num_classes: int, unlabeled: bool, test: str | None = None) -> dict[str, Any]:
    """Decodes every image. Two images are duplicates if their pixels are the same."""
    report = {}
    first_seen = dict[bytes, tuple[str, int]]()
    parts = locate.open_parts(location, 0 if unlabeled else num_classes)
    parts |= {"test": locate.open_labeled(test, num_classes)} if test else {}
    for part, collection in parts.items():
        damage = DamageCount(collection.origin, len(collection), stops=False)
        whole = np.zeros(len(collection), bool)
        twins = collections.defaultdict[str, list[tuple[int, int]]](list)
        for index, digest in _digests(collection, damage):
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
    counts = np.bincount(collection.labels[whole], minlength=len(collection.classes)).tolist()
    per_class = dict(zip(collection.classes, counts, strict=True))
    return {"smallest_class": min(counts), "largest_class": max(counts), "per_class": per_class}
