"""The training loop, for every method and every data set."""

import contextlib
import dataclasses
import itertools
import statistics
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from coaching_jax.core.learner import Tree
from coaching_jax.methods.interface import State
from coaching_jax.support.errors import Collapsed, Diverged, Interrupted
from coaching_jax.training.checkpoints import CheckpointWriter
from coaching_jax.training.evaluation import evaluate
from coaching_jax.training.interrupts import Interrupts
from coaching_jax.training.log_files import Row, rows_up_to
from coaching_jax.training.logs import Logs
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.sharding import gather
from coaching_jax.training.step import is_finite
from coaching_jax.training.stepper import Stepper
from coaching_jax.training.watch import Watch
from coaching_jax.training.window import Window

NOT_SCORED = -1.0
_SCORED = ("labeled", "validation")  # the test images wait until the run has finished


class Delivered(NamedTuple):
    """The student's weights that the run delivers so far. Field names are keys in every checkpoint."""

    weights: Tree
    step: np.ndarray
    top1: np.ndarray  # on validation, or NOT_SCORED if these are simply the latest weights

    @classmethod
    def of(cls, state: State, top1: float = NOT_SCORED) -> "Delivered":
        weights, step = gather((state.student.weights(), state.step))
        return cls(weights, step, np.array(top1))


@dataclasses.dataclass(frozen=True)
class Loop:
    stepper: Stepper
    run: RunDirectory

    def train(self, state: State, delivered: Delivered | None) -> Delivered:
        """Takes the remaining steps. `state` is donated. `delivered` comes from the checkpoint, if there was one."""
        settings = self.stepper.settings
        source = self.stepper.source
        step = int(jax.device_get(state.step))
        watch = Watch(self.stepper.stages, state, source.summary.classes, source.pool_shares)
        for row in rows_up_to(self.run.metrics, step):
            watch.observe(row)
        with (
            Interrupts() as interrupts,
            self.stepper.calls(step) as calls,
            CheckpointWriter(self.run.checkpoints, settings.keep_checkpoints) as checkpoints,
            Logs(self.run, step, settings.steps, source.summary.classes) as logs,
            contextlib.closing(_Profiler(self.run, step, settings.profile_steps)) as profiler,
        ):
            if delivered is None:
                # A warm start competes too, so that training on cannot deliver a model that validates worse.
                row = self._evaluate(state, _SCORED) if state.student.settings.init != "none" else {}
                delivered = self._select(Delivered.of(state), state, row)
                if row:
                    row = {"step": 0, **row}
                    watch.observe(row)
                    logs.write(row)
            window = Window(step, source.withheld_labels)
            while step < settings.steps and not self._must_stop(watch):
                profiler.at(step, state)
                with window.waiting_for_data():
                    call = next(calls)
                state, measured = self.stepper.take(state, call)
                window.add(measured)
                step += call.steps
                logs.advance(call.steps)

                stop_signal = interrupts.poll()
                evaluates = settings.is_due(step, settings.eval_every)
                saves = settings.is_due(step, settings.checkpoint_every) or stop_signal
                if not (evaluates or saves or settings.is_due(step, settings.log_every)):
                    continue
                row = window.row(step) | source.counts()
                if not is_finite((state, window.averages)):
                    raise Diverged(
                        f"Training diverged: a NaN or an infinity arose between steps {window.first_step} and "
                        f"{step}. No checkpoint holds it. Lower the learning rate or set clip_norm, in a new directory."
                    )
                if evaluates or step % settings.check_every == 0:
                    row |= self._evaluate(state, _SCORED if evaluates else watch.splits_to_score(row))
                watch.observe(row)
                logs.write(row)
                saves = saves or self._must_stop(watch)
                if evaluates or saves:
                    logs.publish()
                    delivered = self._select(delivered, state, row)
                if saves:
                    checkpoints.mark_sound_up_to(watch.last_sound_step)
                    checkpoints.save(step, {"state": state, "delivered": delivered})
                if stop_signal:
                    raise Interrupted(step, stop_signal)
                window = Window(step, source.withheld_labels)
            if self._must_stop(watch):
                checkpoints.mark_sound_up_to(watch.last_sound_step)  # a resumed run may stop without a save
                raise self._collapsed(watch, step, checkpoints.last_sound())
        stop_signal = interrupts.poll()
        if stop_signal:  # it came during the last save, and must still stop a series of runs
            raise Interrupted(step, stop_signal)
        return delivered

    def _must_stop(self, watch: Watch) -> bool:
        return self.stepper.settings.stop_on_collapse and watch.failure is not None

    def _collapsed(self, watch: Watch, step: int, sound: epath.Path | None) -> Collapsed:
        checkpoint = f"The last sound checkpoint is {sound}." if sound else "It has no sound checkpoint."
        return Collapsed(
            f"{watch.failure} The run was stopped at step {step}. {checkpoint} Change the settings in a new "
            "directory, or go on regardless with stop_on_collapse=false.",
            str(self.run.path),
        )

    def _evaluate(self, state: State, names: tuple[str, ...]) -> Row:
        row: Row = {}
        sets = self.stepper.source.evaluation_sets
        for (prefix, learner), name in itertools.product((("", state.student), ("teacher_", state.teacher)), names):
            if learner and name in sets:
                score = evaluate(learner.network, learner.weights(), sets[name], self.stepper.mesh)
                row |= {f"{prefix}{name}_{measure}": score[measure] for measure in ("top1", "loss")}
                row[f"{prefix}{name}_balanced_top1"] = statistics.fmean(score["recall"].values())
        return row

    def _select(self, delivered: Delivered, state: State, row: Row) -> Delivered:
        """The best weights on validation, the later of equals; or the latest, while none has been scored."""
        top1 = row.get("validation_top1", NOT_SCORED) if self.stepper.settings.select == "best" else NOT_SCORED
        return Delivered.of(state, top1) if top1 >= delivered.top1 else delivered


class _Profiler:
    """Traces `length` steps for TensorBoard's profiler, after the first call has compiled the step."""

    def __init__(self, run: RunDirectory, first_step: int, length: int) -> None:
        self._directory = str(run.path)
        self._first_step = first_step
        self._length = length
        self._last_step: int | None = None

    def at(self, step: int, state: State) -> None:
        if self._last_step is None and self._length and step > self._first_step:
            jax.block_until_ready(state)
            jax.profiler.start_trace(self._directory)
            self._last_step = step + self._length
        elif self._last_step is not None and step >= self._last_step:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if self._last_step is not None:
            jax.profiler.stop_trace()
        self._last_step = None
        self._length = 0
