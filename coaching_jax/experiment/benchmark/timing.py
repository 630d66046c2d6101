"""Times steps and evaluations, by the same way that a run takes them."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from coaching_jax.core.batch import Batch, View
from coaching_jax.core.learner import Learner, Metrics
from coaching_jax.data.collection import Arrays
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.data.settings import Framing
from coaching_jax.experiment.benchmark.flops import count_flops
from coaching_jax.methods.interface import Method, State
from coaching_jax.training.evaluation import batch_size_per_device, evaluate
from coaching_jax.training.stages import Stages
from coaching_jax.training.stepper import Call, Stepper
from coaching_jax.training.window import Window

SECONDS = 4.0  # that a method's steps are timed for
_ENDLESS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class StepCost:
    """Of one step of a method, on average."""

    seconds: float
    input_seconds: float  # of those, waiting for data
    flops: float  # on all devices together
    compile_seconds: float  # once for all its steps


def time_steps(stepper: Stepper, method: Method, state: State, seconds: float) -> tuple[StepCost, State]:
    """`state` is donated."""
    endless = dataclasses.replace(
        stepper,
        settings=dataclasses.replace(stepper.settings, steps=_ENDLESS),
        stages=Stages(method, _ENDLESS, start=0, stop=_ENDLESS),
    )
    cycle = method.cycle()
    flops: dict[Method, float] = {}
    compile_seconds = 0.0
    with endless.calls(0) as calls:
        while len(flops) < len(set(cycle)):
            call = next(calls)
            if call.method not in flops:
                started = time.perf_counter()
                traced = endless.trace(state, call)
                traced.lower().compile()
                compile_seconds += time.perf_counter() - started
                flops[call.method] = count_flops(traced.jaxpr.jaxpr)
            state, _ = endless.take(state, call)
        _, state = _take(endless, calls, state, 2 * stepper.settings.steps_per_call)  # compiles what is around it
        trial, state = _take(endless, calls, state, len(cycle))
        cycles = math.ceil(seconds * trial["steps_per_second"] / len(cycle))
        cycles = int(multihost_utils.broadcast_one_to_all(np.int32(cycles)))  # every host must take the same steps
        row, state = _take(endless, calls, state, cycles * len(cycle))
    step_seconds = 1 / row["steps_per_second"]
    mean_flops = sum(flops[kind] for kind in cycle) / len(cycle)
    return StepCost(step_seconds, row["data_wait_share"] * step_seconds, mean_flops, compile_seconds), state


def time_augmentation(stepper: Stepper, method: Method, state: State) -> tuple[float, State]:
    """Seconds a step: those of a step that only makes the method's views, less those of one that makes none."""
    with_views, state = time_steps(stepper, _OnlyViews(method.views), state, SECONDS / 8)
    without, state = time_steps(stepper, _OnlyViews(()), state, SECONDS / 8)
    return max(0.0, with_views.seconds - without.seconds), state


def time_evaluation(learner: Learner, framing: Framing, mesh: Mesh) -> float:
    """Seconds for each image, once it is decoded."""
    count = batch_size_per_device(framing.size) * mesh.size
    pixels = np.zeros((count, framing.size, framing.size, framing.channels), np.uint8)
    classes = tuple(map(str, range(learner.num_classes)))
    images = Arrays(origin="made-up images", classes=classes, labels=np.zeros(count, np.int32), pixels=pixels)
    examples = EvaluationSet.of(images, framing)
    evaluate(learner.network, learner.weights(), examples, mesh)  # compiles
    started = time.perf_counter()
    evaluate(learner.network, learner.weights(), examples, mesh)
    return (time.perf_counter() - started) / count


def _take(stepper: Stepper, calls: Iterator[Call], state: State, steps: int) -> tuple[dict[str, Any], State]:
    """At least `steps` steps, and the row that the log would have for them."""
    jax.block_until_ready(state)
    window = Window(0, stepper.source.withheld_labels)
    taken = 0
    while taken < steps:
        with window.waiting_for_data():
            call = next(calls)
        state, measured = stepper.take(state, call)
        window.add(measured)
        taken += call.steps
    return window.row(taken), state


@dataclasses.dataclass(frozen=True)
class _OnlyViews(Method):
    wanted: tuple[View, ...]

    @property
    def views(self) -> tuple[View, ...]:
        return self.wanted

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        # Without the barrier, the compiler would fuse the views into their means and never store them.
        views = jax.lax.optimization_barrier(batch.views)
        return state, {"labels": batch.labels.mean(), **{name: view.mean() for name, view in views.items()}}
