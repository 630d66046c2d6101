"""Data sets of any size, for the benchmarks whose figures do not depend on what the images show."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from coaching_jax.data.formats.tfrecords import shard_name
from coaching_jax.data.shards.records import classic_record

SHARD_CLASSES = 10


def write_classes(root: Path, classes: int, images: int, seed: int = 0) -> Path:
    """Writes `images` JPEG files into class folders. Each image is its class's pattern plus noise."""
    patterns = np.random.default_rng(0).uniform(0, 160, (classes, 32, 32, 3))
    random = np.random.default_rng(seed + 1)
    for index in range(images):
        label = index % classes
        folder = root / f"class {label}"
        folder.mkdir(parents=True, exist_ok=True)
        pixels = patterns[label] + random.uniform(0, 95, patterns.shape[1:])
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.jpg")
    return root


def write_shards(folder: Path, jpegs: Sequence[bytes], shards: int, records_per_shard: int) -> list[Path]:
    """Writes TFRecord shards that are all alike, and repeats the images as often as it takes to fill one."""
    records = (classic_record(jpegs[n % len(jpegs)], n % SHARD_CLASSES, "") for n in range(records_per_shard))
    content = b"".join(records)
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / shard_name("train", number, shards) for number in range(shards)]
    for file in files:
        file.write_bytes(content)
    return files
