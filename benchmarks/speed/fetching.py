"""Records a second that a host can fetch, without decoding them. A v5e host needs 22,000.

    unshare -n sh -c 'ip link set lo up && python -m benchmarks.speed.fetching PHOTOS --workdir=DIR'

PHOTOS is a folder of JPEG photos, which are repeated to fill the shards in DIR. They are read from the disk's cache,
and from a storage emulator with 30 ms added to each request. The emulator reads a whole object for any range of it, so
the proxy that adds the delay keeps what it was sent. It shares the machine's cores, which a bucket would not.

`python_limit` is the records for each second of CPU that Python's threads took. They share one lock, so more cores
help only with the part that they spend outside it. `cores_for_22000` counts all the threads of the fetching process.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import aiohttp
import aiohttp.web
import fsspec

from benchmarks.support.timing import hardware

EMULATOR_PORT, PROXY_PORT = 9023, 9024
DELAY = 0.03
NEEDED = 22_000
BATCH = 128  # a host's share is a batch of labeled images and one of unlabeled images
SHARDS, RECORDS_PER_SHARD, CLASSES = 32, 160, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    arguments = parser.parse_args()
    os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{PROXY_PORT}"
    os.environ["FSSPEC_GCS_TOKEN"] = "anon"
    os.environ["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = "made-up"
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

    files = write_shards(arguments.photos, arguments.workdir)
    report = {"hardware": hardware(), "bytes_a_record": files[0].stat().st_size // RECORDS_PER_SHARD}
    print(json.dumps(report), flush=True)
    print(json.dumps({"from": "disk", **measure(str(arguments.workdir))}), flush=True)

    words = ["--host=127.0.0.1", f"--port={EMULATOR_PORT}", "--in-memory", "--default-bucket=bucket", "--quiet"]
    with subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", "start", *words]) as emulator:
        try:
            multiprocessing.get_context("spawn").Process(target=serve_with_delay, daemon=True).start()
            time.sleep(3)
            direct = fsspec.filesystem("gs", token="anon", endpoint_url=f"http://127.0.0.1:{EMULATOR_PORT}")
            for file in files:
                direct.pipe_file(f"bucket/shards/{file.name}", file.read_bytes(), chunksize=2**30)
            print(json.dumps({"from": "emulator", **measure("gs://bucket/shards")}), flush=True)
        finally:
            emulator.kill()


def write_shards(photos: Path, folder: Path) -> list[Path]:
    from coaching_jax.data.shards.layouts import classic_name
    from coaching_jax.data.shards.records import classic_record

    jpegs = itertools.cycle(file.read_bytes() for file in sorted(photos.rglob("*.[jJ][pP]*[gG]")))
    content = b"".join(classic_record(next(jpegs), number % CLASSES, "") for number in range(RECORDS_PER_SHARD))
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / classic_name("train", number, SHARDS) for number in range(SHARDS)]
    for file in files:
        file.write_bytes(content)
    return files


def measure(path: str, rounds: int = 5, steps: int = 60) -> dict[str, object]:
    from coaching_jax.data.sampling import Sampler
    from coaching_jax.data.settings import DataSettings
    from coaching_jax.data.sources import open_source

    source = open_source(DataSettings(path=path, num_classes=CLASSES, split="ordered"), inception=True)
    batches = source.fetch(Sampler(0, BATCH, BATCH), 0)
    records = steps * 2 * BATCH
    figures = []
    for _ in range(1 + rounds):  # the first fills the caches
        before = (time.perf_counter(), python_seconds(), time.process_time())
        for _ in itertools.islice(batches, steps):
            pass
        wall = time.perf_counter() - before[0]
        in_python = python_seconds() - before[1]
        in_all = time.process_time() - before[2]
        figures.append((records / wall, records / in_python, NEEDED * in_all / records))
    batches.close()
    rates, limits, cores = zip(*figures[1:], strict=True)
    return {
        "records_per_second": [round(summary(rates)) for summary in (statistics.median, min, max)],
        "python_limit": round(statistics.median(limits)),
        "cores_for_22000": round(statistics.median(cores), 1),
    }


def python_seconds() -> float:
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threading.enumerate())


def serve_with_delay() -> None:
    kept: dict[str, memoryview] = {}

    async def from_emulator(request: aiohttp.web.RequestedSettings) -> tuple[int, bytes]:
        url = f"http://127.0.0.1:{EMULATOR_PORT}{request.raw_path}"
        headers = {"Content-Type": request.headers.get("Content-Type", "")}
        async with aiohttp.request(request.method, url, headers=headers, data=await request.read()) as reply:
            return reply.status, await reply.read()

    async def answer(request: aiohttp.web.RequestedSettings) -> aiohttp.web.Response:
        await asyncio.sleep(DELAY)
        if "Range" not in request.headers:
            status, content = await from_emulator(request)
            return aiohttp.web.Response(status=status, body=content, content_type="application/json")
        name = request.path.rpartition("/")[2]
        if name not in kept:
            kept[name] = memoryview((await from_emulator(request))[1])
        start, stop, _ = request.http_range.indices(len(kept[name]))
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{len(kept[name])}", "x-goog-generation": "1"}
        return aiohttp.web.Response(status=206, headers=headers, body=kept[name][start:stop])

    application = aiohttp.web.Application(client_max_size=2**30)
    application.router.add_route("*", "/{path:.*}", answer)
    aiohttp.web.run_app(application, host="127.0.0.1", port=PROXY_PORT, backlog=1024, access_log=None, print=None)


if __name__ == "__main__":
    main()
