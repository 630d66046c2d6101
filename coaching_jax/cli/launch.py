"""`coaching launch`: checks the wrapped command on this machine, before anything is paid for, and then acts."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement

from coaching_jax.cli.arguments import parse
from coaching_jax.cli.early_checks import check_output_suffix
from coaching_jax.configs import config_file
from coaching_jax.launch import actions, gcloud, package
from coaching_jax.launch.plan import Command, Job, Plan
from coaching_jax.launch.slices import Slice
from coaching_jax.launch.user_code import UserCode
from coaching_jax.support import import_paths
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.model_names import ModelName
from coaching_jax.support.paths import is_remote

if TYPE_CHECKING:
    from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)

_MOST_HOURS = 24 * 365


def launch(arguments: argparse.Namespace) -> None:
    tpu = Slice.parse(arguments.tpu)
    action = arguments.action
    if (action in ("check", "up")) != bool(arguments.wrapped):
        example = "-- train --config=imagenet10 --workdir=gs://BUCKET/run"
        expected = "no command" if arguments.wrapped else f"a command: {example}"
        raise UserError(f"`coaching launch {action}` takes {expected}.")
    if any(word.partition("=")[0] == "--env" for word in arguments.wrapped):  # the parser's error would show its value
        raise UserError("--env is a flag of `coaching launch`, so it goes before the `--`.")
    if action == "check":
        with _importable(arguments.code):
            return _check(tpu, arguments.wrapped, arguments.dry_run)
    if not arguments.zone or not arguments.project:
        raise UserError(f"`coaching launch {action}` needs --zone and --project.")
    names = [field.name for field in dataclasses.fields(Plan) if field.name not in ("tpu", "deadline")]
    flags = {name: getattr(arguments, name) for name in names}
    plan = Plan(tpu, **flags, deadline=_deadline(arguments.max_hours))

    if action == "up":
        _up(plan, arguments)
    elif arguments.dry_run:
        commands = {
            "status": [plan.describe(), plan.probe()],
            "logs": [plan.logs(arguments.follow)],
            "down": [plan.stop(), plan.delete()],
        }
        _print_commands(commands[action])
    elif action == "status":
        print(json.dumps(actions.status(plan), indent=2))
    elif action == "logs" and arguments.follow:
        actions.follow_logs(plan)
    elif action == "logs":
        print(gcloud.run(plan.logs()), end="")
    else:
        actions.down(plan)


def _deadline(max_hours: float | None) -> int | None:
    if max_hours is None:
        return None
    if max_hours > _MOST_HOURS:
        raise UserError(f"--max-hours can be at most {_MOST_HOURS}, a year.")
    return round(time.time() + 3600 * max_hours)


def _up(plan: Plan, arguments: argparse.Namespace) -> None:
    job = _make_job(plan.tpu, arguments)
    if plan.deadline:
        logger.info("--max-hours ends at %s.", plan.deadline_in_utc)
    if arguments.dry_run:
        _print_commands([plan.create(), plan.describe(), plan.probe(), *plan.deploy(job, Path())])
        if job.code:
            logger.info("--code would send:%s", "".join(f"\n  {file}" for file in job.code.files))
        logger.info("The slice would cost money until you ran:\n  %s", plan.cli_command("down"))
    else:
        actions.up(plan, job, arguments.supervise, arguments.max_wait)


def _print_commands(commands: list[Command]) -> None:
    print("\n".join(map(shlex.join, commands)))


def _check(tpu: Slice, words: list[str], dry_run: bool) -> None:
    wrapped = parse(words, needs_workdir=False)
    if wrapped.command not in ("train", "rounds"):
        raise UserError("`coaching launch check` compiles the step of `train` or `rounds`.")
    (settings,) = _load_settings(tpu, wrapped)
    if dry_run:
        return logger.info("The config is sound. Without --dry-run, this compiles its step for %s.", tpu)
    from coaching_jax.launch.check import check

    report = check(settings, tpu)
    print(json.dumps(report, indent=2))
    if not report["fits"]:
        raise UserError(f"The step does not fit in a {tpu} chip's memory. {report['advice']}")


def _make_job(tpu: Slice, arguments: argparse.Namespace) -> Job:
    words = arguments.wrapped
    wrapped = parse(words)
    if wrapped.command == "launch":
        raise UserError("`coaching launch` cannot wrap itself.")
    environment = dict(map(_read_variable, arguments.env))
    for requirement in arguments.pip:
        _check_requirement(requirement)
    check_output_suffix(wrapped)
    if arguments.supervise or arguments.max_hours:
        _check_outlasts_slice(wrapped)
    config = getattr(wrapped, "config", None) or ""
    with _importable(arguments.code) as code:
        runs = _load_settings(tpu, wrapped) if _has_settings_here(wrapped) else []
    if wrapped.overrides and not runs:
        _check_overrides(wrapped.overrides)
    workdir = getattr(wrapped, "workdir", None) or ""
    if "workdir" in wrapped and not is_remote(workdir):
        logger.warning(
            "--workdir is not in a bucket. Unless all workers mount it, the run fails or goes with the slice."
        )
    for warning in dict.fromkeys(warning for settings in runs for warning in _warnings_about_inputs(settings)):
        logger.warning("%s", warning)
    job = Job(words, workdir, code=code, requirements=arguments.pip, environment=environment)
    file = config_file(config)
    if file and not is_remote(file):
        # The workers get a copy of the config file in their home directory, where the command starts.
        on_worker = config.replace(file, Path(file).name, 1)
        renamed = {config: on_worker, f"--config={config}": f"--config={on_worker}"}
        command = [renamed.get(word, word) for word in words]
        job = dataclasses.replace(job, command=command, config_file=str(Path(file).absolute()))
    for module in sorted(import_paths.given_modules()):
        _check_module(module, job)
    return job


def _check_outlasts_slice(wrapped: argparse.Namespace) -> None:
    """Refuses to write results into a worker's home directory, where the command starts. Other paths may be mounts."""
    for flag in ("workdir", "output"):
        path = getattr(wrapped, flag, None)
        if not path or is_remote(path):
            continue
        if Path(os.path.normpath(Path.home() / Path(path).expanduser())).is_relative_to(Path.home()):
            raise UserError(f"--{flag}={path} is on a worker's disk, and would be deleted with the slice. Use gs://.")


def _has_settings_here(wrapped: argparse.Namespace) -> bool:
    """Returns whether this machine can read the command's whole config. Only the workers may mount a parent's disk."""
    parent = getattr(wrapped, "start_from", None)
    if not parent:
        return bool(getattr(wrapped, "config", None))
    if is_remote(parent):
        return True
    logger.warning("--from=%s is not in a bucket, so it must exist on every worker.", parent)
    return Path(ModelName.parse(parent).path).expanduser().exists()


def _check_overrides(overrides: Mapping[str, str]) -> None:
    """Checks keys, and notes the modules that they name, without the rest of the config. The method is then unknown."""
    from coaching_jax.experiment.choices import code_names
    from coaching_jax.training.settings import Settings

    known = Settings().to_flat_dict()
    for key in overrides:
        if key not in known and not key.startswith("method."):
            raise unknown("config key", key, known)
    for name in code_names(overrides):
        import_paths.note_given(name)


def _read_variable(flag: str) -> tuple[str, str]:
    """Returns the name and the value that one --env gives. No error may show a value."""
    name, has_value, value = flag.partition("=")
    if not (name.isascii() and name.isidentifier()):
        raise UserError("--env takes NAME or NAME=VALUE, where NAME has letters, digits and underscores.")
    if not has_value and name not in os.environ:
        raise UserError(f"--env={name} takes its value from this shell, which has not exported {name}.")
    return name, value if has_value else os.environ[name]


def _check_requirement(requirement: str) -> None:
    try:
        Requirement(requirement)
    except InvalidRequirement:
        raise UserError(f"--pip={requirement} must be like NAME, NAME==VERSION or 'NAME @ URL'.") from None


@contextlib.contextmanager
def _importable(folder: str | None) -> Iterator[UserCode | None]:
    """Yields the files of --code, whose modules can meanwhile be imported as they will be on the workers."""
    if folder is None:
        yield None
        return
    code = UserCode.at(folder)
    sys.path.insert(0, str(code.folder))
    try:
        yield code
    finally:
        sys.path.remove(str(code.folder))


def _check_module(module: str, job: Job) -> None:
    """Refuses a module that the workers could not import, before a slice is paid for."""
    is_config = job.config_file and Path(job.config_file).name == f"{module}.py"
    if is_config or (job.code and job.code.has_module(module)) or package.provides(module, job.requirements):
        return
    raise UserError(
        f"The workers could not import {module}. Send its folder with --code, which leaves out what git ignores, "
        "or install its package here and name it with --pip."
    )


def _warnings_about_inputs(settings: "Settings") -> Iterator[str]:
    data = settings.data
    inputs = {f"data.{key}": getattr(data, key) for key in ("unlabeled", "validation", "test")}
    is_from_tfds = data.name != "digits" and not import_paths.is_import_path(data.name)
    inputs["data.path"] = data.path or (f"tfds:{data.name}" if is_from_tfds else "")
    inputs |= {f"{role}.init": network.init for role, network in settings.networks.items()}
    for key, location in inputs.items():
        if location.startswith("tfds:"):
            yield f"{key}: every worker will download {location} to its own disk. Give a bucket instead."
        elif location not in ("", "none") and not is_remote(location) and not location.startswith("hf:"):
            yield f"{key}={location} is not in a bucket, so it must exist on every worker."


def _load_settings(tpu: Slice, wrapped: argparse.Namespace) -> "list[Settings]":
    """Returns the checked settings of the command's run, or of each arm of a comparison."""
    from coaching_jax.experiment.compare.arms import files_in, read_arms
    from coaching_jax.experiment.configuration import load_settings
    from coaching_jax.training.mesh import check_divides

    files = files_in(getattr(wrapped, "methods", ""))
    if getattr(wrapped, "space", None):
        files.append(wrapped.space)
    local = [file for file in files if not is_remote(file)]
    if local:
        raise UserError(f"The workers get a copy of --config's file alone. Put {', '.join(local)} in a bucket.")
    with import_paths.trusting(wrapped.trust_code):
        if wrapped.command == "compare":
            runs = [arm.settings for arm in read_arms(wrapped.config, wrapped.methods, wrapped.overrides)]
        elif getattr(wrapped, "start_from", None):
            runs = [_forked_settings(wrapped)]
        else:
            runs = [load_settings(wrapped.config, wrapped.overrides)]
    for settings in runs:
        check_divides(settings.batch_sizes, tpu.chips)
    return runs


def _forked_settings(wrapped: argparse.Namespace) -> "Settings":
    """Reads the parent's config as `train --from` or `rounds --from` will."""
    from coaching_jax.experiment import forking, rounds
    from coaching_jax.training.run_directory import RunDirectory

    workdir = RunDirectory.at(wrapped.workdir) if wrapped.workdir else None  # `check` needs none
    if wrapped.command == "rounds":
        return rounds.first_round(wrapped.start_from, wrapped.config, wrapped.overrides, workdir).settings
    parent = forking.Parent.named(wrapped.start_from)
    return forking.requested_settings(parent, wrapped.config, wrapped.overrides, workdir)
