"""Runs gcloud, and reads what it says of a queued resource and of its workers."""

import dataclasses
import json
import re
import shlex
import subprocess
from typing import Any

from coaching_jax.launch.plan import PROGRESS_MARK, STATE_MARK, Command, Plan
from coaching_jax.support.errors import UserError

TIMEOUT_SECONDS = 900
ABSENT = "ABSENT"
_NEEDS_LOGIN = re.compile(r"cannot prompt during non-interactive|reauthentication|invalid_grant", re.IGNORECASE)


class GcloudFailed(UserError):
    """It may work at another try."""


class LoginExpired(UserError):
    """No other try can help, so no loop that waits out a `GcloudFailed` catches this."""


@dataclasses.dataclass(frozen=True)
class Queued:
    """A request for a slice, as the service describes it."""

    state: str
    error: str = ""  # the service's own words, once it has FAILED


@dataclasses.dataclass(frozen=True)
class Workers:
    states: list[str]  # of each: `running_state`, "idle", or the command's exit status
    progress: dict[str, Any]  # what the worker that reports wrote last


def describe(plan: Plan) -> Queued:
    try:
        state = json.loads(run(plan.describe()))["state"]
    except GcloudFailed as error:
        if "NOT_FOUND" in str(error):
            return Queued(ABSENT)
        raise
    failure = state.get("failedData", {}).get("error", {})
    return Queued(state["state"], failure.get("message", ""))


def probe(plan: Plan) -> Workers:
    answers = run(plan.probe())
    states = re.findall(rf"{STATE_MARK} (running-\w+|idle|\d+)", answers)
    if not states:
        raise GcloudFailed("No worker answered.")
    progress = re.search(rf"{PROGRESS_MARK} (\{{.*\}})", answers)
    return Workers(states, json.loads(progress[1]) if progress else {})


def run(command: Command) -> str:
    name = f"`{shlex.join(command[:6])} ...`"
    try:
        finished = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:  # ssh to a machine that has just been taken away
        raise GcloudFailed(f"{name} did not answer.") from None
    except FileNotFoundError:
        raise UserError(
            "gcloud is not on the PATH. Install the Google Cloud CLI, and run `gcloud auth login`."
        ) from None
    if finished.returncode and _NEEDS_LOGIN.search(finished.stderr):
        raise LoginExpired(
            "gcloud's login has expired, so the slice can be neither watched nor deleted. A command that is running "
            "there goes on. Run `gcloud auth login`, and then this command again. For a run that outlasts your "
            "organisation's logins, use `gcloud auth activate-service-account`."
        )
    # ssh and scp exit with 0 when they could reach no worker, as when the key is not in the agent.
    if finished.returncode or "Could not prepare all" in finished.stderr:
        raise GcloudFailed(f"{name} failed:\n{finished.stderr.strip()[-2000:]}")
    return finished.stdout
