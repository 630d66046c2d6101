"""Builds every gcloud command of a launch. Nothing here runs them, so --dry-run can print them."""

import dataclasses
import datetime
import hashlib
import os
import re
import shlex
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from coaching_jax.launch.package import constraints, wheel_name
from coaching_jax.launch.slices import Slice
from coaching_jax.launch.user_code import UserCode
from coaching_jax.support.errors import UserError

Command = list[str]

HOME = "coaching"  # a folder in the user's home directory on each worker
STATE_MARK = "coaching-state:"
PROGRESS_MARK = "coaching-progress:"
HEARTBEAT_MARK = "coaching-heartbeat:"
DEADLINE_KEY = "coaching-deadline"  # in the request's metadata
CODE_ARCHIVE = "coaching-code.tar.gz"
ENVIRONMENT_FILE = "coaching-environment.json"
STOP_SECONDS = 60  # for a command to save its state, before it is killed
GRACE_SECONDS = 180  # for a worker to stop the command and save the log, before the slice is deleted


@dataclasses.dataclass(frozen=True)
class Job:
    command: Sequence[str]  # the arguments of `coaching`
    workdir: str = ""
    config_file: str | None = None  # to copy to each worker's home directory
    code: UserCode | None = None
    requirements: Sequence[str] = ()
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)  # its values are secret

    @property
    def running_state(self) -> str:
        """What a worker reports while it runs this command, and no other."""
        return "running-" + hashlib.sha256(os.fsencode(shlex.join(self.command))).hexdigest()[:8]


@dataclasses.dataclass(frozen=True)
class Plan:
    """One slice, and how to reach it. Each field but the last is a flag of `coaching launch`."""

    tpu: Slice
    zone: str
    project: str
    name: str
    spot: bool = False
    reserved: bool = False
    internal_ips: bool = False
    tunnel_through_iap: bool = False
    network: str | None = None
    subnetwork: str | None = None
    service_account: str | None = None
    deadline: int | None = None  # the Unix time at which --max-hours ends

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", self.name):
            raise UserError(f"--name={self.name} must be lower-case letters, digits and hyphens, from a letter on.")

    def create(self) -> Command:
        kind = [f"--accelerator-type={self.tpu.accelerator_type}", f"--runtime-version={self.tpu.generation.runtime}"]
        options = self._flags("spot", "reserved", "internal_ips", "network", "subnetwork", "service_account")
        if self.deadline:
            options.append(f"--valid-until-time={self.deadline_in_utc}")  # a request that still waits then expires
            options.append(f"--metadata={DEADLINE_KEY}={self.deadline},startup-script={self._startup_script()}")
        return self._gcloud("create", self.name, f"--node-id={self.name}", *kind, *options)

    def _startup_script(self) -> str:
        """Has the workers delete the slice after the deadline. The service limits only Flex-start slices by itself.

        Every worker runs this at every boot, so it needs neither this machine nor an install. It must have no comma.
        """
        assert self.deadline
        wait = f"until [ $(date +%s) -ge {self.deadline + GRACE_SECONDS} ]; do sleep 5; done"
        delete = f"until {self._delete_from_worker(self.name)} --fail; do sleep 30; done"
        return f"#!/bin/sh\n({wait}; {delete}) < /dev/null > /dev/null 2>&1 &"

    def _delete_from_worker(self, name: str) -> str:
        """Calls the API as the workers' service account. A VM image's gcloud may be too old to do that."""
        api = "${CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU:-https://tpu.googleapis.com/}"
        path = shlex.quote(f"v2/projects/{self.project}/locations/{self.zone}/queuedResources/{name}?force=true")
        header = "gcloud auth print-access-token | sed 's/^/Authorization: Bearer /'"
        return f"{header} | curl --silent --max-time 60 --header @- --request DELETE {api}{path}"

    def describe(self) -> Command:
        return self._gcloud("describe", self.name, "--format=json")

    def delete(self) -> Command:
        return self._gcloud("delete", self.name, "--force")  # --force deletes its VMs too

    def deploy(self, job: Job, packed: Path) -> list[Command]:
        """Returns the commands that copy, install and start the job. Its files are in the folder `packed`."""
        names = [wheel_name(), ENVIRONMENT_FILE, *([CODE_ARCHIVE] if job.code else [])]
        files = [str(packed / name) for name in names] + ([job.config_file] if job.config_file else [])
        copy = self._gcloud("scp", *files, f"{self.name}:", "--worker=all", *self._route)
        checks = [self._check_permission()] if self.deadline else []
        return [*checks, copy, self._install(job), self._start(job)]

    def _check_permission(self) -> Command:
        """Fails unless the workers may delete slices. They ask to delete one that does not exist."""
        request = self._delete_from_worker(f"absent-{uuid.uuid4().hex}")
        advice = "--max-hours needs workers that can delete their slice. Give their service account roles/tpu.admin."
        return self._ssh(
            f"answer=$({request} --output /dev/null --write-out '%{{http_code}}'); "
            f'case $answer in 000|401|403) echo "The TPU API answered $answer." {shlex.quote(advice)} >&2; exit 1; esac'
        )

    def _install(self, job: Job) -> Command:
        """The VM images' own Python is too old for JAX, so each worker installs the version that this machine has."""
        python = "{}.{}".format(*sys.version_info)
        packages = shlex.join([f"../{wheel_name()}[tpu]", *job.requirements])
        steps = [
            f"mkdir -p {HOME}",
            f"cd {HOME}",
            "python3 -m pip install --quiet --upgrade --target tools uv",
            f"tools/bin/uv venv --quiet --allow-existing --python {python} venv",
            f"printf '%s\\n' {shlex.join(constraints())} > constraints.txt",
            "tools/bin/uv pip install --quiet --compile-bytecode --python venv --reinstall-package coaching-jax "
            f"--constraint constraints.txt {packages}",
            "rm -rf code",
        ]
        if job.code:
            steps += ["mkdir code", f"tar -xzf ../{CODE_ARCHIVE} -C code"]
        return self._ssh(" && ".join(steps))

    def _start(self, job: Job) -> Command:
        """Starts the job in the background. gcloud repeats this after a connection error, so a token guards it."""
        token = uuid.uuid4().hex[:12]
        python = [f"{HOME}/venv/bin/python", "-m"]
        worker = [*python, "coaching_jax.launch.worker", job.workdir, str(self.deadline or "inf")]
        steps = [
            f"mkdir {HOME}/started.{token} || exit",
            f"rm -f {HOME}/status {HOME}/progress {HOME}/heartbeat {HOME}/stop",
            f"echo {job.running_state} > {HOME}/job",
            f"[ -e {HOME}/log_name ] || echo $(date -u +%Y%m%d-%H%M%S)-$(hostname).log > {HOME}/log_name",
            f"{shlex.join([*worker, *python, 'coaching_jax', *job.command])} >> {HOME}/log 2>&1",
            f"echo $? > {HOME}/status",
        ]
        script = shlex.quote("; ".join(steps))
        return self._ssh(f"setsid -f flock -w 5 {HOME}/lock sh -c {script} < /dev/null > /dev/null 2>&1")

    def stop(self) -> Command:
        """Has each worker stop the command and save its log, and waits for that."""
        return self._ssh(f"mkdir -p {HOME}; touch {HOME}/stop; flock -s -w {GRACE_SECONDS} {HOME}/lock true")

    def probe(self) -> Command:
        """Has each worker print what `gcloud.Workers` holds."""
        is_idle = f"flock -n -s {HOME}/lock true"
        state = f"{is_idle} || {{ cat {HOME}/job; exit; }}; cat {HOME}/status 2> /dev/null || echo idle"
        progress = f'echo "{PROGRESS_MARK} $(cat {HOME}/progress 2> /dev/null)"'
        age = f"beat=$(stat -c %Y {HOME}/heartbeat 2> /dev/null) && echo {HEARTBEAT_MARK} $(($(date +%s) - beat))"
        return self._ssh(f"mkdir -p {HOME}; echo {STATE_MARK} $({state}); {is_idle} || {{ {age}; }}; {progress}")

    def logs(self, follow: bool = False) -> Command:
        # Asks every worker, since any of them may be JAX's first process, which writes the log.
        if follow:
            return self._ssh(f'tail -n 40 -F {HOME}/log 2> /dev/null | sed -u "s/^/$(hostname): /"')
        return self._ssh(f"hostname; tail -n 40 {HOME}/log 2> /dev/null || echo No log yet.")

    def cli_command(self, action: str) -> str:
        """Returns the `coaching launch` command that does `action` to this slice."""
        location = [f"--tpu={self.tpu}", f"--zone={self.zone}", f"--project={self.project}", f"--name={self.name}"]
        route = self._flags("internal_ips", "tunnel_through_iap")
        return shlex.join(["coaching", "launch", action, *location, *route])

    @property
    def deadline_in_utc(self) -> str:
        assert self.deadline
        return f"{datetime.datetime.fromtimestamp(self.deadline, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"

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
