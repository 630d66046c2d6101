"""The actions on a slice. However `up`, `status` or `down` ends, it warns last of a slice that may still be billing."""

import contextlib
import datetime
import json
import logging
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from coaching_jax.launch import gcloud, supervisor
from coaching_jax.launch.package import build_wheel
from coaching_jax.launch.plan import CODE_ARCHIVE, ENVIRONMENT_FILE, Job, Plan
from coaching_jax.launch.supervisor import Supervisor
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)


def up(plan: Plan, job: Job, supervise: bool, max_wait_hours: float) -> None:
    gcloud.check_ssh_key()
    with tempfile.TemporaryDirectory() as directory:
        # Packed now, so that every later slice gets these versions whatever happens to the user's folders.
        _pack(job, Path(directory))
        watcher = Supervisor(plan, job, Path(directory), supervise, max_wait_hours)
        with _cost_warning(plan, lambda: watcher.may_bill):
            watcher.watch()


def _pack(job: Job, directory: Path) -> None:
    build_wheel(directory)
    if job.code:
        job.code.pack(directory / CODE_ARCHIVE)
    # The values travel in a file, since others can see a command's arguments. scp keeps the file's mode.
    environment = directory / ENVIRONMENT_FILE
    environment.touch(mode=0o600)
    environment.write_text(json.dumps(job.environment))


def status(plan: Plan) -> dict[str, Any]:
    queued = gcloud.describe(plan)
    report: dict[str, Any] = {"name": plan.name, "state": queued.state, "workers": []}
    if queued.error:
        report["error"] = queued.error
    if queued.state == "ACTIVE":
        with _cost_warning(plan, lambda: True):
            workers = gcloud.probe(plan)
        report["workers"] = [state.partition("-")[0] for state in workers.states]
        report |= workers.progress
        if "seconds_left" in report:
            report["time_left"] = str(datetime.timedelta(seconds=round(report["seconds_left"])))
    return report


def follow_logs(plan: Plan) -> None:
    state = gcloud.describe(plan).state
    if state != "ACTIVE":
        raise UserError(f"{plan.name} is {state}. The logs of earlier slices are in WORKDIR/logs.")
    subprocess.run(plan.logs(follow=True), stdin=subprocess.DEVNULL)  # until Ctrl-C, or the end of the slice
    raise UserError(f"The workers of {plan.name} no longer answer. The logs of earlier slices are in WORKDIR/logs.")


def down(plan: Plan) -> None:
    is_gone = False
    with _cost_warning(plan, lambda: not is_gone):
        state = gcloud.describe(plan).state
        if state == "ACTIVE":
            supervisor.stop_command(plan)
        if state == gcloud.ABSENT:
            logger.info("There is no slice named %s in %s.", plan.name, plan.zone)
        else:
            supervisor.delete(plan)
        is_gone = True


@contextlib.contextmanager
def _cost_warning(plan: Plan, may_bill: Callable[[], bool]) -> Iterator[None]:
    warning = f"{plan.name} costs money for every hour that it is active, until you run: {plan.cli_command('down')}"
    try:
        with _signals_as_interrupts():
            yield
    except BaseException as error:
        if may_bill():
            error.add_note(warning)  # printed after the error's own message
        raise
    if may_bill():
        logger.warning("%s", warning)


@contextlib.contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into KeyboardInterrupt, so that the cost warning is still printed."""
    numbers = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if name in signal.Signals.__members__]
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        numbers = []
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores SIGHUP
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
