"""Starts, resumes or finishes one run."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from coaching_jax.data.formats import Data
from coaching_jax.data.source import Source
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.experiment.preparing import (
    check_same_data,
    describe_data,
    open_data,
    prepare_process,
    with_absolute_paths,
)
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.methods.interface import Curating, State
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json
from coaching_jax.support.paths import PathLike
from coaching_jax.training import checkpoints, loop
from coaching_jax.training.distributed import together
from coaching_jax.training.evaluation import evaluate, predict_pool
from coaching_jax.training.loading import load_model, public_checksums
from coaching_jax.training.mesh import check_divides, make_mesh, replicated, to_devices
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.tracker import writer_builder

logger = logging.getLogger(__name__)


def train(
    settings: Settings,
    workdir: PathLike,
    *,
    data: Data | None = None,
    source: Source | None = None,
    starts: dict[str, StoredModel] | None = None,
    movable: tuple[str, ...] = (),
) -> dict[str, Any]:
    """Starts, resumes or finishes the run in `workdir`, and returns its results.

    `data` stands for `data.path`, `source` for all of `settings.data`, and `starts` for the networks' `init`. `movable`
    names keys whose paths the caller derived from `workdir`, so that they change when the directory moves.
    """
    prepare_process(workdir)
    settings = with_absolute_paths(settings)
    run = RunDirectory.at(workdir)
    mesh = make_mesh()
    check_divides(settings.batch_sizes, mesh.size)
    with run.locked():
        record = run.read_record() if run.exists() else None
        if record:
            settings.check_resumes(settings_of_record(record, run.config), run.path, movable)
        checkpoint = checkpoints.read_newest(run.checkpoints)
        multihost_utils.assert_equal(
            np.array(checkpoint.step if checkpoint else 0), "Hosts read different checkpoints."
        )
        if run.results.exists() and (checkpoint is None or checkpoint.step == settings.steps):
            logger.info("%s is finished already.", run.path)
            return read_json(run.results)

        with together():
            if settings.metric_writer:
                writer_builder(settings.metric_writer, run.path)  # refuses a wrong name before anything is written
            starts = {} if checkpoint else starts or _load_warm_starts(settings)
            if source is None:
                source = open_data(settings, data, record)
                describe_data(source.summary, mesh)
        if record:
            check_same_data(record["split"], source.summary, run)
        builder = StateBuilder(settings, source.summary, mesh)
        start = checkpoint or _start(builder, source, starts, run)
        delivered = loop.train(builder, source, run, start)
        results = _score(builder, source, delivered)
        with together():
            run.write_results(results)
        return results


def _start(builder: StateBuilder, source: Source, starts: dict[str, StoredModel], run: RunDirectory) -> State:
    """Records the run, and returns the state of step 0. A method that needs a trained teacher gets one first."""
    settings = builder.settings
    needs_teacher = settings.method.teacher == "pretrained"
    if needs_teacher and "teacher" in starts and not starts["teacher"].knows(source.summary.classes):
        raise UserError(f"This method does not train its teacher, and {settings.teacher.init} has other classes.")
    state = builder.first_state(builder.first_weights(source.sample(), starts))

    # Nothing is written before this point, so a mistake can be corrected in the same directory.
    with together():
        if jax.process_index() == 0 and not run.exists():
            run.write_record(settings.to_dict(), dataclasses.asdict(source.summary), public_checksums(starts.values()))
    if needs_teacher and "teacher" not in starts:
        starts = starts | {"teacher": _train_teacher(settings, run, source)}
        state = builder.first_state(builder.first_weights(source.sample(), starts))
    if isinstance(settings.method, Curating):
        assert state.teacher is not None
        predictions = predict_pool(state.teacher, source, settings.sampler(builder.mesh), builder.mesh)
        memory = settings.method.curate(jax.device_get(state.memory), predictions)
        state = state.replace(memory=to_devices(memory, replicated(builder.mesh)))
    return state


def _score(builder: StateBuilder, source: Source, delivered: loop.Delivered) -> dict[str, Any]:
    """Returns what results.json holds."""
    weights = builder.on_devices(delivered.weights)
    results: dict[str, Any] = {"step": int(delivered.step)}
    for split in ("validation", "test"):
        if split in source.evaluation_sets:
            results[split] = evaluate(builder.network("student"), weights, source.evaluation_sets[split], builder.mesh)
    return results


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
