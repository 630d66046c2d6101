"""Ours: the weight of a loss on sharpened targets backs off while they concentrate on a few classes.

Sharpening feeds any bias toward one class, and at a high weight that ends in a collapse. See docs/method.md.
The back-off runs from 0, where the weight is whole, to 1, where it is a safe one.
"""

import jax
import jax.numpy as jnp

_CONCENTRATION_LIMIT = 0.5
_RATE = 0.01  # slow, since one batch's concentration is noisy, and a weight that jumps with it costs accuracy


def first_backoff() -> jax.Array:
    """In full, since a new network is the least stable."""
    return jnp.ones(())


def next_backoff(backoff: jax.Array, targets: jax.Array) -> jax.Array:
    excess = concentration(targets) - _CONCENTRATION_LIMIT
    return jnp.clip(backoff + _RATE * excess, 0, 1)


def backed_off(weight: jax.Array, backoff: jax.Array, temperature: float) -> jax.Array:
    safe_weight = temperature  # it gives a bias the gain 1 - temperature, which is below 1
    return weight * jnp.minimum(safe_weight / weight, 1) ** backoff


def concentration(targets: jax.Array) -> jax.Array:
    """How uneven the classes' shares are, for the targets' confidence: 0 if even, and C - 1 if one class has all.

    The chi-squared distance from even shares is estimated from how often two different images get the same class. That
    has no bias, where the shares of a batch would look uneven merely because the batch is small.
    """
    count, num_classes = targets.shape
    agreement_with_self = jnp.sum(targets**2)
    agreement_with_others = jnp.sum(targets.sum(axis=0) ** 2) - agreement_with_self
    pairs = max(count * (count - 1), 1)
    chi_squared = num_classes * agreement_with_others / pairs - 1
    confidence = agreement_with_self / count
    return chi_squared / confidence
