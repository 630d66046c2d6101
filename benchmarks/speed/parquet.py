"""The memory that opening Parquet files takes, and the speed of streaming them beside TFRecord shards.

    python -m benchmarks.speed.parquet --workdir=DIR [--toy]

It writes about 2 GB into DIR, and prints JSON. It needs Linux, and the extra `huggingface`.
"""

import contextlib
import io
import itertools
import json
import os
import statistics
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.support.arguments import make_parser
from benchmarks.support.made_up_data import SHARD_CLASSES, write_shards
from benchmarks.support.timing import separate_process
from coaching_jax.data.formats.tfrecords import shard_name
from coaching_jax.data.opening import open_source
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings

ROWS_PER_FILE = 50_000
ROWS_PER_GROUP = 100  # as on Hugging Face's hub


def made_up_photo(seed: int, size: tuple[int, int]) -> bytes:
    """Returns a JPEG that is smooth but for some noise. At 500x375 it is about as large as one of ImageNet's."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(30, 225, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    noisy = np.asarray(smooth) + random.normal(0, 12, (size[1], size[0], 3))
    content = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(content, "JPEG", quality=92)
    return content.getvalue()


def write_parquet(folder: Path, part: str, count: int, photos: list[bytes]) -> None:
    """Each record ends in its own number, which a decoder ignores, so that no two are the same."""
    import datasets

    schema = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(SHARD_CLASSES)}).arrow_schema
    folder.mkdir(parents=True, exist_ok=True)
    starts = range(0, count, ROWS_PER_FILE)
    for number, start in enumerate(starts):
        rows = range(start, min(count, start + ROWS_PER_FILE))
        images = [{"bytes": photos[row % len(photos)] + f"{part} {row}".encode()} for row in rows]
        table = pa.table({"image": images, "label": [row % SHARD_CLASSES for row in rows]}, schema)
        pq.write_table(table, folder / f"{shard_name(part, number, len(starts))}.parquet", ROWS_PER_GROUP)


def memory_mib(field: str) -> float:
    """Reads Linux's own figure: getrusage would report the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def measure_opening(folder: Path) -> dict[str, float]:
    """Opens the data as `train` does, which includes the split and the search for test images."""
    before = memory_mib("VmRSS")
    started = time.process_time()
    source = open_source(DataSettings(path=str(folder), num_labeled="10%"), inception=True)
    return {
        "records": source.summary.labeled + source.summary.unlabeled,
        "cpu_seconds": round(time.process_time() - started, 1),
        "peak_added_mib": round(memory_mib("VmHWM") - before),
    }


def stream(folder: Path, batch_size: int) -> Generator[object]:
    settings = DataSettings(path=str(folder), image_size=224, num_classes=SHARD_CLASSES)
    return open_source(settings, inception=True).feed(Sampler(0, batch_size, batch_size), 0)


def time_stream(batches: Iterator[object], batch_size: int, steps: int) -> tuple[float, float]:
    """Returns the images a second, and the milliseconds of CPU for each image."""
    for _ in itertools.islice(batches, steps // 3):  # past start-up, and past all that was fetched ahead
        pass
    started = time.perf_counter()
    cpu_started = time.process_time()
    for _ in itertools.islice(batches, steps):
        pass
    images = 2 * batch_size * steps
    return images / (time.perf_counter() - started), 1000 * (time.process_time() - cpu_started) / images


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--toy", action="store_true", help="a run of seconds, which only shows that this works")
    arguments = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = str(arguments.workdir / "cache")
    counts = (100,) if arguments.toy else (10_000, 1_000_000)
    num_photos = 20 if arguments.toy else 2500
    batch_size = 2 if arguments.toy else 64
    steps = 2 if arguments.toy else 24
    repeats = 1 if arguments.toy else 5

    report: dict[str, object] = {}
    tiny = [made_up_photo(seed, (16, 16)) for seed in range(100)]
    for count in counts:
        folder = arguments.workdir / f"{count}_records"
        write_parquet(folder, "train", count, tiny)
        write_parquet(folder, "test", count // 10, tiny)
        for name in ("first", "again"):
            with separate_process() as process:
                opening = process.submit(measure_opening, folder).result()
            report[f"open_{count}_{name}"] = opening | {"images_mib": round(count * len(tiny[0]) / 2**20)}

    photos = [made_up_photo(seed, (500, 375)) for seed in range(min(num_photos, 100))]
    folders = {name: arguments.workdir / name for name in ("parquet", "tfrecords")}
    write_parquet(folders["parquet"], "train", num_photos, photos)
    write_shards(folders["tfrecords"], photos, 1, num_photos)
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in folders}
    for _, name in itertools.product(range(repeats), folders):  # in turns, so that both meet the same load
        with contextlib.closing(stream(folders[name], batch_size)) as batches:
            timings[name].append(time_stream(batches, batch_size, steps))
    for name, pairs in timings.items():
        rate, cpu_ms = map(statistics.median, zip(*pairs, strict=True))
        report[f"stream_{name}"] = {"images_per_second": round(rate), "cpu_ms_per_image": round(cpu_ms, 2)}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
