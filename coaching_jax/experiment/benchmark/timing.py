"""Times steps and evaluations, taken in the same way as a run takes them, and counts a step's operations."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh

from coaching_jax.core.batch import Batch, View
from coaching_jax.core.learner import Learner, Metrics
from coaching_jax.data.collection import Arrays, LazyArray
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.data.settings import Framing
from coaching_jax.data.source import Source
from coaching_jax.methods.interface import Method, State
from coaching_jax.training.evaluation import batch_size_per_device, evaluate
from coaching_jax.training.settings import Settings
from coaching_jax.training.trainer import Call, Trainer
from coaching_jax.training.window import Window

SECONDS = 4.0  # that a method's steps are timed for
_ENDLESS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The mean cost of one step of a method."""

    seconds: float
    input_seconds: float  # of those, waiting for data
    flops: float  # on all devices together
    compile_seconds: float  # once for all its steps


def time_steps(settings: Settings, source: Source, mesh: Mesh, state: State, seconds: float) -> tuple[StepCost, State]:
    """Times the method's steps for about so many seconds. `state` is donated."""
    endless = dataclasses.replace(settings, steps=_ENDLESS, start_on_labels=0, end_on_labels=0)
    trainer = Trainer(endless, source, mesh, state)
    cycle = settings.method.cycle()
    flops: dict[Method, float] = {}
    compile_seconds = 0.0
    with trainer.calls() as calls:
        while len(flops) < len(set(cycle)):
            call = next(calls)
            if call.method not in flops:
                started = time.perf_counter()
                traced = trainer.compiled_step.trace(state, *call.arguments)
                traced.lower().compile()
                compile_seconds += time.perf_counter() - started
                flops[call.method] = count_flops(traced.jaxpr.jaxpr)
            state, _ = trainer.take(state, call)
        _, state = _take(trainer, calls, state, 2 * settings.steps_per_call)  # compiles what is around the step
        trial, state = _take(trainer, calls, state, len(cycle))
        cycles = math.ceil(seconds * trial["steps_per_second"] / len(cycle))
        cycles = int(multihost_utils.broadcast_one_to_all(np.int32(cycles)))  # every host must take the same steps
        row, state = _take(trainer, calls, state, cycles * len(cycle))
    step_seconds = 1 / row["steps_per_second"]
    mean_flops = sum(flops[kind] for kind in cycle) / len(cycle)
    return StepCost(step_seconds, row["data_wait_share"] * step_seconds, mean_flops, compile_seconds), state


def time_augmentation(settings: Settings, source: Source, mesh: Mesh, state: State) -> tuple[float, State]:
    """Returns the seconds of a step that only makes the method's views, less those of a step that makes none."""
    seconds = {}
    for makes_views in (True, False):
        method = _OnlyViews(settings.method.views, makes_views)
        only_views = dataclasses.replace(settings, method=method, start_from_teacher=False)
        cost, state = time_steps(only_views, source, mesh, state, SECONDS / 8)
        seconds[makes_views] = cost.seconds
    return max(0.0, seconds[True] - seconds[False]), state


def time_evaluation(learner: Learner, framing: Framing, mesh: Mesh) -> float:
    """Returns the seconds for each image, once it is decoded."""
    count = batch_size_per_device(framing.size, mesh) * mesh.size
    pixels = np.zeros((count, framing.size, framing.size, framing.channels), np.uint8)
    classes = tuple(map(str, range(learner.num_classes)))
    images = Arrays(
        origin="made-up images", classes=classes, labels=np.zeros(count, np.int32), array=LazyArray.of(pixels)
    )
    examples = EvaluationSet.of(images, framing)
    evaluate(learner.network, learner.weights(), examples, mesh)  # compiles
    started = time.perf_counter()
    evaluate(learner.network, learner.weights(), examples, mesh)
    return (time.perf_counter() - started) / count


def _take(trainer: Trainer, calls: Iterator[Call], state: State, steps: int) -> tuple[dict[str, Any], State]:
    """Takes at least `steps` steps, and returns the row that the log would have for them."""
    jax.block_until_ready(state)
    window = Window(0, trainer.source.withheld_labels)
    taken = 0
    while taken < steps:
        with window.waiting_for_data():
            call = next(calls)
        state, measured = trainer.take(state, call)
        window.add(measured)
        taken += call.steps
    return window.row(taken), state


@dataclasses.dataclass(frozen=True)
class _OnlyViews(Method):
    wanted: tuple[View, ...]
    makes_views: bool  # if not, it is fed the same, and the compiler drops the views

    @property
    def views(self) -> tuple[View, ...]:
        return self.wanted

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        # Without the barrier, the compiler would fuse the views into their means and never store them.
        views = jax.lax.optimization_barrier(batch.views if self.makes_views else {})
        return state, {"labels": batch.labels.mean(), **{name: view.mean() for name, view in views.items()}}


def count_flops(program: Jaxpr) -> float:
    """Of its matrix products and convolutions, on all devices together. A loop of unknown length counts once."""
    needed, _ = dce_jaxpr(program, used_outputs=True)
    return sum(_flops_of(operation) for operation in needed.eqns)


def _flops_of(operation: JaxprEqn) -> float:
    name = operation.primitive.name
    if name in ("dot_general", "conv_general_dilated"):
        outputs = math.prod(_shape(operation.outvars[0]))
        return 2 * outputs * _terms_per_output(operation)  # a multiplication and an addition for each
    inner = [count_flops(program) for program in jaxprs_in_params(operation.params)]
    if name == "cond":
        return max(inner)
    repeats = operation.params["length"] if name == "scan" else 1
    return repeats * sum(inner)


def _terms_per_output(product: JaxprEqn) -> float:
    second_shape = _shape(product.invars[1])
    layout = product.params["dimension_numbers"]
    if product.primitive.name == "dot_general":
        (_, summed_axes), _ = layout
        return math.prod(second_shape[axis] for axis in summed_axes)
    _, *summed_axes = layout.rhs_spec
    # The gradient of a strided convolution spreads its input out with zeros, which need no arithmetic.
    return math.prod(second_shape[axis] for axis in summed_axes) / math.prod(product.params["lhs_dilation"])


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape
