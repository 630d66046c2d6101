"""Times the streamed input beside a bare tf.data pipeline, and a resumed run's first batch as the data set grows.

    python -m benchmarks.speed.pipeline PHOTOS --workdir=DIR

PHOTOS is a folder of JPEG photos, which are repeated to fill the shards in DIR.
"""

import io
import itertools
import json
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks.support.arguments import make_parser
from benchmarks.support.made_up_data import SHARD_CLASSES, write_shards
from benchmarks.support.timing import separate_process, take_turns
from coaching_jax.data.folders import list_images
from coaching_jax.data.opening import open_source
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.tf import tf

SIZE = 224
BATCH = 128  # a host's share is a batch of labeled images and one of unlabeled images
RECORDS_PER_SHARD = 1250
ROUNDS = 5
RESUMES = ((100, 0), (1000, 0), (1000, 400_000))  # the number of shards, and the step to resume from


def ours(folder: Path, first_step: int = 0) -> Iterator[object]:
    settings = DataSettings(path=str(folder), image_size=SIZE, num_classes=SHARD_CLASSES, split="ordered")
    return open_source(settings, inception=True).feed(Sampler(0, BATCH, BATCH), first_step)


def bare(folder: Path) -> Iterator[object]:
    """Reads the shards in sequence. It does not shuffle, cannot resume, and fails on a damaged image."""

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


def measure_resume(folder: Path, step: int) -> dict[str, object]:
    started = time.perf_counter()
    batches = ours(folder, step)
    next(batches)
    seconds = time.perf_counter() - started
    for _ in itertools.islice(batches, 50):
        pass
    # getrusage would report the parent's peak.
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return {"shards": folder.name, "step": step, "first_batch_s": round(seconds, 2), "peak_mib": peak_kib // 1024}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    arguments = parser.parse_args()
    compare_rates(arguments.photos, arguments.workdir / "photos")
    compare_resumes(arguments.workdir)


def compare_rates(photos: Path, folder: Path) -> None:
    images = list_images(photos)
    write_shards(folder, images.read(range(min(len(images), RECORDS_PER_SHARD))), 8, RECORDS_PER_SHARD)
    arms = {"ours": lambda: images_per_second(ours(folder)), "bare": lambda: images_per_second(bare(folder))}
    rates = take_turns(arms, ROUNDS)
    rates["ratio"] = [own / other for own, other in zip(rates["ours"], rates["bare"], strict=True)]
    summaries = (statistics.median, min, max)
    figures = {name: [round(summary(values), 2) for summary in summaries] for name, values in rates.items()}
    print(json.dumps({"cores": os.cpu_count(), "median_min_max": figures}), flush=True)


def compare_resumes(workdir: Path) -> None:
    # The images are tiny, so that a million records fit on a disk and decoding hides no other cost.
    tiny = io.BytesIO()
    Image.new("RGB", (16, 16)).save(tiny, "JPEG")
    for shards, step in RESUMES:
        folder = workdir / f"{shards * RECORDS_PER_SHARD}_records"
        write_shards(folder, [tiny.getvalue()], shards, RECORDS_PER_SHARD)
        ours(folder)  # this indexes the shards, as the first run would have
        with separate_process() as process:
            print(json.dumps(process.submit(measure_resume, folder, step).result()), flush=True)


if __name__ == "__main__":
    main()
