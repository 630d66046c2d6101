"""Packs images into shards of ImageNet's classic form, with a manifest of classes, sizes and counts."""

import collections
import hashlib
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from PIL import ExifTags, Image
from tqdm import tqdm

from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.formats.tfrecords import MANIFEST, MANIFEST_VERSION, shard_name
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, VALIDATION
from coaching_jax.data.shards.records import classic_record, example_type, scan_tfrecord
from coaching_jax.data.splits import proportional_order
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json, write_json
from coaching_jax.support.paths import write_whole

IMAGES_PER_SHARD = 1252  # ImageNet's training images make 1,024 shards of this size
MAX_SHORTER_SIDE = 1024  # larger photos are scaled down: training would spend its time decoding them
# In the classic form, the files called "validation" are what papers test on. The manifest has the parts' true names.
_PREFIXES = {TRAIN: "train", VALIDATION: "dev", TEST: "validation", UNLABELED: "unlabeled"}


def write_shards(parts: Mapping[str, ImageTable], output: epath.Path, num_shards: int | None) -> dict[str, Any]:
    """Writes every part and returns the manifest. Run again, it carries on from the shards that are there."""
    train = parts[TRAIN]
    if num_shards and num_shards > len(train):
        raise UserError(f"--shards={num_shards} is more than the {len(train):,} images in {train.origin}.")
    totals = {part: math.ceil(len(files) / IMAGES_PER_SHARD) for part, files in parts.items()}
    totals[TRAIN] = num_shards or totals[TRAIN]
    plan = [
        [part, totals[part], files.classes, list(files.paths), files.labels.tolist()] for part, files in parts.items()
    ]
    manifest: dict[str, Any] = {
        "format_version": MANIFEST_VERSION,
        "complete": False,
        "source": hashlib.sha256(json.dumps(plan).encode()).hexdigest(),
        "classes": list(train.classes),
        "depth": train.depth.to_stored(),
    }
    example_type()  # imports TFDS before any thread starts
    _claim(output, manifest)
    manifest["parts"] = {part: _write_part(files, output, part, totals[part]) for part, files in parts.items()}
    written = sum(shard["records"] for shards in manifest["parts"].values() for shard in shards)
    damaged = collections.Counter(damaged=sum(map(len, parts.values())) - written)
    manifest |= {"complete": True, "skipped": dict(sum((files.skipped for files in parts.values()), damaged))}
    write_json(output / MANIFEST, manifest)
    return manifest


def _claim(output: epath.Path, manifest: dict[str, Any]) -> None:
    """Refuses a folder that holds anything but these shards, finished or not."""
    if (output / MANIFEST).exists():
        if read_json(output / MANIFEST).get("source") != manifest["source"]:
            raise UserError(
                f"{output} holds shards of other images, or another number of them. Choose another --output."
            )
        return
    if output.exists() and any(not path.name.startswith(".") for path in output.iterdir()):
        raise UserError(f"{output} is not empty. Choose another --output.")
    output.mkdir(parents=True, exist_ok=True)
    write_json(output / MANIFEST, manifest, is_new=True)


def _write_part(files: ImageTable, output: epath.Path, part: str, total: int) -> list[dict[str, Any]]:
    # Shuffled so that the first and the last shards, which an ordered split takes, have every class in proportion.
    order = proportional_order(files.labels + 1, np.random.RandomState(0))
    damage = DamageCount(files.origin, len(files))
    entries = []
    for number, indices in enumerate(tqdm(np.array_split(order, total), desc=part, unit="shard", disable=None)):
        path = output / shard_name(_PREFIXES[part], number, total)
        if path.exists():
            content = path.read_bytes()
        else:
            jpegs = files.each(_plain_jpeg, indices, damage)
            content = b"".join(classic_record(jpeg, int(files.labels[i]), files.paths[i]) for i, jpeg in jpegs)
            write_whole(path, content)
        records = sum(1 for _ in scan_tfrecord(io.BytesIO(content)))
        entries.append({"name": path.name, "records": records, "bytes": len(content)})
    return entries


def _plain_jpeg(image: Image.Image, content: bytes) -> bytes:
    """Returns the file itself if any decoder reads it as we do, or else the decoded image as a new JPEG."""
    scale = MAX_SHORTER_SIDE / min(image.size)
    if scale >= 1 and not image.info["was_deep"]:
        stored = Image.open(io.BytesIO(content))
        upright = stored.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if stored.format == "JPEG" and stored.mode in ("RGB", "L") and upright:
            return content
    if scale < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()
