"""Starts, resumes or finishes one run."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from coaching_jax.data.formats import Data
from coaching_jax.data.settings import GIVEN_TO_FIT
from coaching_jax.data.source import Source
from coaching_jax.data.split_file import encode_split
from coaching_jax.experiment import forking
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.experiment.forking import Parent
from coaching_jax.experiment.preparing import (
    check_same_data,
    describe_data,
    open_data,
    prepare_process,
    with_absolute_paths,
)
from coaching_jax.experiment.rescue import rescue_text
from coaching_jax.inference.stored_model import StoredModel, warn_of_other_classes
from coaching_jax.methods.interface import Curating, State
from coaching_jax.support import compiler
from coaching_jax.support.errors import Diverged, UserError
from coaching_jax.support.json_files import read_json
from coaching_jax.support.paths import PathLike, write_whole
from coaching_jax.training import checkpoints, loop
from coaching_jax.training.checkpoints import Checkpoint
from coaching_jax.training.distributed import together
from coaching_jax.training.evaluation import evaluate, predict_pool
from coaching_jax.training.loading import load_model, public_checksums
from coaching_jax.training.log_files import MetricsFile, read_rows, rows_up_to
from coaching_jax.training.mesh import Layout, check_divides, make_mesh, replicated, to_devices
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.tracker import writer_builder
from coaching_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)

_SHARES_SHOWN = 10


def train(
    settings: Settings,
    workdir: PathLike,
    *,
    data: Data | None = None,
    source: Source | None = None,
    starts: dict[str, StoredModel] | None = None,
    movable: tuple[str, ...] = (),
    parent: Parent | None = None,
    after: RunDirectory | None = None,
) -> dict[str, Any]:
    """Starts, resumes or finishes the run in `workdir`, and returns its results.

    `data` stands for `data.path`, `source` for all of `settings.data`, and `starts` for the networks' `init`. `movable`
    names keys whose paths the caller derived from `workdir`, so that they change when the directory moves. A new run
    starts from the checkpoint `parent`, if there is one. It reads its data by the same rules as that run, or as the
    run that it comes `after`.
    """
    prepare_process(workdir)
    settings = with_absolute_paths(settings)
    run = RunDirectory.at(workdir)
    mesh = make_mesh()
    check_divides(settings.batch_sizes, mesh.size)
    layout = Layout(mesh, settings.sharding)
    has_command = data is None and source is None  # whether the settings are all that a command would need
    with run.locked():
        record = run.read_record() if run.exists() else None
        if record:
            settings.check_resumes(settings_of_record(record, run.config), run.path, movable)
        checkpoint = checkpoints.read_newest(run.checkpoints, layout)
        multihost_utils.assert_equal(
            np.array(checkpoint.step if checkpoint else 0), "Hosts read different checkpoints."
        )
        if run.results.exists() and (checkpoint is None or checkpoint.step == settings.steps):
            logger.info("%s is finished already.", run.path)
            return read_json(run.results)

        if record:  # a fork needs its parent only until it has saved its start
            parent = Parent.of_fork(record) if run.forked_at() and not checkpoint else None
        earlier = parent.run if parent else after
        inherited = None
        if parent and parent.step != "0":
            inherited = checkpoints.read(parent.run.checkpoints, parent.step, layout)
        with together():
            if settings.metric_writer:
                writer_builder(settings.metric_writer, run.path)  # refuses a wrong name before anything is written
            is_at_start = not (checkpoint or inherited)  # later, the steps are usually in the compilation cache
            starts = (starts or _load_warm_starts(settings)) if is_at_start else {}
            if source is None:
                rules = record or (earlier.read_record() if earlier else None)
                compiles_early = is_at_start and compiler.can_use_threads()
                compiling = functools.partial(_compiling_steps, settings, mesh, starts) if compiles_early else None
                source = open_data(settings, data, rules, while_decoding=compiling)
                describe_data(source.summary, mesh)
        if record:
            check_same_data(record["split"], source.summary, run)
        builder = StateBuilder(settings, source.summary, mesh)
        try:
            if parent:
                checkpoint = _fork(builder, source, starts, run, parent, inherited)
                del inherited  # what the fork did not take over would stay in memory
            delivered = loop.train(builder, source, run, checkpoint or _start(builder, source, starts, run))
        except Diverged as error:
            if has_command:
                error.rescue = rescue_text(error, settings, run, ["train"], of=run)
            raise
        results = _score(builder, source, delivered)
        with together():
            results |= _estimated_shares(run, source.summary.classes)
            run.write_results(results)
        return results


def train_from(
    name: str, config: str, overrides: Mapping[str, Any], workdir: PathLike, data: Data | None = None
) -> dict[str, Any]:
    """Starts, resumes or finishes a fork of the checkpoint RUN[@STEP], and returns its results."""
    parent = Parent.named(name)
    settings = forking.requested_settings(parent, config, overrides, RunDirectory.at(workdir))
    return train(settings, workdir, data=data, parent=parent)


def _compiling_steps(
    settings: Settings, mesh: Mesh, starts: dict[str, StoredModel], blank: Source
) -> AbstractContextManager[None]:
    """Compiles the steps for `blank` images. Building their state first shows a mistake before any are decoded."""
    state = _first_state(StateBuilder(settings, blank.summary, mesh), blank.resident[:1], starts)
    return Trainer(settings, blank, mesh, state).compiling(state)


def _first_state(builder: StateBuilder, sample: np.ndarray, starts: dict[str, StoredModel]) -> State:
    settings = builder.settings
    teacher = starts.get("teacher")
    if settings.method.teacher == "pretrained" and teacher and not teacher.knows(builder.data.classes):
        raise UserError(f"This method does not train its teacher, and {settings.teacher.init} has other classes.")
    return builder.first_state(builder.first_weights(sample, starts))


def _start(
    builder: StateBuilder, source: Source, starts: dict[str, StoredModel], run: RunDirectory, **more: Any
) -> State:
    """Records the run, and returns the state of step 0. A method that needs a trained teacher gets one first."""
    settings = builder.settings
    state = _first_state(builder, source.sample(), starts)
    for model in starts.values():
        warn_of_other_classes(model, source.summary.classes)
    _record(builder, source, run, public_checksums(starts.values()), **more)
    if settings.method.teacher == "pretrained" and "teacher" not in starts:
        starts = starts | {"teacher": _train_teacher(settings, run, source)}
        state = _first_state(builder, source.sample(), starts)
    return _curated(builder, source, state)


def _fork(
    builder: StateBuilder,
    source: Source,
    starts: dict[str, StoredModel],
    run: RunDirectory,
    parent: Parent,
    inherited: Checkpoint | None,
) -> Checkpoint:
    """Records a fork and saves its start, with its parent's log up to there. Without `inherited`, that is step 0."""
    settings = builder.settings
    step = inherited.step if inherited else 0
    recorded = parent.as_recorded(step, settings)
    if inherited:
        state, best = forking.inherit(builder, parent, inherited)
        _record(builder, source, run, {}, parent=recorded)
        state = _curated(builder, source, state)
    else:
        state = _start(builder, source, starts, run, parent=recorded)
        best = loop.Student.of(state)
    with together():
        if jax.process_index() == 0:
            MetricsFile(run.metrics, rows_up_to(parent.run.metrics, step))
    start = Checkpoint(step, loop.checkpoint_tree(state, best))
    with checkpoints.CheckpointWriter(run.checkpoints, settings.keep_checkpoints) as writer:
        writer.save(step, start.tree, last_sound_step=step, for_good=step > 0 and settings.keeps(step))
    return start


def _record(builder: StateBuilder, source: Source, run: RunDirectory, public: Mapping[str, str], **more: Any) -> None:
    """Nothing is written before this, so a mistake can be corrected in the same directory."""
    listed = None if builder.settings.data.name == GIVEN_TO_FIT else source.listed  # a fit has its own lists
    with together():
        if jax.process_index() != 0:
            return
        if not run.exists():
            if listed and run.split.exists():
                raise UserError(f"A new run would overwrite {run.split}. Move that file, or choose another directory.")
            run.write_record(builder.settings.to_dict(), dataclasses.asdict(builder.data), public, **more)
        if listed:
            write_whole(run.split, encode_split(*listed))


def _curated(builder: StateBuilder, source: Source, state: State) -> State:
    """Lets the teacher choose from the pool, if the method does that."""
    method = builder.settings.method
    if not isinstance(method, Curating):
        return state
    assert state.teacher is not None
    predictions = predict_pool(state.teacher, source, builder.settings.sampler(builder.mesh), builder.mesh)
    memory = method.curate(jax.device_get(state.memory), predictions)
    return state.replace(memory=to_devices(memory, replicated(builder.mesh)))


def _score(builder: StateBuilder, source: Source, delivered: loop.Delivered) -> dict[str, Any]:
    """Returns what results.json holds."""
    weights = builder.on_devices(delivered.weights)
    results: dict[str, Any] = {"step": delivered.step}
    if delivered.validation:
        results["validation"] = delivered.validation
    for split in ("validation", "test"):
        if split in source.evaluation_sets and split not in results:
            results[split] = evaluate(builder.network("student"), weights, source.evaluation_sets[split], builder.mesh)
    return results


def _estimated_shares(run: RunDirectory, classes: list[str]) -> dict[str, Any]:
    """Logs and returns the last estimate of the pool's class shares, if the run made one."""
    estimates = [row["pool_shares"] for row in read_rows(run.metrics) if "pool_shares" in row]
    if not estimates:
        return {}
    shares = dict(zip(classes, estimates[-1], strict=True))
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_SHARES_SHOWN]
    listed = ", ".join(f"{shares[name]:.1%} {name!r}" for name in largest)
    logger.info("The pool's estimated class shares: %s%s.", listed, ", ..." if len(largest) < len(shares) else "")
    return {"pool_shares": shares}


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
