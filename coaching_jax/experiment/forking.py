"""`--from`: a new run, the fork, goes on from a checkpoint of another, its parent. The parent is only read."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from coaching_jax.experiment.configuration import load_changes, override, settings_of_record, stored_settings
from coaching_jax.experiment.preparing import data_change, with_absolute_paths
from coaching_jax.methods.interface import Curating, State
from coaching_jax.support.errors import UserError
from coaching_jax.support.model_names import ModelName
from coaching_jax.training.checkpoints import Checkpoint
from coaching_jax.training.loading import stored_weights
from coaching_jax.training.loop import Student
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder

logger = logging.getLogger(__name__)

_SHAPING_KEYS = (".arch", ".image_size")


class Parent(NamedTuple):
    run: RunDirectory
    step: str  # a number, "last" or "best". Step 0 needs no checkpoint: the fork starts as a new run does

    @classmethod
    def named(cls, name: str) -> "Parent":
        path, step, role = ModelName.parse(name)
        if role == "teacher":
            raise UserError("--from takes both networks. To start from a teacher's weights alone, set student.init.")
        return cls(RunDirectory.at(path), str(int(step)) if step.isdecimal() else step or "last")

    @classmethod
    def of_fork(cls, record: Mapping[str, Any]) -> "Parent":
        return cls(RunDirectory.at(record["parent"]["run"]), str(record["parent"]["step"]))

    def settings(self) -> Settings:
        record = self.run.read_record()
        if "fit" in record:
            raise UserError(f"{self.run.path} is a fit or its student, and no run. Give it as student.init instead.")
        return settings_of_record(record, self.run.config)

    def as_recorded(self, step: int, settings: Settings) -> dict[str, Any]:
        """Returns the `parent` of a fork's config.json. `changed` has the parent's value of each key that differs."""
        before = self.settings()
        values = before.to_flat_dict()
        changed = {key: values.get(key) for key in settings.changes_from(before)}
        return {"run": str(self.run.path), "step": step, "changed": changed}


def requested_settings(
    parent: Parent, config: str, overrides: Mapping[str, Any], fork: RunDirectory | None
) -> Settings:
    """Returns the settings with which `train --from` starts, or resumes in the directory `fork`."""
    stored = stored_settings(fork.path) if fork else None
    if fork and stored:
        return resumed_settings(fork, parent, load_changes(config, overrides, stored))
    before = parent.settings()
    settings = forked_settings(parent, before, load_changes(config, overrides, before))
    is_at_the_end = parent.run.results.exists() and parent.step in ("last", str(before.steps))
    if is_at_the_end and settings.steps == before.steps and settings.changes_from(before).keys() - {"select"}:
        raise UserError(f"{parent.run.path} has taken all its {before.steps} steps. Raise steps, or give RUN@STEP.")
    return settings


def forked_settings(parent: Parent, before: Settings, changes: Mapping[str, Any]) -> Settings:
    """Returns the settings of a new fork: those of its parent, `before`, with `changes`."""
    settings = with_absolute_paths(override(before.to_dict(), changes))
    if parent.step == "0":
        return settings
    for role, network in settings.networks.items():
        if network.init not in ("none", getattr(before, role).init):
            raise UserError(f"A fork's weights are its parent's, so {role}.init cannot change. Leave out --from.")
    # A longer run caps the first stage less, which would send the student back into it.
    first_stage = before.method_steps.start
    if settings.start_on_labels == before.start_on_labels and settings.method_steps.start > first_stage:
        logger.info("The first stage keeps its length: start_on_labels=%d.", first_stage)
        return dataclasses.replace(settings, start_on_labels=first_stage)
    return settings


def resumed_settings(fork: RunDirectory, parent: Parent, changes: Mapping[str, Any]) -> Settings:
    """Returns the settings with which a fork that has started resumes. Its parent need not exist any more."""
    record = fork.read_record()
    if "parent" not in record or parent.run == fork or not _could_be(parent, Parent.of_fork(record)):
        raise UserError(f"{fork.path} holds a run that did not start from there. Give --from a new --workdir.")
    stored = settings_of_record(record, fork.config)
    settings = override(stored.to_dict(), changes)
    if settings.start_on_labels == record["parent"]["changed"].get("start_on_labels"):  # see `forked_settings`
        return dataclasses.replace(settings, start_on_labels=stored.start_on_labels)
    return settings


def _could_be(given: Parent, recorded: Parent) -> bool:
    """A directory of rounds stands for one of them, and a parent that is gone may have been moved."""
    is_same_run = given.run.path in (recorded.run.path, recorded.run.path.parent) or not recorded.run.config.exists()
    return is_same_run and given.step in (recorded.step, "last", "best")


def inherit(builder: StateBuilder, parent: Parent, checkpoint: Checkpoint) -> tuple[State, Student]:
    """Returns the fork's state, and its best student so far."""
    settings = builder.settings
    before = parent.settings()
    changes = settings.changes_from(before)
    if checkpoint.step > settings.steps:
        raise UserError(f"steps={settings.steps} is the whole run's length, and the fork starts at {checkpoint.step}.")
    split = parent.run.read_record()["split"]
    if builder.data.classes != split["classes"]:
        raise _refusal("the classes", [line for key, line in changes.items() if key.startswith("data.")])
    stored = checkpoint.tree["state"]
    if "teacher" in settings.networks and "teacher" not in stored:
        raise _refusal("the number of networks", [changes["method.name"]])
    try:
        weights = builder.checked({role: stored_weights(stored[role]) for role in settings.networks}, "The parent")
    except UserError as mismatch:
        lines = [line for key, line in changes.items() if key.endswith(_SHAPING_KEYS)]
        raise _refusal("the shape of a weight", [*lines, f"  {mismatch}"]) from None

    other_data = data_change(split, builder.data)
    if other_data:
        logger.warning("The data is not the parent's (%s), which may have learned from held-out images.", other_data)
    if other_data or "method.name" in changes or isinstance(settings.method, Curating):  # which chooses again
        stored = stored | {"memory": {}}
    # With other stages, the teacher's schedule must still end where its stage does.
    shift = _teachers_steps(settings, checkpoint.step) - _teachers_steps(before, checkpoint.step)
    state = builder.carried_over(weights, stored, teacher_shift=shift)

    if other_data or any(key.startswith("data.") or key.endswith(_SHAPING_KEYS) for key in changes):
        return state, Student.of(state)  # the parent's scores may not be comparable
    return state, Student(**checkpoint.tree["delivered"])


def _teachers_steps(settings: Settings, step: int) -> int:
    """Returns how many updates the teacher has had by `step`."""
    stage = settings.method_steps
    return len(range(stage.start, min(step, stage.stop))) if settings.method.teacher == "learns" else 0


def _refusal(what: str, causes: list[str]) -> UserError:
    advice = f"A fork cannot change {what}. To start from the parent's weights alone, set student.init in a new run."
    return UserError("\n".join([advice, *causes]))
