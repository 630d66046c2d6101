"""Every gcloud command that a launch runs, as data. Nothing here runs anything."""

import dataclasses
import hashlib
import os
import re
import shlex
import sys
import uuid
from collections.abc import Sequence

from coaching_jax.launch.slices import Slice
from coaching_jax.launch.versions import constraints
from coaching_jax.launch.wheel import wheel_name
from coaching_jax.support.errors import UserError

Command = list[str]

HOME = "coaching"  # on each worker, below the user's own
STATE_MARK = "coaching-state:"
PROGRESS_MARK = "coaching-progress:"


def running_state(command: Sequence[str]) -> str:
    """Tells this command from any other that may be running on the slice."""
    return "running-" + hashlib.sha256(os.fsencode(shlex.join(command))).hexdigest()[:8]


@dataclasses.dataclass(frozen=True)
class Plan:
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
        options = [
            f"--accelerator-type={self.tpu.accelerator_type}",
            f"--runtime-version={self.tpu.generation.runtime}",
        ]
        options += self._flags("spot", "internal_ips", "network", "subnetwork", "service_account")
        return self._gcloud("create", self.name, f"--node-id={self.name}", *options)

    def describe(self) -> Command:
        return self._gcloud("describe", self.name, "--format=json")

    def delete(self) -> Command:
        return self._gcloud("delete", self.name, "--force")  # with its VMs

    def deploy(self, files: Sequence[str], command: Sequence[str]) -> list[Command]:
        """From workers that may be bare to a command that runs."""
        return [self.copy(files), self.install(), self.start(command, token=uuid.uuid4().hex[:12])]

    def copy(self, files: Sequence[str]) -> Command:
        return self._gcloud("scp", *files, f"{self.name}:", "--worker=all", *self._route)

    def install(self) -> Command:
        """The images' own Python is too old for JAX, so each worker installs this machine's, and its packages."""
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

    def start(self, command: Sequence[str], token: str) -> Command:
        """Detached, and once: gcloud runs it again after a connection error, and finds the token used."""
        environment = f"COACHING_DISTRIBUTED=1 COACHING_PROGRESS={HOME}/progress"
        program = f"{environment} {HOME}/venv/bin/python -m coaching_jax {shlex.join(command)}"
        job = (
            f"mkdir {HOME}/started.{token} || exit; rm -f {HOME}/status {HOME}/progress; "
            f"echo {running_state(command)} > {HOME}/job; "
            f"{program} >> {HOME}/log 2>&1; echo $? > {HOME}/status"
        )
        return self._ssh(f"setsid -f flock -w 5 {HOME}/lock sh -c {shlex.quote(job)} < /dev/null > /dev/null 2>&1")

    def probe(self) -> Command:
        """Each worker prints its `running_state`, `idle`, or the command's exit status; and the run's progress."""
        state = (
            f"flock -n -s {HOME}/lock true || {{ cat {HOME}/job; exit; }}; cat {HOME}/status 2> /dev/null || echo idle"
        )
        progress = f'echo "{PROGRESS_MARK} $(cat {HOME}/progress 2> /dev/null)"'
        return self._ssh(f"mkdir -p {HOME}; echo {STATE_MARK} $({state}); {progress}")

    def logs(self) -> Command:
        # Which worker is JAX's first process, the one that reports, is not known in advance.
        return self._ssh(f"hostname; tail -n 40 {HOME}/log 2> /dev/null || echo No log yet.")

    def own_command(self, action: str) -> str:
        """What the user would type."""
        place = [f"--tpu={self.tpu}", f"--zone={self.zone}", f"--project={self.project}", f"--name={self.name}"]
        route = [] if action == "down" else self._flags("internal_ips", "tunnel_through_iap")
        return shlex.join(["coaching", "launch", action, *place, *route])

    @property
    def _route(self) -> list[str]:
        """How ssh reaches the workers. gcloud takes one of the two at most."""
        if self.tunnel_through_iap:
            return ["--tunnel-through-iap"]
        return ["--internal-ip"] if self.internal_ips else []

    def _flags(self, *fields: str) -> list[str]:
        """Those of these fields that are set, as gcloud and we both spell them."""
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
        place = [f"--zone={self.zone}", f"--project={self.project}"]
        return ["gcloud", "compute", "tpus", "queued-resources", *words, *place, "--quiet"]
