"""Measures how many records a second a host can fetch, without decoding them. A v5e host needs 22,000.

    unshare -n sh -c 'ip link set lo up && python -m benchmarks.speed.fetching PHOTOS --workdir=DIR'

PHOTOS is a folder of JPEG photos, which are repeated to fill the shards in DIR. The shards are read from the disk's
cache. If the `systems` extra is installed, they are also read from a storage emulator, through a proxy that adds 30 ms
to each request. The emulator reads a whole object to serve any range of it, so the proxy caches the objects. Both use
this machine's cores, which a real bucket would not.

`python_limit` is the number of records for each CPU second of Python's threads. Those share the interpreter's lock, so
more cores help only with the time that they spend outside it. `cores_for_22000` counts all threads of the process.
"""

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

from benchmarks.support.arguments import make_parser
from benchmarks.support.hardware import hardware
from benchmarks.support.made_up_data import SHARD_CLASSES, write_shards
from benchmarks.support.timing import is_installed
from coaching_jax.data.opening import open_source
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings

EMULATOR_PORT = 9023
PROXY_PORT = 9024
DELAY = 0.03  # seconds
NEEDED = 22_000  # records a second
BATCH = 128  # a host's share is a batch of labeled images and one of unlabeled images
SHARDS = 32
RECORDS_PER_SHARD = 160
ROUNDS = 5
STEPS_PER_ROUND = 60


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    arguments = parser.parse_args()
    os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{PROXY_PORT}"
    os.environ["FSSPEC_GCS_TOKEN"] = "anon"
    os.environ["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = "made-up"
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

    photos = sorted(arguments.photos.rglob("*.[jJ][pP]*[gG]"))[:RECORDS_PER_SHARD]
    files = write_shards(arguments.workdir, [photo.read_bytes() for photo in photos], SHARDS, RECORDS_PER_SHARD)
    report = {"hardware": hardware(), "bytes_a_record": files[0].stat().st_size // RECORDS_PER_SHARD}
    print(json.dumps(report), flush=True)
    print(json.dumps({"from": "disk", **measure(str(arguments.workdir))}), flush=True)
    if is_installed("gcp_storage_emulator"):
        print(json.dumps({"from": "emulator", **measure_emulator(files)}), flush=True)
    else:
        print("The emulator is left out. To measure it: pip install -e '.[systems]'", file=sys.stderr)


def measure_emulator(files: list[Path]) -> dict[str, object]:
    words = ["--host=127.0.0.1", f"--port={EMULATOR_PORT}", "--in-memory", "--default-bucket=bucket", "--quiet"]
    with subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", "start", *words]) as emulator:
        try:
            multiprocessing.get_context("spawn").Process(target=serve_with_delay, daemon=True).start()
            time.sleep(3)
            direct = fsspec.filesystem("gs", token="anon", endpoint_url=f"http://127.0.0.1:{EMULATOR_PORT}")
            for file in files:
                direct.pipe_file(f"bucket/shards/{file.name}", file.read_bytes(), chunksize=2**30)
            return measure("gs://bucket/shards")
        finally:
            emulator.kill()


def measure(path: str) -> dict[str, object]:
    source = open_source(DataSettings(path=path, num_classes=SHARD_CLASSES, split="ordered"), inception=True)
    batches = source.fetch(Sampler(0, BATCH, BATCH), 0)
    records = STEPS_PER_ROUND * 2 * BATCH
    figures = []
    for _ in range(1 + ROUNDS):  # the first round fills the caches
        before = (time.perf_counter(), python_seconds(), time.process_time())
        for _ in itertools.islice(batches, STEPS_PER_ROUND):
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
    """Returns the CPU time of the threads that run Python."""
    # Python goes on listing a library's thread that has ended, and asking for that one's clock crashes the process.
    threads = [thread for thread in threading.enumerate() if Path(f"/proc/self/task/{thread.native_id}").exists()]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def serve_with_delay() -> None:
    """Runs the proxy in front of the emulator."""
    cached: dict[str, memoryview] = {}

    async def from_emulator(request: aiohttp.web.Request) -> tuple[int, bytes]:
        url = f"http://127.0.0.1:{EMULATOR_PORT}{request.raw_path}"
        headers = {"Content-Type": request.headers.get("Content-Type", "")}
        async with aiohttp.request(request.method, url, headers=headers, data=await request.read()) as reply:
            return reply.status, await reply.read()

    async def answer(request: aiohttp.web.Request) -> aiohttp.web.Response:
        await asyncio.sleep(DELAY)
        if "Range" not in request.headers:
            status, content = await from_emulator(request)
            return aiohttp.web.Response(status=status, body=content, content_type="application/json")
        name = request.path.rpartition("/")[2]
        if name not in cached:
            cached[name] = memoryview((await from_emulator(request))[1])
        start, stop, _ = request.http_range.indices(len(cached[name]))
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{len(cached[name])}", "x-goog-generation": "1"}
        return aiohttp.web.Response(status=206, headers=headers, body=cached[name][start:stop])

    application = aiohttp.web.Application(client_max_size=2**30)
    application.router.add_route("*", "/{path:.*}", answer)
    aiohttp.web.run_app(application, host="127.0.0.1", port=PROXY_PORT, backlog=1024, access_log=None, print=None)


if __name__ == "__main__":
    main()
