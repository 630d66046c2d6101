"""The compiled step: from indices or uint8 images to the next state, with no return to the host."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from clu import metrics as clu_metrics
from jax.sharding import Mesh, NamedSharding

from coaching_jax.augment.views import AugmentSettings, make_views
from coaching_jax.core.batch import RawBatch
from coaching_jax.core.diagnostics import PSEUDO_LABELS
from coaching_jax.methods.interface import Method, State
from coaching_jax.models.network import full_precision
from coaching_jax.support import compiler
from coaching_jax.training import dials
from coaching_jax.training.mesh import replicated, split_on, to_devices
from coaching_jax.training.sharding import Sharding, state_shardings

Averages = dict[str, clu_metrics.Average]
Assemble = Callable[[Any, Any], RawBatch]

UNUSED = -1


class PseudoLabels(NamedTuple):
    """Each has a row for each of `steps_per_call`, which holds UNUSED if that step was not taken."""

    indices: jax.Array  # into the pool
    classes: jax.Array


class Measured(NamedTuple):
    """What one call reports."""

    averages: Averages
    pseudo_labels: PseudoLabels | None


class Step:
    """`(state, key, resident, fed, count) -> (state, measured)`, which takes `count` steps and donates `state`.

    `fed` has a leading axis of `steps_per_call`, of which the first `count` entries are used.
    Every state must have the settings and the shapes of `like`.
    """

    def __init__(
        self,
        method: Method,
        like: State,
        augment: AugmentSettings,
        assemble: Assemble,
        mesh: Mesh,
        steps_per_call: int,
        sharding: Sharding = "replicated",
    ) -> None:
        self._mesh = mesh
        self._values = np.array(dials.read(method, like), np.float32)
        self._own = jax.tree.map(lambda _: None, like)  # its settings, without its arrays
        neutral_method, self._neutral = dials.turned(method, self._own, itertools.repeat(1.0))
        shardings, structure = jax.tree.flatten(state_shardings(self._neutralised(like), mesh, sharding))
        self._jitted = jit_step(neutral_method, augment, assemble, mesh, steps_per_call, structure, tuple(shardings))

    def __call__(self, state: State, *arguments: Any) -> tuple[State, Measured]:
        state, measured = self._jitted(self._neutralised(state), self._values_on_devices, *arguments)
        return dials.with_settings_of(self._own, state), measured

    def trace(self, state: State, *arguments: Any) -> jax.stages.Traced:
        values = jax.ShapeDtypeStruct(self._values.shape, self._values.dtype, sharding=replicated(self._mesh))
        return self._jitted.trace(self._neutralised(state), values, *arguments)

    def _neutralised(self, state: State) -> State:
        return dials.with_settings_of(self._neutral, state)

    @functools.cached_property
    def _values_on_devices(self) -> jax.Array:
        return to_devices(self._values, replicated(self._mesh))


@functools.lru_cache(maxsize=32)  # runs that differ only in their seeds and dials share one compilation
def jit_step(
    neutral_method: Method,
    augment: AugmentSettings,
    assemble: Assemble,
    mesh: Mesh,
    steps_per_call: int,
    structure: Any,
    shardings: tuple[NamedSharding, ...],
) -> Any:
    @jax.jit
    def one_step(
        neutral: State, values: jax.Array, key: jax.Array, resident: Any, fed: Any, index: jax.Array
    ) -> tuple[State, Measured]:
        method, state = dials.turned(neutral_method, neutral, iter(values))
        view_key, method_key = jax.random.split(jax.random.fold_in(key, state.step))
        with full_precision(state.student.network.backbone.dtype):
            raw = assemble(resident, jax.tree.map(lambda steps: steps[index], fed))
            batch = jax.lax.with_sharding_constraint(make_views(raw, method.views, augment, view_key), split_on(mesh))
            state, metrics = method.step(state, batch, method_key)
        pseudo_labels = None
        if PSEUDO_LABELS in metrics:
            pseudo_labels = PseudoLabels(batch.places[None], metrics.pop(PSEUDO_LABELS)[None])
        averages = {name: clu_metrics.Average(value, jnp.ones((), jnp.int32)) for name, value in metrics.items()}
        return dials.with_settings_of(neutral, state.replace(step=state.step + 1)), Measured(averages, pseudo_labels)

    def steps(
        state: State, values: jax.Array, key: jax.Array, resident: Any, fed: Any, count: jax.Array
    ) -> tuple[State, Measured]:
        first = jnp.zeros_like(count)
        if steps_per_call == 1:  # no loop: inside one, a CPU's convolutions are many times slower
            return one_step(state, values, key, resident, fed, first)

        def body(index: jax.Array, carry: tuple[State, Measured]) -> tuple[State, Measured]:
            state, earlier = carry
            state, now = one_step(state, values, key, resident, fed, index)
            rows = jax.tree.map(lambda rows, row: rows.at[index].set(row[0]), earlier.pseudo_labels, now.pseudo_labels)
            return state, Measured(merge(earlier.averages, now.averages), rows)

        def unused_rows(row: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.full((steps_per_call, row.shape[1]), UNUSED, row.dtype)

        _, shapes = one_step.eval_shape(state, values, key, resident, fed, first)
        averages = jax.tree.map(jnp.zeros_like, shapes.averages)
        nothing = Measured(averages, jax.tree.map(unused_rows, shapes.pseudo_labels))
        return jax.lax.fori_loop(first, count, body, (state, nothing))

    everywhere = replicated(mesh)
    of_state = jax.tree.unflatten(structure, shardings)
    of_measured: Any = (everywhere, fed_sharding(mesh))  # each pseudo label stays on the device of its image
    return jax.jit(
        steps,
        in_shardings=(of_state, everywhere, everywhere, everywhere, fed_sharding(mesh), everywhere),
        out_shardings=(of_state, Measured(*of_measured)),
        donate_argnums=0,
        compiler_options=compiler.options(mesh.devices.flat[0].platform),
    )


def fed_sharding(mesh: Mesh) -> NamedSharding:
    return split_on(mesh, axis=1)


@jax.jit
def merge(earlier: Averages, later: Averages) -> Averages:
    """Steps of different stages report different metrics. Each is averaged over the steps that reported it."""
    shared = {name: average.merge(later[name]) for name, average in earlier.items() if name in later}
    return earlier | later | shared


def is_finite(tree: Any) -> bool:
    """Waits for the devices."""
    return bool(jax.device_get(_all_finite(jax.tree.leaves(tree))))


@jax.jit
def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(array).all() for array in arrays]))
