"""A storage emulator, behind a proxy that can delay requests and refuse some, as a busy bucket does."""

import asyncio
import collections
import contextlib
import dataclasses
import random
import socket
import subprocess
import sys
import threading

import aiohttp
import aiohttp.web
import yarl

from tests.running import wait_for

NAME = "bucket"
_HOP_BY_HOP = {"connection", "content-length", "transfer-encoding", "expect"}


@dataclasses.dataclass
class Bucket:
    url: str
    refused_share: float = 0
    forbidden: str = ""  # any path with this in it
    requests: int = 0
    refusals: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    @property
    def environment(self):
        """Points gcsfs, Google's client and TensorStore at it, with no credentials to look for."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # that needs gRPC, which the emulator lacks
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up",
        }


def listens(address, port):
    with socket.socket() as connection:
        return connection.connect_ex((address, port)) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(address):
    inner, outer = free_port(), free_port()
    bucket = Bucket(f"http://{address}:{outer}")
    words = ["--host=127.0.0.1", f"--port={inner}", "--in-memory", f"--default-bucket={NAME}", "--quiet"]
    with subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", "start", *words]) as emulator:
        try:
            threading.Thread(target=asyncio.run, args=[_proxy(bucket, address, outer, inner)], daemon=True).start()
            wait_for(lambda: listens("127.0.0.1", inner) and listens(address, outer), emulator)
            yield bucket
        finally:
            emulator.kill()


async def _proxy(bucket, address, outer, inner):
    chance, one_at_a_time = random.Random(0), asyncio.Lock()  # as the emulator serves them

    async def forward(request):
        body = await request.read()
        bucket.requests += 1
        if bucket.forbidden and bucket.forbidden in request.path:
            return aiohttp.web.json_response({"error": {"code": 403, "message": "No access."}}, status=403)
        if chance.random() < bucket.refused_share:
            status = chance.choice((429, 503))
            bucket.refusals[status] += 1
            return aiohttp.web.json_response({"error": {"code": status, "message": "Slow down."}}, status=status)
        url = yarl.URL(f"http://127.0.0.1:{inner}{request.raw_path}", encoded=True)
        async with (
            one_at_a_time,
            session.request(
                request.method, url, headers=_kept(request.headers), data=body, allow_redirects=False
            ) as reply,
        ):
            content = await reply.read()
        headers = {
            name: value.replace(f"127.0.0.1:{inner}", f"{address}:{outer}")
            for name, value in _kept(reply.headers).items()
        }
        return aiohttp.web.Response(status=reply.status, headers=headers, body=content)

    application = aiohttp.web.Application(client_max_size=2**30)
    application.router.add_route("*", "/{path:.*}", forward)
    runner = aiohttp.web.AppRunner(application, access_log=None)
    async with aiohttp.ClientSession(auto_decompress=False) as session:
        await runner.setup()
        await aiohttp.web.TCPSite(runner, address, outer).start()
        await asyncio.Event().wait()


def _kept(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_BY_HOP}
