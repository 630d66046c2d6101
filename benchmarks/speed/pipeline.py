"""The streamed input against a bare tf.data pipeline, and what resuming costs as the data set and the step grow.

    python -m benchmarks.speed.pipeline PHOTOS --workdir=DIR

PHOTOS is a folder of JPEG photos, which are repeated to fill the shards in DIR.
"""

import argparse
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from coaching_jax.data.folders import list_images
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.shards.layouts import classic_name
from coaching_jax.data.shards.records import classic_record
from coaching_jax.data.sources import open_source
from coaching_jax.data.tf import tf

SIZE, BATCH, CLASSES = 224, 128, 10  # a host's share is a batch of labeled images and one of unlabeled images


def write_shards(folder: Path, jpegs: list[bytes], shards: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    content = b"".join(classic_record(jpegs[n % len(jpegs)], n % CLASSES, "") for n in range(1250))
    for number in range(shards):
        if not (path := folder / classic_name("train", number, shards)).exists():
            path.write_bytes(content)
    return folder


def ours(folder: Path, first_step: int = 0) -> Iterator[object]:
    settings = DataSettings(path=str(folder), image_size=SIZE, num_classes=CLASSES, split="ordered")
    return open_source(settings, inception=True).feed(Sampler(0, BATCH, BATCH), first_step)


def bare(folder: Path) -> Iterator[object]:
    """Reads the shards in sequence, with no shuffle, no way to resume and no answer to a damaged image."""

    def crop(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        keys = {"image/encoded": tf.string, "image/class/label": tf.int64}
        example = tf.io.parse_single_example(
            record, {key: tf.io.FixedLenFeature([], kind) for key, kind in keys.items()}
        )
        jpeg = example["image/encoded"]
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(jpeg),
            tf.zeros((1, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(jpeg, tf.concat([corner[:2], extent[:2]], 0), channels=3)
        return tf.cast(tf.image.resize(image, (SIZE, SIZE)), tf.uint8), example["image/class/label"]

    records = tf.data.TFRecordDataset([str(path) for path in sorted(folder.glob("train-*"))]).repeat()
    return iter(records.map(crop, num_parallel_calls=tf.data.AUTOTUNE).batch(2 * BATCH).prefetch(2))


def images_per_second(batches: Iterator[object], count: int = 20) -> float:
    for _ in itertools.islice(batches, 8):  # past start-up, and past all that was fetched ahead
        pass
    started = time.perf_counter()
    for _ in itertools.islice(batches, count):
        pass
    return count * 2 * BATCH / (time.perf_counter() - started)


def measure_resume(folder: Path, step: int) -> None:
    started = time.perf_counter()
    batches = ours(folder, step)
    next(batches)
    seconds = time.perf_counter() - started
    for _ in itertools.islice(batches, 50):
        pass
    # Linux's own figure: getrusage would report the parent's peak.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(json.dumps({"shards": folder.name, "step": step, "first_batch_s": round(seconds, 2), "peak_mib": peak >> 10}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--resume-at", type=int, help=argparse.SUPPRESS)  # one measurement, in a process of its own
    arguments = parser.parse_args()
    if arguments.resume_at is not None:
        return measure_resume(arguments.workdir, arguments.resume_at)

    photos = list_images(arguments.photos)
    folder = write_shards(arguments.workdir / "photos", photos.read(range(min(len(photos), 1250))), shards=8)
    rates = [(images_per_second(ours(folder)), images_per_second(bare(folder))) for _ in range(5)]
    columns = {"ours": [a for a, _ in rates], "bare": [b for _, b in rates], "ratio": [a / b for a, b in rates]}
    medians = {name: [round(f(v), 2) for f in (statistics.median, min, max)] for name, v in columns.items()}
    print(json.dumps({"cores": os.cpu_count(), "median_min_max": medians}), flush=True)

    # Tiny images, so that a million records fit on a disk, and so that decoding hides nothing.
    Image.new("RGB", (16, 16)).save(tiny := io.BytesIO(), "JPEG")
    for shards, step in ((100, 0), (1000, 0), (1000, 400_000)):
        folder = write_shards(arguments.workdir / f"{shards * 1250}_records", [tiny.getvalue()], shards)
        ours(folder)  # indexes them, as a first run does
        subprocess.run(
            [sys.executable, "-m", __spec__.name, ".", f"--workdir={folder}", f"--resume-at={step}"], check=True
        )


if __name__ == "__main__":
    main()
