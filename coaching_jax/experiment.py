"""Starts, resumes or finishes one run."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from coaching_jax.assembly import Assembly
from coaching_jax.configuration import config_of_record
from coaching_jax.data.locate import absolute_location
from coaching_jax.data.source import Source, Summary
from coaching_jax.data.sources import open_source
from coaching_jax.errors import UserError
from coaching_jax.json_files import read_json
from coaching_jax.paths import PathLike
from coaching_jax.settings import Settings
from coaching_jax.training import checkpoints, compiler
from coaching_jax.training.distributed import join_job, together
from coaching_jax.training.loop import Loop
from coaching_jax.training.mesh import check_divides, make_mesh
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.stored_model import StoredModel, absolute_model, load_model, public_checksums

logger = logging.getLogger(__name__)


def train(
    settings: Settings,
    workdir: PathLike,
    *,
    source: Source | None = None,
    starts: dict[str, StoredModel] | None = None,
    movable: tuple[str, ...] = (),
) -> dict[str, Any]:
    """Starts, resumes or finishes the run in `workdir`, and returns its results.

    `source` stands for `settings.data`, and `starts` for the networks' `init`. `movable` names keys whose paths the
    caller derived from `workdir`, so that they change when the directory moves.
    """
    prepare_process(workdir)
    settings, run, mesh = with_absolute_paths(settings), RunDirectory.at(workdir), make_mesh()
    check_divides(settings.batch_sizes, mesh.size)
    with run.locked():
        record = run.read_record() if run.exists() else None
        if record:
            settings.check_resumes(Settings.from_dict(config_of_record(record)), run.path, movable)
        checkpoint = checkpoints.read_newest(run.checkpoints)
        multihost_utils.assert_equal(
            np.array(checkpoint.step if checkpoint else 0), "Hosts read different checkpoints."
        )
        if run.results.exists() and (checkpoint is None or checkpoint.step == settings.steps):
            logger.info("%s is finished already.", run.path)
            return read_json(run.results)

        with together():
            starts = {} if checkpoint else starts or _load_warm_starts(settings)
            if source is None:
                source = open_data(settings)
                describe_data(source.summary, mesh)
        if record:
            check_same_data(record["split"], source.summary, run)
        is_pretrained = settings.method.teacher == "pretrained"
        if is_pretrained and "teacher" in starts and not starts["teacher"].knows(source.summary.classes):
            raise UserError(f"This method does not train its teacher, and {settings.teacher.init} has other classes.")
        assembly = Assembly(settings, source.summary, mesh)
        delivered = None
        if checkpoint:
            state, delivered = assembly.resume(checkpoint, run)
        else:
            state = assembly.start(source, starts)  # a teacher that is still to be trained is checked for its shapes

        # Nothing is written before this point, so a mistake can be corrected in the same directory.
        with together():
            if not record:
                run.write_record(
                    settings.to_dict(), dataclasses.asdict(source.summary), public_checksums(starts.values())
                )
            if checkpoint and jax.process_index() == 0:
                checkpoints.set_aside(run.checkpoints, checkpoint.damaged)
        if not checkpoint:
            if is_pretrained and "teacher" not in starts:
                state = assembly.start(source, {**starts, "teacher": _train_teacher(settings, run, source)})
            state = assembly.curate(state, source)

        delivered = Loop(assembly.stepper(source, state), run).train(state, delivered)
        results = assembly.results(delivered, source)
        with together():
            run.write_results(results)
        return results


def prepare_process(workdir: PathLike | None = None) -> None:
    """Before a command's first use of a device."""
    join_job()
    compiler.keep_compilations(workdir)
    compiler.keep_freed_memory()


def open_data(settings: Settings) -> Source:
    return open_source(settings.data, inception=settings.augment.crop == "inception")


def check_same_data(stored: dict[str, Any], summary: Summary, run: RunDirectory) -> None:
    now = dataclasses.asdict(summary)
    for key in ("classes", "labeled", "unlabeled", "validation", "fingerprint"):
        if stored[key] != now[key]:
            raise UserError(
                f"The data has changed since {run.path} was started: split.{key} was {stored[key]} and is {now[key]}. "
                "Restore the data, or use a new directory."
            )


def with_absolute_paths(settings: Settings) -> Settings:
    """So that config.json means the same from any directory."""
    paths = {key: getattr(settings.data, key) for key in ("path", "unlabeled", "validation", "test")}
    changes: dict[str, Any] = {key: absolute_location(path) for key, path in paths.items()}
    networks: dict[str, Any] = {
        role: dataclasses.replace(network, init=absolute_model(network.init))
        for role, network in settings.networks.items()
        if network.init != "none"
    }
    return dataclasses.replace(settings, data=dataclasses.replace(settings.data, **changes), **networks)


def _load_warm_starts(settings: Settings) -> dict[str, StoredModel]:
    starts = {role: load_model(network.init) for role, network in settings.networks.items() if network.init != "none"}
    for role, model in starts.items():
        if model.arch != settings.networks[role].arch:
            raise UserError(f"{role}.init={model.origin} is a {model.arch}: set {role}.arch={model.arch}.")
    return starts


def _train_teacher(settings: Settings, run: RunDirectory, source: Source) -> StoredModel:
    """Trains the teacher on the labels, as a run of its own inside this one."""
    logger.info("First the teacher, on the labels alone.")
    train(settings.of_teacher_alone(), run.path / "teacher", source=source)
    logger.info("Now the student.")
    return load_model(str(run.path / "teacher"))


def describe_data(data: Summary, mesh: Mesh) -> None:
    skipped = "".join(f"; {count:,} skipped ({reason})" for reason, count in data.skipped.items())
    counts = ", ".join(f"{getattr(data, part):,} {part}" for part in ("labeled", "unlabeled", "validation", "test"))
    devices = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
    logger.info("%d classes; %s%s. Devices: %s.", len(data.classes), counts, skipped, devices)
