"""Runs a plan: brings a slice up, starts the command on it, and can stay to see it through preemptions."""

import dataclasses
import json
import logging
import re
import shlex
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from coaching_jax.errors import UserError
from coaching_jax.launch.plan import STATE_MARK, Command, Plan, running_state
from coaching_jax.launch.wheel import build_wheel, wheel_name

logger = logging.getLogger(__name__)

POLL_SECONDS = 30.0
TIMEOUT_SECONDS = 900
MAX_RESTARTS = 3  # on one slice; a new slice starts the count again
MAX_FAILED_POLLS = 20
_ABSENT = "ABSENT"
_LOST = ("SUSPENDING", "SUSPENDED")  # preempted: such a request is never allocated again
_UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING")
_FINAL_STATUSES = {"2", "3"}  # a mistake, or divergence: the same command would fail again


class GcloudFailed(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class Job:
    command: Sequence[str]  # the words after `coaching`
    files: Sequence[str] = ()  # to copy to each worker's home


def dry_run(plan: Plan, job: Job) -> list[Command]:
    """What `up` runs for a new slice. It repeats the second command until the slice is active."""
    files = [wheel_name(), *job.files]
    return [
        plan.create(),
        plan.describe(),
        plan.probe(),
        plan.copy(files),
        plan.install(),
        plan.start(job.command, _token()),
    ]


def up(plan: Plan, job: Job, supervise: bool) -> None:
    with tempfile.TemporaryDirectory() as directory:
        # Built now, so that every later slice gets this version whatever happens to the checkout.
        job = dataclasses.replace(job, files=[str(build_wheel(Path(directory))), *job.files])
        state = request_state(plan)
        if state in (_ABSENT, "FAILED", *_LOST):
            _request(plan, replace=state != _ABSENT)
        logger.info(
            "%s costs money for every hour that it is active, even after the command has ended, and the bucket costs "
            "for what it stores. To stop paying for the slice:\n  %s",
            *(plan.tpu, plan.own_command("down")),
        )
        _watch(plan, job, supervise)


def status(plan: Plan) -> dict[str, object]:
    state = request_state(plan)
    workers = _worker_states(plan) if state == "ACTIVE" else []
    return {"name": plan.name, "state": state, "workers": [worker.partition("-")[0] for worker in workers]}


def down(plan: Plan) -> None:
    if request_state(plan) == _ABSENT:
        logger.info("There is no slice named %s in %s.", plan.name, plan.zone)
    else:
        _delete(plan)
        logger.info("Deleted %s. The bucket still holds the run and the data, and costs for them.", plan.name)


def request_state(plan: Plan) -> str:
    try:
        return json.loads(run(plan.describe()))["state"]["state"]
    except GcloudFailed as error:
        if "NOT_FOUND" in str(error):
            return _ABSENT
        raise


def run(command: Command) -> str:
    try:
        finished = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:  # ssh to a machine that has just been taken away
        raise GcloudFailed(f"`{shlex.join(command[:6])} ...` did not answer.") from None
    except FileNotFoundError:
        raise UserError(
            "gcloud is not on the PATH. Install the Google Cloud CLI, and run `gcloud auth login`."
        ) from None
    # ssh and scp exit with 0 when they could reach no worker, as when the key is not in the agent.
    if finished.returncode or "Could not prepare all" in finished.stderr:
        raise GcloudFailed(f"`{shlex.join(command[:6])} ...` failed:\n{finished.stderr.strip()[-2000:]}")
    return finished.stdout


def _watch(plan: Plan, job: Job, supervise: bool) -> None:
    """Looks at the slice again and again, and each time does the one thing that it needs."""
    starts, failed_polls, last_state, preempted = 0, 0, "", False
    while True:
        try:
            state = request_state(plan)
            if state != last_state:
                logger.info("%s is %s.", plan.name, last_state := state)
            if (state in _LOST and supervise) or (state == _ABSENT and preempted):
                logger.info("The slice was taken away. Requesting a new one.")
                starts, preempted = 0, True
                _request(plan, replace=state != _ABSENT)
                preempted = False
            elif state in (_ABSENT, "DELETING", "FAILED", *_LOST):
                raise UserError(f"The request {plan.name} is {state}. `{shlex.join(plan.describe())}` may say why.")
            elif state == "ACTIVE":
                workers = set(_worker_states(plan))
                if running := {worker for worker in workers if worker.startswith("running")}:
                    if running != {running_state(job.command)}:
                        raise UserError(f"{plan.name} is busy with another command. Wait, or choose another --name.")
                    if not starts:
                        logger.info("A command is running there already, and is left alone.")
                    starts = max(starts, 1)
                elif starts and (workers == {"0"} or workers & _FINAL_STATUSES or starts > MAX_RESTARTS):
                    return _finish(plan, workers)
                else:
                    for command in (plan.copy(job.files), plan.install(), plan.start(job.command, _token())):
                        run(command)
                    starts += 1
                    logger.info("Started. To follow it:\n  %s", plan.own_command("logs"))
                if not supervise:
                    return
            failed_polls = 0
        except GcloudFailed as error:  # a slice that is being preempted stops answering before its state says so
            failed_polls += 1
            if failed_polls >= (MAX_FAILED_POLLS if supervise else 3):
                raise UserError(f"{error}\nThe slice may still cost money: {plan.own_command('down')}") from error
            logger.warning("%s\nTrying again.", error)
        time.sleep(POLL_SECONDS)


def _finish(plan: Plan, statuses: set[str]) -> None:
    """Nobody may be watching, so the slice goes either way."""
    logger.info("%s", run(plan.logs()))
    down(plan)
    if statuses != {"0"}:
        raise UserError(
            f"The command failed on the slice, with the status {' and '.join(sorted(statuses))}. Its log is above."
        )


def _request(plan: Plan, replace: bool) -> None:
    if replace:
        _delete(plan)
    run(plan.create())


def _delete(plan: Plan) -> None:
    while (state := request_state(plan)) in _UNDELETABLE:
        logger.info("%s is %s, and cannot be deleted until that ends. Waiting.", plan.name, state)
        time.sleep(POLL_SECONDS)
    run(plan.delete())


def _worker_states(plan: Plan) -> list[str]:
    if states := re.findall(rf"{STATE_MARK} (running-\w+|idle|\d+)", run(plan.probe())):
        return states
    raise GcloudFailed("No worker answered.")


def _token() -> str:
    return uuid.uuid4().hex[:12]
