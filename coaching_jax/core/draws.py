"""Random values that are made from uniform ones.

Each call of JAX's generator is compiled on its own, and `randint` makes three calls and `beta` many, in loops. So
the step draws few tables of uniform values, and makes the rest from those.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def whole_numbers(uniform: jax.Array, lowest: ArrayLike, highest: ArrayLike) -> jax.Array:
    """Turns values from [0, 1) into whole numbers from `lowest` to `highest`, which are all equally likely."""
    return lowest + jnp.floor(uniform * (highest - lowest + 1)).astype(jnp.int32)


def mixup_shares(key: jax.Array, alpha: ArrayLike, count: int) -> jax.Array:
    """Draws from Beta(alpha, alpha), exactly (Devroye, 1996, "Random variate generation in one line of code")."""
    for_radius, for_angle = jax.random.uniform(key, (2, count))
    radius = jnp.sqrt(jnp.expm1(-jnp.log(for_radius) / alpha))
    scaled_t = radius * jnp.cos(2 * jnp.pi * for_angle)  # Student's t with 2 alpha degrees, over sqrt(2 alpha)
    return (1 + jnp.sin(jnp.arctan(scaled_t))) / 2
