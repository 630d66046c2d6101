"""Wraps a user's own optimizer, and finds out which estimators of the feedback are right under it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from coaching_jax.support.errors import UserError
from coaching_jax.support.own_functions import blaming, own_function

_PROBED_STEPS = 4
_PROBED_RATE = 0.01
_PROBED_GRADIENT_SIZE = 0.01


def own_optimizer(name: str, learning_rate: optax.Schedule) -> optax.GradientTransformation:
    """Builds the optimizer that `name` names. Its state holds only arrays that a checkpoint can store."""
    with blaming(name):
        optimizer = own_function(name, "learning_rate")(learning_rate)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise UserError(f"{name} must return an Optax transformation, and returns a {type(optimizer).__name__}.")

    def init(params: Any) -> Any:
        with blaming(name):
            return jax.tree.map(_to_stored, optimizer.init(params))

    def update(gradient: Any, stored: Any, params: Any = None) -> tuple[Any, Any]:
        with blaming(name):
            state = jax.tree.map(_from_stored, jax.eval_shape(optimizer.init, params), stored)
            change, state = optimizer.update(gradient, state, params)
            return change, jax.tree.map(_to_stored, state)

    return optax.GradientTransformation(init, update)


def _to_stored(array: jax.Array) -> jax.Array:
    """A checkpoint can hold neither a typed random key nor an empty array."""
    array = jnp.asarray(array)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    return array if array.size else jnp.zeros((), array.dtype)


def _from_stored(like: jax.ShapeDtypeStruct, stored: jax.Array) -> jax.Array:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return stored if like.size else jnp.zeros(like.shape, like.dtype)


class Behaviour(NamedTuple):
    """How an optimizer's update depends on the gradient."""

    always_updates: bool  # at every step, unlike one that accumulates gradients
    has_finite_derivative: bool  # at a zero gradient too, which a dead unit has
    has_nonzero_derivative: bool  # in each weight array that it moves, unlike one that takes a sign
    is_linear: bool


@functools.partial(jax.jit, static_argnames="name")
def probe(name: str, params: Any) -> Behaviour:
    """Differentiates the optimizer's first few updates: one for a zero gradient, and the others for random ones."""
    optimizer = own_optimizer(name, optax.constant_schedule(_PROBED_RATE))

    def step(state: Any, number: jax.Array) -> tuple[Any, Any]:
        def update_and_slope(gradient: Any) -> tuple[Any, Any, Any]:
            change, pull_back, after = jax.vjp(lambda g: optimizer.update(g, state, params), gradient, has_aux=True)
            return change, pull_back(optax.tree.ones_like(change))[0], after

        noise = optax.tree.random_like(jax.random.key(number), params)
        gradient = optax.tree.scale(_PROBED_GRADIENT_SIZE * (number > 0), noise)
        change, slope, after = update_and_slope(gradient)
        other_change, other_slope, _ = update_and_slope(optax.tree.scale(-100, gradient))
        sizes = (optax.tree.sub(change, other_change), slope, optax.tree.sub(slope, other_slope))
        return after, [jnp.stack([abs(array).max() for array in jax.tree.leaves(tree)]) for tree in sizes]

    # Each of these has a row for each step, and a column for each weight array.
    with blaming(name):
        response, slope, bend = jax.lax.scan(step, optimizer.init(params), jnp.arange(_PROBED_STEPS))[1]
    responds = response[1:] != 0
    behaviour: Any = (
        responds.any(axis=1).all(),
        jnp.isfinite(slope).all(),
        (slope[1:].any(axis=0) | ~responds.any(axis=0)).all(),
        (bend <= 1e-3 * slope).all(),
    )
    return Behaviour(*behaviour)
