"""Iterated Coaching (Section 3.2): each round's student becomes the next round's teacher."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from coaching_jax.data.opening import has_validation
from coaching_jax.experiment import forking, preparing
from coaching_jax.experiment.configuration import load_changes, override, settings_of_record, stored_settings
from coaching_jax.experiment.finetune import finetune
from coaching_jax.experiment.forking import Parent
from coaching_jax.experiment.request import RequestedSettings
from coaching_jax.experiment.rescue import rescue_text
from coaching_jax.experiment.train import train
from coaching_jax.support import schema
from coaching_jax.support.errors import Diverged, UserError
from coaching_jax.support.model_names import ModelName
from coaching_jax.training.checkpoints import saved_steps
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)

_ROUND = re.compile(r"round_([1-9][0-9]*)")
_OF_THE_FIRST_TEACHER = ("teacher.init", "teacher.arch", "teacher.image_size")  # later teachers are students


@dataclasses.dataclass(frozen=True)
class Rounds:
    """A series of rounds. Every round is an ordinary run, so finished ones are passed over."""

    root: RunDirectory
    last: int
    patience: int | None = None  # how many rounds in a row may fail to improve on validation

    def train(self, request: RequestedSettings) -> list[dict[str, Any]]:
        """Returns the results of each round."""
        started = _rounds_in(self.root)
        if started and "parent" in started[0].read_record():
            raise UserError(f"{self.root.path} was started with --from. Give that again, or use a new directory.")
        return self._train(1, request.resuming(stored_settings(self.root.path / "round_1")))

    def train_from(self, name: str, config: str, overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Goes on from another series, or from a run that counts as round 1. The rounds keep their numbers."""
        return self._train(*first_round(name, config, overrides, self.root))

    def _train(self, first: int, settings: Settings, parent: Parent | None = None) -> list[dict[str, Any]]:
        self._check(first, settings)
        preparing.prepare_process(self.root.path)
        results: list[dict[str, Any]] = []
        previous = None
        with self.root.locked():
            for number in range(first, self.last + 1):
                logger.info("Round %d of %d.", number, self.last)
                run = RunDirectory(self.root.path / f"round_{number}")
                delivered = _delivered(run, settings)
                movable = ("teacher.init",) if previous else ()
                try:
                    result = train(settings, run.path, movable=movable, parent=parent, after=previous)
                    if delivered != run:
                        result = finetune(run.path, delivered.path, {})
                except Diverged as error:
                    error.rescue = rescue_text(error, settings, run, self._command(), of=self.root)
                    raise
                results.append({"round": number, "model": str(delivered.path), **result})
                if self._has_stalled(results):
                    break
                settings = _next_round(settings, delivered)
                parent = None
                previous = run
        return results

    def _check(self, first: int, settings: Settings) -> None:
        if settings.method.teacher == "none":
            raise UserError(f"Rounds need a method with a teacher, and {settings.method_name} has none.")
        if self.root.exists():
            raise UserError(f"{self.root.path} holds a single run. Give the rounds a directory of their own.")
        if first > self.last:
            raise UserError(f"--rounds counts the earlier rounds too, and the next is round {first}. Raise it.")
        if self.patience and not has_validation(settings.data):
            raise UserError("--patience needs validation images. Set data.num_validation or data.validation.")

    def _has_stalled(self, results: list[dict[str, Any]]) -> bool:
        if not self.patience:
            return False
        best = int(np.argmax([result["validation"]["top1"] for result in results]))
        if len(results) - 1 - best < self.patience:
            return False
        logger.info("Stopping: validation has not improved since round %d.", results[best]["round"])
        return True

    def _command(self) -> list[str]:
        return ["rounds", f"--rounds={self.last}", *([f"--patience={self.patience}"] if self.patience else [])]


class FirstRound(NamedTuple):
    number: int
    settings: Settings
    parent: Parent | None = None  # a round that has started has recorded its own


def first_round(name: str, config: str, overrides: Mapping[str, Any], root: RunDirectory | None) -> FirstRound:
    """Returns the round with which `rounds --from` starts, or has started in the directory `root`."""
    parent = Parent.named(name)
    if root and root.path in (parent.run.path, parent.run.path.parent):
        raise UserError(f"--from leaves {parent.run.path} as it is. Give a --workdir apart from it.")
    started = _rounds_in(root) if root else []
    if started:
        number = _number_of(started[0])
        stored = settings_of_record(started[0].read_record(), started[0].config)
        changes = _in_round(number, load_changes(config, overrides, stored))
        return FirstRound(number, forking.resumed_settings(started[0], parent, changes))

    has_step = bool(ModelName.parse(name).step)
    parent = _latest_round(parent, has_step)
    number = _number_of(parent.run)
    before = parent.settings()
    changes = load_changes(config, overrides, before)
    delivered = _delivered(parent.run, override(before.to_dict(), changes))
    if delivered.results.exists() and not has_step:
        number += 1
        before = _next_round(before, delivered)
        parent = Parent(parent.run, "0")
    return FirstRound(number, forking.forked_settings(parent, before, _in_round(number, changes)), parent)


def _delivered(run: RunDirectory, settings: Settings) -> RunDirectory:
    """Returns the run whose student teaches the next round."""
    return RunDirectory(run.path / "finetune") if settings.finetune.between_rounds else run


def _next_round(settings: Settings, delivered: RunDirectory) -> Settings:
    changes = {
        "seed": settings.seed + 1,
        "teacher.init": str(delivered.path),
        "teacher.arch": settings.student.arch,
        "teacher.image_size": settings.student.image_size,
    }
    return override(settings.to_dict(), changes)


def _in_round(number: int, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A series' keys describe its round 1. Returns what they mean for a later round."""
    kept = {key: value for key, value in changes.items() if number == 1 or key not in _OF_THE_FIRST_TEACHER}
    if "seed" in kept:
        kept["seed"] = schema.convert("seed", kept["seed"], schema.Count) + number - 1
    return kept


def _latest_round(parent: Parent, has_step: bool) -> Parent:
    """A series stands for the latest of its rounds that has saved anything."""
    saved = [run for run in _rounds_in(parent.run) if saved_steps(run.checkpoints)]
    if saved and has_step:
        raise UserError(f"Name the round that has that step, as in {saved[-1].path}@{parent.step}.")
    return Parent(saved[-1], "last") if saved else parent


def _rounds_in(root: RunDirectory) -> list[RunDirectory]:
    folders = [path for path in root.path.iterdir() if _ROUND.fullmatch(path.name)] if root.path.is_dir() else []
    return sorted((run for run in map(RunDirectory, folders) if run.config.exists()), key=_number_of)


def _number_of(run: RunDirectory) -> int:
    name = _ROUND.fullmatch(run.path.name)
    return int(name[1]) if name else 1


def table(results: list[dict[str, Any]]) -> str:
    lines = ["round       step  validation top-1  test top-1  test top-5  model"]
    for result in results:
        validation, top1, top5 = (
            f"{result[split][measure]:.2%}" if split in result else "-"
            for split, measure in (("validation", "top1"), ("test", "top1"), ("test", "top5"))
        )
        lines.append(f"{result['round']:>5}{result['step']:>11}{validation:>18}{top1:>12}{top5:>12}  {result['model']}")
    return "\n".join(lines)
