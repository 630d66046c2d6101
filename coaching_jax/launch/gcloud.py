"""Runs gcloud, and parses what it reports about a queued resource and its workers."""

import dataclasses
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from coaching_jax.launch.plan import DEADLINE_KEY, HEARTBEAT_MARK, PROGRESS_MARK, STATE_MARK, Command, Plan
from coaching_jax.support.errors import UserError

_TIMEOUT_SECONDS = 900
ABSENT = "ABSENT"
_NEEDS_LOGIN = re.compile(r"cannot prompt during non-interactive|reauthentication|invalid_grant", re.IGNORECASE)


class GcloudFailed(UserError):
    """A gcloud command failed, and may work when it is tried again."""


@dataclasses.dataclass(frozen=True)
class QueuedResource:
    """A request for a slice, as the service describes it."""

    state: str
    error: str = ""  # the service's message, if the state is FAILED
    deadline: int | None = None  # if it was requested with --max-hours


@dataclasses.dataclass(frozen=True)
class Workers:
    states: list[str]  # for each worker: a `running_state`, "idle", or the command's exit status
    progress: dict[str, Any]  # the run's latest progress report
    seconds_since_step: list[int]  # of the running workers that are due to take steps: see `Heartbeat`


def describe(plan: Plan) -> QueuedResource:
    try:
        resource = json.loads(run(plan.describe()))
    except GcloudFailed as error:
        if "NOT_FOUND" in str(error):
            return QueuedResource(ABSENT)
        raise
    state = resource["state"]
    failure = state.get("failedData", {}).get("error", {})
    deadline = resource["tpu"]["nodeSpec"][0]["node"].get("metadata", {}).get(DEADLINE_KEY)
    return QueuedResource(state["state"], failure.get("message", ""), int(deadline) if deadline else None)


def probe(plan: Plan) -> Workers:
    answers = run(plan.probe())
    states = re.findall(rf"{STATE_MARK} (running-\w+|idle|\d+)", answers)
    if not states:
        raise GcloudFailed("No worker answered.")
    progress = re.search(rf"{PROGRESS_MARK} (\{{.*\}})", answers)
    ages = re.findall(rf"{HEARTBEAT_MARK} (\d+)", answers)
    return Workers(states, json.loads(progress[1]) if progress else {}, list(map(int, ages)))


def run(command: Command, timeout: float = _TIMEOUT_SECONDS) -> str:
    name = f"`{shlex.join(command[:6])} ...`"
    try:
        finished = _capture(command, timeout)
    except subprocess.TimeoutExpired:  # as with ssh to a machine that has just been preempted
        raise GcloudFailed(f"{name} did not answer.") from None
    except FileNotFoundError:
        advice = "Install the Google Cloud CLI, and run `gcloud auth login`."
        raise UserError(f"gcloud is not on the PATH. {advice}") from None
    if finished.returncode and _NEEDS_LOGIN.search(finished.stderr):
        raise UserError(  # not GcloudFailed, since trying again cannot help
            "gcloud's login has expired, so the slice can be neither watched nor deleted. A command that is running "
            "there goes on. Run `gcloud auth login`, and then this command again. For a run that outlasts your "
            "organisation's logins, use `gcloud auth activate-service-account`."
        )
    # ssh and scp exit with 0 when they could reach no worker, as when the key is not in the agent.
    if finished.returncode or "Could not prepare all" in finished.stderr:
        raise GcloudFailed(f"{name} failed:\n{finished.stderr.strip()[-2000:]}")
    return finished.stdout


def check_ssh_key() -> None:
    """gcloud checks its ssh key only at the first copy, when the slice is billing already. This checks it first."""
    if not (shutil.which("ssh-keygen") and shutil.which("ssh-add")):
        raise UserError("gcloud reaches the workers by ssh, and ssh-keygen or ssh-add is missing. Install OpenSSH.")
    key = Path("~/.ssh/google_compute_engine").expanduser()
    quoted = shlex.quote(str(key))
    public = _capture(["ssh-keygen", "-l", "-f", f"{key}.pub"])
    if public.returncode or not key.exists():
        raise UserError(
            f"gcloud reaches the workers with the key {key} and its .pub file, and one is missing. "
            f"Make them: ssh-keygen -f {quoted} && ssh-add {quoted}"
        )
    agent = _capture(["ssh-add", "-l"])
    fingerprint = public.stdout.split()[1]
    if fingerprint in agent.stdout:
        return
    if agent.returncode == 0:  # gcloud refuses an agent that holds only other keys
        raise UserError(f"gcloud needs its key in the ssh agent. Add it: ssh-add {quoted}")
    if _capture(["ssh-keygen", "-y", "-P", "", "-f", str(key)]).returncode:
        start_agent = 'eval "$(ssh-agent)" && ' if agent.returncode == 2 else ""  # 2: no agent is running
        raise UserError(f"ssh cannot read {key} without asking for its passphrase. Run: {start_agent}ssh-add {quoted}")


def _capture(command: Command, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
    )
