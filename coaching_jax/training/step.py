"""The compiled step: from indices or uint8 images to the next state, with no return to the host."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from clu import metrics as clu_metrics
from flax import struct
from jax.sharding import Mesh, NamedSharding

from coaching_jax.augment.views import AugmentSettings, make_views
from coaching_jax.core.batch import RawBatch
from coaching_jax.core.diagnostics import PSEUDO_LABELS, pool_metrics
from coaching_jax.core.learner import Metrics
from coaching_jax.methods.interface import Method, State
from coaching_jax.models.network import full_precision
from coaching_jax.support import compiler
from coaching_jax.training.mesh import platform_of, replicated, split_on, state_shardings
from coaching_jax.training.settings import Settings

Assemble = Callable[[Any, Any], RawBatch]

UNUSED = -1


class Averages(struct.PyTreeNode):
    """Metrics over some steps. They share one array, since the host spends time on each array that a step returns."""

    packed: clu_metrics.Average
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False)  # of each metric, by its name

    @classmethod
    def of_step(cls, metrics: Metrics) -> "Averages":
        values = jnp.concatenate([jnp.ravel(value) for value in metrics.values()] or [jnp.zeros(0)], dtype=float)
        shapes = tuple((name, jnp.shape(value)) for name, value in metrics.items())
        return cls(clu_metrics.Average(values, jnp.ones((), jnp.int32)), shapes)

    def merge(self, later: "Averages") -> "Averages":
        return self.replace(packed=self.packed.merge(later.packed))

    def totals(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([math.prod(shape) for _, shape in self.shapes], dtype=int)
        parts = np.split(np.asarray(self.packed.total), ends)
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes, parts, strict=False)}


class PseudoLabels(NamedTuple):
    """Each array has a row for each of `steps_per_call`, which holds UNUSED if that step was not taken."""

    indices: jax.Array  # into the pool
    classes: jax.Array


class Measured(NamedTuple):
    """What one call of the compiled step reports."""

    averages: Averages
    pseudo_labels: PseudoLabels | None


class Recipe(NamedTuple):
    """The settings that the step takes as arguments. Their traced hyperparameters can change without a compilation."""

    method: Method
    augment: AugmentSettings

    def as_arrays(self) -> "Recipe":
        return jax.tree.map(np.asarray, self)


def make_step(settings: Settings, state: State, assemble: Assemble, mesh: Mesh) -> Any:
    """Returns the jitted `(state, recipe, key, resident, fed, count) -> (state, measured)`, which donates the state.

    It takes `count` steps. `fed` has a leading axis of `steps_per_call`, of which the first `count` entries are used.
    `resident` and `fed` are what the source's `assemble` makes a batch from.
    """
    shardings, structure = jax.tree.flatten(state_shardings(state, mesh, settings.sharding))
    has_backbone = settings.student.arch != "none"
    layout = (mesh, settings.steps_per_call, structure, tuple(shardings))
    return jit_step(assemble, has_backbone, *layout)


@functools.lru_cache(maxsize=32)  # runs that differ only in seeds and traced hyperparameters share one compilation
def jit_step(
    assemble: Assemble,
    has_backbone: bool,
    mesh: Mesh,
    steps_per_call: int,
    structure: Any,
    shardings: tuple[NamedSharding, ...],
) -> Any:
    @jax.jit
    def one_step(state: State, recipe: Recipe, key: jax.Array, resident: Any, fed: Any) -> tuple[State, Measured]:
        method, augment = recipe
        view_key, method_key = jax.random.split(jax.random.fold_in(key, state.step))
        with full_precision(state.student.network.backbone.dtype):
            batch = make_views(assemble(resident, fed), method.views, augment, view_key)
            batch = jax.lax.with_sharding_constraint(batch, split_on(mesh))
            state, metrics = method.step(state, batch, method_key)
        if "class_shares" in metrics:
            state = state.observing(metrics["class_shares"])
            metrics |= pool_metrics(state.student)
        pseudo_labels = None
        if PSEUDO_LABELS in metrics:
            pseudo_labels = PseudoLabels(batch.pool_indices[None], metrics.pop(PSEUDO_LABELS)[None])
        return state.replace(step=state.step + 1), Measured(Averages.of_step(metrics), pseudo_labels)

    def steps(
        state: State, recipe: Recipe, key: jax.Array, resident: Any, fed: Any, count: jax.Array
    ) -> tuple[State, Measured]:
        def inputs(index: jax.Array | int) -> tuple[Any, ...]:
            return recipe, key, resident, jax.tree.map(lambda array: array[index], fed)

        if steps_per_call == 1:  # no loop: inside one, a CPU's convolutions are many times slower
            return one_step(state, *inputs(0))

        def body(index: jax.Array, carry: tuple[State, Measured]) -> tuple[State, Measured]:
            state, earlier = carry
            state, now = one_step(state, *inputs(index))
            rows = jax.tree.map(lambda rows, row: rows.at[index].set(row[0]), earlier.pseudo_labels, now.pseudo_labels)
            return state, Measured(earlier.averages.merge(now.averages), rows)

        def unused_rows(row: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.full((steps_per_call, row.shape[1]), UNUSED, row.dtype)

        _, shapes = one_step.eval_shape(state, *inputs(0))
        averages = jax.tree.map(jnp.zeros_like, shapes.averages)
        nothing = Measured(averages, jax.tree.map(unused_rows, shapes.pseudo_labels))
        return jax.lax.fori_loop(jnp.zeros_like(count), count, body, (state, nothing))

    everywhere = replicated(mesh)
    of_state = jax.tree.unflatten(structure, shardings)
    of_measured: Any = (everywhere, fed_sharding(mesh))  # each pseudo label stays on the device of its image
    return jax.jit(
        steps,
        in_shardings=(of_state, everywhere, everywhere, everywhere, fed_sharding(mesh), everywhere),
        out_shardings=(of_state, Measured(*of_measured)),
        donate_argnums=0,
        compiler_options=compiler.options(platform_of(mesh), training=has_backbone),
    )


def fed_sharding(mesh: Mesh) -> NamedSharding:
    return split_on(mesh, axis=1)


def is_finite(tree: Any) -> bool:
    """Whether no array holds a NaN or an infinity. It waits for the devices."""
    return bool(jax.device_get(_all_finite(jax.tree.leaves(tree))))


@jax.jit
def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(array).all() for array in arrays]))
