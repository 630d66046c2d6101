"""Runs on each worker. It starts the job's command, stops it when asked to, and saves the log beside the run.

Its arguments are the run directory, the deadline as a Unix time, and the command. Its output is the worker's log.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from etils import epath

from coaching_jax.launch.plan import ENVIRONMENT_FILE, HOME, STOP_SECONDS
from coaching_jax.support.paths import absolute, write_whole

_SECONDS_BETWEEN_SAVES = 300  # a preempted worker gets no last save
_SHORTEST_SECRET = 8  # masking a value such as "1" would garble the log


def run(workdir: str, deadline: float, command: list[str]) -> int:
    """Returns the command's exit status, as a shell gives it."""
    given = json.loads(Path(ENVIRONMENT_FILE).read_text())
    Path(ENVIRONMENT_FILE).unlink()
    process = subprocess.Popen(
        command, env=_environment(given), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    copier = threading.Thread(target=_copy_masked, args=(process.stdout, given.values()), daemon=True)
    copier.start()

    last_save = time.monotonic()
    while not _ends_within(process, 1) and time.time() < deadline and not Path(HOME, "stop").exists():
        if time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
            _save_log(workdir)
            last_save = time.monotonic()

    process.terminate()  # a run saves its state at SIGTERM, unless it hangs
    _ends_within(process, STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # its children too, which could keep hold of the chips
    status = process.wait()
    copier.join(timeout=5)
    _save_log(workdir)
    return status if status >= 0 else 128 - status


def _environment(given: dict[str, str]) -> dict[str, str]:
    environment = os.environ | given
    folders = [absolute(f"{HOME}/code"), environment.get("PYTHONPATH", "")]
    return environment | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "COACHING_DISTRIBUTED": "1",
        "COACHING_PROGRESS": absolute(f"{HOME}/progress"),
        "COACHING_HEARTBEAT": absolute(f"{HOME}/heartbeat"),
    }


def _copy_masked(lines: Iterable[bytes], values: Iterable[str]) -> None:
    """Copies the command's output to the log, without the values of --env. A library or a traceback may print one."""
    secrets = [line for value in values for line in os.fsencode(value).splitlines() if len(line) >= _SHORTEST_SECRET]
    secrets.sort(key=len, reverse=True)  # one may be a part of another
    for line in lines:
        for secret in secrets:
            line = line.replace(secret, b"***")
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _save_log(workdir: str) -> None:
    if not workdir:  # as for `evaluate`
        return
    try:
        folder = epath.Path(absolute(workdir)) / "logs"
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / Path(HOME, "log_name").read_text().strip(), Path(HOME, "log").read_bytes())
    except Exception as error:  # gcsfs has errors of its own, and none may end the run
        print(f"The log could not be saved in {workdir}: {error}", flush=True)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1], float(sys.argv[2]), sys.argv[3:]))
