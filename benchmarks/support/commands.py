"""Runs the `coaching` command in a process of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

COACHING = [sys.executable, "-m", "coaching_jax"]

# A child's peak memory includes its parent's, so this small program starts the command and reports its peak in KiB.
_PRINT_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(*words: str) -> dict[str, float]:
    """Returns the time and the peak memory of one whole command."""
    started = time.perf_counter()
    peak_kib = subprocess.check_output([sys.executable, "-c", _PRINT_PEAK_MEMORY, *COACHING, *words])
    return {"seconds": round(time.perf_counter() - started, 1), "peak_mib": int(peak_kib) // 1024}


def run_logged(*words: str, log: Path, cores: Collection[int] = (), allowed: Collection[int] = (0,)) -> int:
    """Appends the command's output to `log`, and returns its exit status, which must be one of `allowed`.

    With `cores`, the command runs on those alone.
    """
    pinning = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}  # so that several runs can share a GPU
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        status = subprocess.run([*pinning, *COACHING, *words], stdout=file, stderr=file, env=environment).returncode
    if status not in allowed:
        raise RuntimeError(f"`coaching {words[0]}` ended with status {status}. See {log}.")
    return status


def use_cache_in(folder: Path) -> None:
    """Gives this process and its commands their own features and compilations. Downloaded models stay shared."""
    os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
    os.environ["XDG_CACHE_HOME"] = str(folder)
