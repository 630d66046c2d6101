"""`coaching launch`: checks the wrapped command here, before anything is paid for, and hands it to the runner."""

import argparse
import dataclasses
import json
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coaching_jax.cli.arguments import parse
from coaching_jax.configs import config_file
from coaching_jax.launch import gcloud, runner
from coaching_jax.launch.plan import Plan
from coaching_jax.launch.slices import Slice
from coaching_jax.launch.supervisor import Job
from coaching_jax.support import import_paths
from coaching_jax.support.errors import UserError

if TYPE_CHECKING:
    from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)


def launch(arguments: argparse.Namespace) -> None:
    tpu = Slice.parse(arguments.tpu)
    action = arguments.action
    if (action in ("check", "up")) != bool(arguments.wrapped):
        example = "-- train --config=imagenet10 --workdir=gs://BUCKET/run"
        raise UserError(
            f"`coaching launch {action}` takes {'no command' if arguments.wrapped else f'a command: {example}'}."
        )
    if action == "check":
        return _check(tpu, arguments.wrapped, arguments.dry_run)
    if not arguments.zone or not arguments.project:
        raise UserError(f"`coaching launch {action}` needs --zone and --project.")
    options: dict[str, Any] = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Plan)}
    options["tpu"] = tpu
    plan = Plan(**options)
    job = _job(tpu, arguments.wrapped, arguments.dry_run) if action == "up" else Job(())
    if arguments.dry_run:
        commands = {"status": [plan.describe(), plan.probe()], "logs": [plan.logs()], "down": [plan.delete()]}
        print("\n".join(map(shlex.join, commands.get(action) or runner.dry_run(plan, job))))
        if action == "up":
            logger.info("The slice would cost money until you ran:\n  %s", plan.own_command("down"))
    elif action == "up":
        runner.up(plan, job, arguments.supervise, arguments.max_wait)
    elif action == "status":
        print(json.dumps(runner.status(plan), indent=2))
    elif action == "logs":
        print(gcloud.run(plan.logs()), end="")
    else:
        runner.down(plan)


def _check(tpu: Slice, words: list[str], dry_run: bool) -> None:
    wrapped = parse(words, needs_workdir=False)
    if wrapped.command not in ("train", "rounds"):
        raise UserError("`coaching launch check` compiles the step of `train` or `rounds`.")
    for settings in _settings(tpu, wrapped, dry_run):
        if dry_run:
            return logger.info("The config is sound. Without --dry-run, this compiles its step for %s.", tpu)
        from coaching_jax.launch.check import check

        report = check(settings, tpu)
        print(json.dumps(report, indent=2))
        if not report["fits"]:
            raise UserError(f"The step does not fit in a {tpu} chip's memory. {report['advice']}")


def _job(tpu: Slice, words: list[str], dry_run: bool) -> Job:
    wrapped = parse(words)
    if wrapped.command == "launch":
        raise UserError("`coaching launch` cannot wrap itself.")
    runs = _settings(tpu, wrapped, dry_run) if getattr(wrapped, "config", None) else []
    if "://" not in getattr(wrapped, "workdir", "://"):
        logger.warning(
            "--workdir is not in a bucket. Unless all workers mount it, the run fails or goes with the slice."
        )
    for warning in dict.fromkeys(warning for settings in runs for warning in _local_inputs(settings)):
        logger.warning("%s", warning)
    for settings in runs:
        _refuse_own_code(settings)
    file = _local_config_file(wrapped)
    if file:
        # The workers get a copy in their home, where the command starts.
        there = wrapped.config.replace(file, Path(file).name, 1)
        renamed = {wrapped.config: there, f"--config={wrapped.config}": f"--config={there}"}
        return Job([renamed.get(word, word) for word in words], [str(Path(file).absolute())])
    return Job(words)


def _refuse_own_code(settings: "Settings") -> None:
    """A new slice would be paid for, only to fail at the import."""
    for name in (settings.student.arch, settings.teacher.arch, settings.method_name, settings.data.name):
        if import_paths.is_import_path(name) and not name.startswith("coaching_jax."):
            raise UserError(
                f"The workers get this package alone, and could not import {name}. Put its module into your checkout's "
                "coaching_jax/ folder, and name it coaching_jax.MODULE:Name."
            )


def _local_inputs(settings: "Settings") -> Iterator[str]:
    data = settings.data
    inputs = {f"data.{key}": getattr(data, key) for key in ("unlabeled", "validation", "test")}
    inputs["data.path"] = data.path or ("" if data.name == "digits" else f"tfds:{data.name}")
    inputs |= {f"{role}.init": network.init for role, network in settings.networks.items()}
    for key, location in inputs.items():
        if location.startswith("tfds:"):
            yield f"{key}: every worker will download {location} to its own disk. Give a bucket instead."
        elif location not in ("", "none") and "://" not in location and not location.startswith("hf:"):
            yield f"{key}={location} is not in a bucket, so it must exist on every worker."


def _settings(tpu: Slice, wrapped: argparse.Namespace, dry_run: bool) -> "list[Settings]":
    """Of the command's run, or of each arm of a comparison."""
    from coaching_jax.experiment.compare.arms import files_in, read_arms
    from coaching_jax.experiment.configuration import load_settings
    from coaching_jax.training.mesh import check_divides

    files = [*files_in(getattr(wrapped, "methods", "")), *filter(None, [getattr(wrapped, "space", None)])]
    local = [file for file in files if "://" not in file]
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


def _local_config_file(wrapped: argparse.Namespace) -> str | None:
    file = config_file(getattr(wrapped, "config", None) or "")
    return file if file and "://" not in file else None
