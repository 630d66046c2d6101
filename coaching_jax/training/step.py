"""The compiled step: from indices or uint8 images to the next state, with no return to the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from clu import metrics as clu_metrics
from jax.sharding import Mesh, NamedSharding

from coaching_jax.augment.views import AugmentSettings, make_views
from coaching_jax.batch import RawBatch
from coaching_jax.methods.interface import Method, State
from coaching_jax.training import compiler
from coaching_jax.training.mesh import replicated, split_on

Averages = dict[str, clu_metrics.Average]


@functools.lru_cache(maxsize=32)  # runs that differ only in their seeds share one compilation
def compile_step(
    method: Method, augment: AugmentSettings, assemble: Callable[[Any, Any], RawBatch], mesh: Mesh, steps_per_call: int
) -> Any:
    """A jitted `(state, key, resident, fed, count) -> (state, averages)` that takes `count` steps and donates `state`.

    `fed` has a leading axis of `steps_per_call`, of which the first `count` entries are used.
    """

    @jax.jit
    def one_step(state: State, key: jax.Array, resident: Any, fed: Any, index: jax.Array) -> tuple[State, Averages]:
        view_key, method_key = jax.random.split(jax.random.fold_in(key, state.step))
        raw = assemble(resident, jax.tree.map(lambda steps: steps[index], fed))
        batch = jax.lax.with_sharding_constraint(make_views(raw, method.views, augment, view_key), split_on(mesh))
        state, metrics = method.step(state, batch, method_key)
        averages = {name: clu_metrics.Average(value, jnp.ones((), jnp.int32)) for name, value in metrics.items()}
        return state.replace(step=state.step + 1), averages

    def steps(state: State, key: jax.Array, resident: Any, fed: Any, count: jax.Array) -> tuple[State, Averages]:
        first = jnp.zeros_like(count)
        if steps_per_call == 1:  # no loop: inside one, a CPU's convolutions are many times slower
            return one_step(state, key, resident, fed, first)

        def body(index: jax.Array, carry: tuple[State, Averages]) -> tuple[State, Averages]:
            state, averages = one_step(carry[0], key, resident, fed, index)
            return state, merge(carry[1], averages)

        nothing = jax.tree.map(jnp.zeros_like, one_step.eval_shape(state, key, resident, fed, first)[1])
        return jax.lax.fori_loop(first, count, body, (state, nothing))

    everywhere = replicated(mesh)
    in_shardings = (everywhere, everywhere, everywhere, fed_sharding(mesh), everywhere)
    options = compiler.options(mesh.devices.flat[0].platform)
    return jax.jit(
        steps, in_shardings=in_shardings, out_shardings=everywhere, donate_argnums=0, compiler_options=options
    )


def fed_sharding(mesh: Mesh) -> NamedSharding:
    return split_on(mesh, axis=1)


@jax.jit
def merge(earlier: Averages, later: Averages) -> Averages:
    """Steps of different stages report different metrics. Each is averaged over the steps that reported it."""
    shared = {name: average.merge(later[name]) for name, average in earlier.items() if name in later}
    return earlier | later | shared


@jax.jit
def is_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))
