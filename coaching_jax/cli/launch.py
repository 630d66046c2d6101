"""`coaching launch`: checks the wrapped command on this machine, before anything is paid for, and then acts."""

import argparse
import dataclasses
import json
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from coaching_jax.cli.arguments import parse
from coaching_jax.configs import config_file
from coaching_jax.launch import actions, gcloud
from coaching_jax.launch.package import wheel_name
from coaching_jax.launch.plan import Command, Job, Plan
from coaching_jax.launch.slices import Slice
from coaching_jax.support import import_paths
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import is_remote

if TYPE_CHECKING:
    from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)


def launch(arguments: argparse.Namespace) -> None:
    tpu = Slice.parse(arguments.tpu)
    action = arguments.action
    if (action in ("check", "up")) != bool(arguments.wrapped):
        example = "-- train --config=imagenet10 --workdir=gs://BUCKET/run"
        expected = "no command" if arguments.wrapped else f"a command: {example}"
        raise UserError(f"`coaching launch {action}` takes {expected}.")
    if action == "check":
        return _check(tpu, arguments.wrapped, arguments.dry_run)
    if not arguments.zone or not arguments.project:
        raise UserError(f"`coaching launch {action}` needs --zone and --project.")
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Plan) if field.name != "tpu"}
    plan = Plan(tpu, **flags)

    if action == "up":
        _up(plan, arguments)
    elif arguments.dry_run:
        commands = {"status": [plan.describe(), plan.probe()], "logs": [plan.logs()], "down": [plan.delete()]}
        _print_commands(commands[action])
    elif action == "status":
        print(json.dumps(actions.status(plan), indent=2))
    elif action == "logs":
        print(gcloud.run(plan.logs()), end="")
    else:
        actions.down(plan)


def _up(plan: Plan, arguments: argparse.Namespace) -> None:
    job = _make_job(plan.tpu, arguments.wrapped, arguments.dry_run)
    if arguments.dry_run:
        deploy = plan.deploy(Job(job.command, [wheel_name(), *job.files]))
        _print_commands([plan.create(), plan.describe(), plan.probe(), *deploy])
        logger.info("The slice would cost money until you ran:\n  %s", plan.cli_command("down"))
    else:
        actions.up(plan, job, arguments.supervise, arguments.max_wait)


def _print_commands(commands: list[Command]) -> None:
    print("\n".join(map(shlex.join, commands)))


def _check(tpu: Slice, words: list[str], dry_run: bool) -> None:
    wrapped = parse(words, needs_workdir=False)
    if wrapped.command not in ("train", "rounds"):
        raise UserError("`coaching launch check` compiles the step of `train` or `rounds`.")
    for settings in _load_settings(tpu, wrapped, dry_run):
        if dry_run:
            return logger.info("The config is sound. Without --dry-run, this compiles its step for %s.", tpu)
        from coaching_jax.launch.check import check

        report = check(settings, tpu)
        print(json.dumps(report, indent=2))
        if not report["fits"]:
            raise UserError(f"The step does not fit in a {tpu} chip's memory. {report['advice']}")


def _make_job(tpu: Slice, words: list[str], dry_run: bool) -> Job:
    wrapped = parse(words)
    if wrapped.command == "launch":
        raise UserError("`coaching launch` cannot wrap itself.")
    config = getattr(wrapped, "config", None) or ""
    runs = _load_settings(tpu, wrapped, dry_run) if config else []
    if "workdir" in wrapped and not is_remote(wrapped.workdir or ""):
        logger.warning(
            "--workdir is not in a bucket. Unless all workers mount it, the run fails or goes with the slice."
        )
    for warning in dict.fromkeys(warning for settings in runs for warning in _warnings_about_inputs(settings)):
        logger.warning("%s", warning)
    for settings in runs:
        _refuse_own_code(settings)
    file = config_file(config)
    if not file or is_remote(file):
        return Job(words)
    # The workers get a copy of the config file in their home directory, where the command starts.
    on_worker = config.replace(file, Path(file).name, 1)
    renamed = {config: on_worker, f"--config={config}": f"--config={on_worker}"}
    return Job([renamed.get(word, word) for word in words], [str(Path(file).absolute())])


def _refuse_own_code(settings: "Settings") -> None:
    """Refuses code that the workers could not import, before a slice is paid for."""
    for name in (settings.student.arch, settings.teacher.arch, settings.method_name, settings.data.name):
        if import_paths.is_import_path(name) and not name.startswith("coaching_jax."):
            raise UserError(
                f"The workers get this package alone, and could not import {name}. Put its module into your checkout's "
                "coaching_jax/ folder, and name it coaching_jax.MODULE:Name."
            )


def _warnings_about_inputs(settings: "Settings") -> Iterator[str]:
    data = settings.data
    inputs = {f"data.{key}": getattr(data, key) for key in ("unlabeled", "validation", "test")}
    inputs["data.path"] = data.path or ("" if data.name == "digits" else f"tfds:{data.name}")
    inputs |= {f"{role}.init": network.init for role, network in settings.networks.items()}
    for key, location in inputs.items():
        if location.startswith("tfds:"):
            yield f"{key}: every worker will download {location} to its own disk. Give a bucket instead."
        elif location not in ("", "none") and not is_remote(location) and not location.startswith("hf:"):
            yield f"{key}={location} is not in a bucket, so it must exist on every worker."


def _load_settings(tpu: Slice, wrapped: argparse.Namespace, dry_run: bool) -> "list[Settings]":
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
    if dry_run and (files or config_file(wrapped.config)):  # a dry run opens no path
        return []
    with import_paths.trusting(wrapped.trust_code):
        if wrapped.command == "compare":
            runs = [arm.settings for arm in read_arms(wrapped.config, wrapped.methods, wrapped.overrides)]
        else:
            runs = [load_settings(wrapped.config, wrapped.overrides)]
    for settings in runs:
        check_divides(settings.batch_sizes, tpu.chips)
    return runs
