"""Runs the trials, each as ordinary runs, and writes the best config."""

import functools
import logging
import math
import statistics
import time
from typing import Any

import jax

from coaching_jax.data.opening import has_validation, open_source
from coaching_jax.data.source import Source
from coaching_jax.experiment import preparing
from coaching_jax.experiment.configuration import override
from coaching_jax.experiment.request import RequestedSettings
from coaching_jax.experiment.train import train
from coaching_jax.experiment.tune.space import resolve, suggest
from coaching_jax.experiment.tune.study import Study, Trial
from coaching_jax.support.errors import Collapsed, Diverged, UserError
from coaching_jax.support.json_files import read_json, write_json
from coaching_jax.support.paths import PathLike
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.run_directory import FORMAT_VERSION, RunDirectory
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder

logger = logging.getLogger(__name__)

_MAX_TRIAL_STEPS = 50_000  # as in Appendix C.3
_SEED_OFFSET = 1000  # so that a later `compare` uses seeds and splits that tuning has not seen


def tune(
    request: RequestedSettings,
    trials: int,
    workdir: PathLike,
    space_file: str | None,
    seeds: int,
    trial_steps: int | None,
    deadline: float = math.inf,
) -> dict[str, Any]:
    """Runs trials until there are `trials`, or until the next would end after `deadline` on the monotonic clock."""
    root = RunDirectory.at(workdir)
    study = Study(root.path)
    settings = request.resuming(study.stored_settings())
    if not has_validation(settings.data):
        raise UserError("Trials are scored on validation images: set data.num_validation or data.validation.")
    settings = preparing.with_absolute_paths(settings)
    steps = trial_steps or min(settings.steps, _MAX_TRIAL_STEPS)
    space = resolve(read_json(space_file) if space_file else settings.method.search_space, settings)
    preparing.prepare_process(workdir)
    if root.exists():
        raise UserError(f"{root.path} holds a single run. Give the trials a directory of their own.")
    shortened = override(settings.to_dict(), {"steps": steps, "data.test": "none"})
    data = _SharedData(seeds)
    if not root.path.exists():
        source = data.of(shortened.reseeded(_SEED_OFFSET))  # so that a wrong path can be corrected in this directory
        StateBuilder(shortened, source.summary, make_mesh()).try_own_code()
    study.open(settings, {"space": space, "seeds": seeds, "trial_steps": steps})
    seconds_per_trial = -math.inf  # until one has been timed, so that the first always starts
    while True:
        started = time.monotonic()
        has_time = started + seconds_per_trial <= deadline
        with study.claimed(trials if has_time else 0, functools.partial(suggest, space, shortened)) as trial:
            if trial is None:
                if not has_time:
                    logger.info("There is no time for another trial. Repeat the command to go on.")
                return _write_best_config(study, settings)
            logger.info("Trial %d of %d: %s", trial["number"] + 1, trials, trial["values"])
            study.record(trial | _run_trial(study, trial, shortened, seeds, data))
        seconds_per_trial = time.monotonic() - started


class _SharedData:
    """Opens the data once for each seed's split, and not once for each trial."""

    def __init__(self, seeds: int) -> None:
        self._open = functools.lru_cache(maxsize=seeds)(open_source)

    def of(self, settings: Settings) -> Source:
        return self._open(settings.data, settings.augment.crop == "inception")

    def train(self, settings: Settings, folder: PathLike) -> dict[str, Any]:
        has_started = RunDirectory.at(folder).exists()  # its record then says how its data was read
        return train(settings, folder, source=None if has_started else self.of(settings))


def _run_trial(study: Study, trial: Trial, shortened: Settings, seeds: int, data: _SharedData) -> dict[str, Any]:
    try:
        settings = override(shortened.to_dict(), trial["values"])
    except UserError as clash:  # values that are each allowed, but not together
        return _failed(clash)
    try:
        runs = (settings.reseeded(_SEED_OFFSET + number) for number in range(seeds))
        results = [data.train(run, study.folder(trial["number"]) / f"seed_{run.seed}") for run in runs]
    except Collapsed as collapse:
        return _failed(collapse)
    except Diverged:
        return _failed("Training diverged.")
    means = {name: statistics.mean(result["validation"][name] for result in results) for name in ("top1", "loss")}
    return {"state": "complete", "validation_top1": means["top1"], "validation_loss": means["loss"]}


def _failed(reason: object) -> dict[str, Any]:
    logger.warning("The trial failed. %s", reason)
    return {"state": "failed", "reason": str(reason)}


def _write_best_config(study: Study, settings: Settings) -> dict[str, Any]:
    with study.locked():  # so that the worker that ends last also writes last
        trials = study.read()["trials"]
        file = study.path / "best_config.json"
        states = [trial["state"] for trial in trials]
        counts = {state: states.count(state) for state in ("complete", "failed", "running")}
        if counts["failed"] == len(trials):
            raise Diverged(f"All {len(trials)} trials failed. {study.path / 'study.json'} has the reasons.")
        if not counts["complete"]:
            return counts
        complete = (trial for trial in trials if trial["state"] == "complete")
        best = max(complete, key=lambda trial: (trial["validation_top1"], -trial["validation_loss"]))
        if jax.process_index() == 0:
            config = override(settings.to_dict(), best["values"]).to_dict()
            write_json(file, {"format_version": FORMAT_VERSION, **config})
    return {**counts, "best": best, "config": str(file)}
