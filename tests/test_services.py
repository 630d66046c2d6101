"""Where the hub, a bucket and JAX's cache behave otherwise than one would think. The servers are the tests' own."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
import types

import pytest

from coaching_jax.models.hub.files import REVISIONS
from coaching_jax.support import compiler

_CONTENT = b"0123456789"


@contextlib.contextmanager
def serving(answer):
    """`answer` maps a request's path to its status and headers. Every body is the same."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers = answer(self.path)
            self.send_response(status)
            for name, value in {"Content-Length": len(_CONTENT), **headers}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(_CONTENT)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def run_program(program, **environment):
    """These libraries read their environment once, so each case has a process of its own."""
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
@pytest.mark.parametrize("refusal", [403, 404])
def test_a_mirror_of_the_main_branch_alone_serves_a_pinned_model_and_its_copy_works_offline(refusal, tmp_path):
    def answer(path):
        return (200, {"X-Repo-Commit": "a" * 40, "ETag": '"abc"'}) if "/resolve/main/" in path else (refusal, {})

    program = "from coaching_jax.models.hub.files import find_file\n"
    program += f"assert find_file({next(iter(REVISIONS))!r}, 'config.json').read_bytes() == {_CONTENT}"
    with serving(answer) as address:
        mirror = {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        run_program(program, **mirror)
        run_program(program, **mirror, HF_HUB_OFFLINE="1")


@pytest.fixture
def external_account(tmp_path):
    """Credentials that TensorStore cannot parse, on a machine that is no VM of Google's."""
    (tmp_path / "credentials.json").write_text(json.dumps({"type": "external_account"}))
    with serving(lambda path: (404, {})) as address:
        yield {
            "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "credentials.json"),
            "GCE_METADATA_ROOT": address,
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        }


_IN_MEMORY = """
import fsspec, fsspec.implementations.memory

class Bucket(fsspec.implementations.memory.MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

fsspec.register_implementation("gs", Bucket, clobber=True)
"""


@pytest.mark.slow
def test_shards_are_read_with_credentials_that_tensorstore_does_not_take(external_account):
    program = f"""{_IN_MEMORY}
from coaching_jax.data.location import Location
from coaching_jax.data.shards.ranges import Range, fetch
Bucket().pipe_file("bucket/shard", {_CONTENT})
assert fetch(Location("gs://bucket"), [Range("shard", 2, 5)]) == [b"234"]
"""
    assert "through gcsfs" in run_program(program, **external_account).stderr


@pytest.mark.slow
def test_checkpoints_are_refused_with_them_and_not_taken_for_damaged(external_account):
    program = f"""{_IN_MEMORY}
import pytest
from etils import epath
from coaching_jax.training.checkpoints import read_newest
with pytest.raises(ValueError, match="application-default login"):
    read_newest(epath.Path("gs://bucket/run/checkpoints"))
"""
    run_program(program, **external_account)


@pytest.mark.parametrize(
    ("workdir", "own_cache", "xla_caches_are_off"),
    [("gs://bucket/run", None, True), ("run", "gs://bucket/cache", True), ("run", None, False)],
)
def test_xlas_own_caches_are_kept_out_of_a_bucket(workdir, own_cache, xla_caches_are_off, monkeypatch):
    settings = {"jax_compilation_cache_dir": own_cache, "jax_persistent_cache_enable_xla_caches": "all"}
    monkeypatch.setattr(compiler.jax, "config", types.SimpleNamespace(values=settings, update=settings.__setitem__))
    compiler.enable_cache(workdir)
    assert (settings["jax_persistent_cache_enable_xla_caches"] == "none") == xla_caches_are_off
