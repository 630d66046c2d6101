"""Trains a linear head on feature vectors, in memory: the method's own `step`, for all its steps, under one `jit`."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from coaching_jax.augment.features import make_feature_views
from coaching_jax.core.batch import RawBatch
from coaching_jax.core.diagnostics import PSEUDO_LABELS
from coaching_jax.core.learner import Metrics, Tree
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.inference.forward import power_of_two
from coaching_jax.methods.coaching import Coaching
from coaching_jax.methods.interface import Curating, Method, State
from coaching_jax.models.network import Network, full_precision
from coaching_jax.models.projection import NoBackbone
from coaching_jax.support import compiler
from coaching_jax.support.errors import Diverged
from coaching_jax.training.course import Course

# Features are padded with zeros to a few shapes, so that folds and later fits share one compilation.
_MIN_ROWS = 1024
_COLUMNS_MULTIPLE = 128


@dataclasses.dataclass(frozen=True)
class Phase:
    course: Course
    batch_size: int
    unlabeled_batch_size: int
    dropout: float  # of the strong view
    labeled_view: Literal["weak", "strong"]


@dataclasses.dataclass(frozen=True)
class HeadRecipe:
    method: Phase
    finetuning: Phase  # on the labels alone
    seed: int


class Head(NamedTuple):
    """Logits are features times a kernel, of shape (features, classes)."""

    kernel: np.ndarray
    metrics: dict[str, np.ndarray]  # for each step of the method; NaN at a step that does not report it


def fit_head(
    features: np.ndarray, labels: np.ndarray, pool: np.ndarray, teacher: np.ndarray, recipe: HeadRecipe, feedback: bool
) -> Head:
    """Trains a student from zero, beside a teacher if the method has one, and then fine-tunes it.

    Args:
        features: float32, of shape (rows, features).
        labels: for each row, its class or NO_LABEL.
        pool: the rows to draw as unlabeled examples.
        teacher: the teacher's first kernel, of shape (features, classes).
        recipe: the method, the optimizers and the seed.
        feedback: if not, Coaching's is switched off, with the same draws and the same compilation.

    Raises:
        Diverged: if a NaN or an infinity arose.
    """
    count, width = features.shape
    rows = max(_MIN_ROWS, power_of_two(count))
    padded = np.pad(features, ((0, rows - count), (0, -width % _COLUMNS_MULTIPLE)))
    first_teacher = np.pad(teacher, ((0, -width % _COLUMNS_MULTIPLE), (0, 0)))

    memory = None
    method = recipe.method.course.stages.method
    if isinstance(method, Curating):
        empty = jax.device_get(_first_state(recipe.method.course, first_teacher, first_teacher, rows).memory)
        memory = method.curate(empty, [(pool, softmax(features[pool] @ teacher, axis=-1))])
        pool = method.curated(memory)

    random = np.random.default_rng(recipe.seed)
    phases = (recipe.method, recipe.finetuning)
    draws = [_draw(phase, labels, pool, random) for phase in phases]
    trained = _compiled()(*phases, padded, first_teacher, memory, *draws, recipe.seed, np.float32(feedback))
    tuned, metrics = jax.device_get(trained)
    if not np.isfinite(tuned).all():
        raise Diverged
    return Head(tuned[:width], metrics)


class _Draws(NamedTuple):
    """Each has a row for each step."""

    labeled: Any
    labels: Any
    unlabeled: Any


def _draw(phase: Phase, labels: np.ndarray, pool: np.ndarray, random: np.random.Generator) -> _Draws:
    steps = phase.course.stages.steps

    def batches(rows: np.ndarray, size: int) -> np.ndarray:
        passes = np.tile(rows.astype(np.int32), (math.ceil(steps * size / len(rows)), 1))
        return random.permuted(passes, axis=1).ravel()[: steps * size].reshape(steps, size)

    labeled = batches(np.flatnonzero(labels != NO_LABEL), phase.batch_size)
    return _Draws(labeled, labels[labeled].astype(np.int32), batches(pool, phase.unlabeled_batch_size))


@functools.cache
def _compiled() -> Any:
    return jax.jit(_train, static_argnums=(0, 1), compiler_options=compiler.options(jax.default_backend(), False))


def _train(
    method: Phase,
    finetuning: Phase,
    features: jax.Array,
    teacher: jax.Array,
    memory: Tree | None,
    draws: _Draws,
    finetuning_draws: _Draws,
    seed: jax.Array,
    feedback: jax.Array,
) -> tuple[jax.Array, Metrics]:
    method_key, finetuning_key = jax.random.split(jax.random.key(seed))
    state = _first_state(method.course, jnp.zeros_like(teacher), teacher, len(features))
    if memory is not None:
        state = state.replace(memory=memory)
    taught, metrics = _take_steps(method, state, features, draws, method_key, feedback)
    state = _first_state(finetuning.course, _kernel_of(taught), teacher, len(features))
    tuned, _ = _take_steps(finetuning, state, features, finetuning_draws, finetuning_key, feedback)
    return _kernel_of(tuned), metrics


def _first_state(course: Course, student: Any, teacher: Any, rows: int) -> State:
    width, num_classes = teacher.shape
    as_they_are = {"pixel_mean": np.zeros(width, np.float32), "pixel_std": np.ones(width, np.float32)}
    networks = {}
    weights = {}
    for role, settings, kernel in (("student", course.student, student), ("teacher", course.teacher, teacher)):
        if settings is not None:
            networks[role] = Network(NoBackbone(), num_classes, settings.dropout)
            weights[role] = {"params": {"head": {"kernel": kernel}}, "constants": as_they_are}
    return course.first_state(networks, weights, rows)


def _take_steps(
    phase: Phase, state: State, features: jax.Array, draws: _Draws, key: jax.Array, feedback: jax.Array
) -> tuple[State, Metrics]:
    """The last state, and each step's metrics."""
    stages = phase.course.stages
    methods = [stages.at(step) for step in range(stages.steps)]
    kinds = list(dict.fromkeys(methods))
    schedule: Any = np.array([kinds.index(method) for method in methods])

    def step_of(method: Method, state: State, drawn: _Draws) -> tuple[State, Metrics]:
        view_key, method_key = jax.random.split(jax.random.fold_in(key, state.step))
        raw = RawBatch(features[drawn.labeled], drawn.labels, features[drawn.unlabeled], drawn.unlabeled)
        batch = make_feature_views(raw, method.views, phase.dropout, phase.labeled_view, view_key)
        if isinstance(method, Coaching):
            method = dataclasses.replace(method, feedback_weight=feedback * method.feedback_weight)  # type: ignore[arg-type]
        state, metrics = method.step(state, batch, method_key)
        metrics.pop(PSEUDO_LABELS, None)  # a fit's pool has no true labels to score them by
        return state.replace(step=state.step + 1), metrics

    def step(state: State, inputs: tuple[jax.Array, _Draws]) -> tuple[State, Metrics]:
        kind, drawn = inputs
        return _switch(kind, [functools.partial(step_of, method) for method in kinds], state, drawn)

    with full_precision(jnp.float32):
        return jax.lax.scan(step, state, (schedule, draws))


def _kernel_of(state: State) -> jax.Array:
    return state.student.weights()["params"]["head"]["kernel"]


def _switch(kind: jax.Array, steps: list[Any], *arguments: Any) -> tuple[State, Metrics]:
    """As `lax.switch`, for steps that report different metrics."""
    if len(steps) == 1:
        return steps[0](*arguments)
    missing: Metrics = {}
    for step in steps:
        shapes = jax.eval_shape(step, *arguments)[1]
        missing |= {name: jnp.full(shape.shape, jnp.nan, jnp.float32) for name, shape in shapes.items()}

    def with_all_metrics(step: Any, *arguments: Any) -> tuple[State, Metrics]:
        state, metrics = step(*arguments)
        return state, missing | {name: value.astype(jnp.float32) for name, value in metrics.items()}

    return jax.lax.switch(kind, [functools.partial(with_all_metrics, step) for step in steps], *arguments)
