"""Builds every gcloud command of a launch. Nothing here runs them, so --dry-run can print them."""

import dataclasses
import hashlib
import os
import re
import shlex
import sys
import uuid
from collections.abc import Sequence

from coaching_jax.launch.package import constraints, wheel_name
from coaching_jax.launch.slices import Slice
from coaching_jax.support.errors import UserError

Command = list[str]

HOME = "coaching"  # a folder in the user's home directory on each worker
STATE_MARK = "coaching-state:"
PROGRESS_MARK = "coaching-progress:"


@dataclasses.dataclass(frozen=True)
class Job:
    command: Sequence[str]  # the arguments of `coaching`
    files: Sequence[str] = ()  # to copy to each worker's home directory

    @property
    def running_state(self) -> str:
        """What a worker reports while it runs this command, and no other."""
        return "running-" + hashlib.sha256(os.fsencode(shlex.join(self.command))).hexdigest()[:8]


@dataclasses.dataclass(frozen=True)
class Plan:
    """One slice, and how to reach it. Each field is a flag of `coaching launch`."""

    tpu: Slice
    zone: str
    project: str
    name: str
    spot: bool = False
    internal_ips: bool = False
    tunnel_through_iap: bool = False
    network: str | None = None
    subnetwork: str | None = None
    service_account: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", self.name):
            raise UserError(f"--name={self.name} must be lower-case letters, digits and hyphens, from a letter on.")

    def create(self) -> Command:
        kind = [f"--accelerator-type={self.tpu.accelerator_type}", f"--runtime-version={self.tpu.generation.runtime}"]
        options = self._flags("spot", "internal_ips", "network", "subnetwork", "service_account")
        return self._gcloud("create", self.name, f"--node-id={self.name}", *kind, *options)

    def describe(self) -> Command:
        return self._gcloud("describe", self.name, "--format=json")

    def delete(self) -> Command:
        return self._gcloud("delete", self.name, "--force")  # --force deletes its VMs too

    def deploy(self, job: Job) -> list[Command]:
        """Returns the commands that copy the job's files to the workers, install the package and start the job."""
        copy = self._gcloud("scp", *job.files, f"{self.name}:", "--worker=all", *self._route)
        return [copy, self._install(), self._start(job)]

    def _install(self) -> Command:
        """The VM images' own Python is too old for JAX, so each worker installs the version that this machine has."""
        python = "{}.{}".format(*sys.version_info)
        wheel = shlex.quote(f"../{wheel_name()}[tpu]")
        steps = [
            f"mkdir -p {HOME}",
            f"cd {HOME}",
            "python3 -m pip install --quiet --upgrade --target tools uv",
            f"tools/bin/uv venv --quiet --allow-existing --python {python} venv",
            f"printf '%s\\n' {shlex.join(constraints())} > constraints.txt",
            "tools/bin/uv pip install --quiet --compile-bytecode --python venv --reinstall-package coaching-jax "
            f"--constraint constraints.txt {wheel}",
        ]
        return self._ssh(" && ".join(steps))

    def _start(self, job: Job) -> Command:
        """Starts the job in the background. gcloud repeats this after a connection error, so a token guards it."""
        token = uuid.uuid4().hex[:12]
        environment = f"COACHING_DISTRIBUTED=1 COACHING_PROGRESS={HOME}/progress"
        program = f"{environment} {HOME}/venv/bin/python -m coaching_jax {shlex.join(job.command)}"
        script = (
            f"mkdir {HOME}/started.{token} || exit; rm -f {HOME}/status {HOME}/progress; "
            f"echo {job.running_state} > {HOME}/job; "
            f"{program} >> {HOME}/log 2>&1; echo $? > {HOME}/status"
        )
        return self._ssh(f"setsid -f flock -w 5 {HOME}/lock sh -c {shlex.quote(script)} < /dev/null > /dev/null 2>&1")

    def probe(self) -> Command:
        """Has each worker print its state (see `gcloud.Workers`) and the run's progress."""
        state = (
            f"flock -n -s {HOME}/lock true || {{ cat {HOME}/job; exit; }}; cat {HOME}/status 2> /dev/null || echo idle"
        )
        progress = f'echo "{PROGRESS_MARK} $(cat {HOME}/progress 2> /dev/null)"'
        return self._ssh(f"mkdir -p {HOME}; echo {STATE_MARK} $({state}); {progress}")

    def logs(self) -> Command:
        # Asks every worker, since any of them may be JAX's first process, which writes the log.
        return self._ssh(f"hostname; tail -n 40 {HOME}/log 2> /dev/null || echo No log yet.")

    def cli_command(self, action: str) -> str:
        """Returns the `coaching launch` command that does `action` to this slice."""
        location = [f"--tpu={self.tpu}", f"--zone={self.zone}", f"--project={self.project}", f"--name={self.name}"]
        route = [] if action == "down" else self._flags("internal_ips", "tunnel_through_iap")
        return shlex.join(["coaching", "launch", action, *location, *route])

    @property
    def _route(self) -> list[str]:
        """The flag that says how ssh reaches the workers. gcloud refuses both at once."""
        if self.tunnel_through_iap:
            return ["--tunnel-through-iap"]
        return ["--internal-ip"] if self.internal_ips else []

    def _flags(self, *fields: str) -> list[str]:
        """Returns a flag for each of these fields that is set. gcloud spells them as we do."""
        flags = []
        for field in fields:
            flag = "--" + field.replace("_", "-")
            value = getattr(self, field)
            if value:
                flags.append(flag if value is True else f"{flag}={value}")
        return flags

    def _ssh(self, script: str) -> Command:
        return self._gcloud("ssh", self.name, "--worker=all", *self._route, f"--command={script}")

    def _gcloud(self, *words: str) -> Command:
        location = [f"--zone={self.zone}", f"--project={self.project}"]
        return ["gcloud", "compute", "tpus", "queued-resources", *words, *location, "--quiet"]
