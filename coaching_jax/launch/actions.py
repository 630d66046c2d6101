"""The actions `up`, `status` and `down`. However one ends, it warns last of a slice that may still be billing."""

import contextlib
import dataclasses
import datetime
import logging
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from coaching_jax.launch import gcloud, supervisor
from coaching_jax.launch.package import build_wheel
from coaching_jax.launch.plan import Job, Plan
from coaching_jax.launch.supervisor import Supervisor

logger = logging.getLogger(__name__)


def up(plan: Plan, job: Job, supervise: bool, max_wait_hours: float) -> None:
    gcloud.check_ssh_key()
    with tempfile.TemporaryDirectory() as directory:
        # Built now, so that every later slice gets this version whatever happens to the checkout.
        job = dataclasses.replace(job, files=[str(build_wheel(Path(directory))), *job.files])
        watcher = Supervisor(plan, job, supervise, max_wait_hours)
        with _cost_warning(plan, lambda: watcher.may_bill):
            watcher.watch()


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


def down(plan: Plan) -> None:
    is_gone = False
    with _cost_warning(plan, lambda: not is_gone):
        if gcloud.describe(plan).state == gcloud.ABSENT:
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
