"""Losses and statistics of logits, shared by all methods. Each is a mean over the batch."""

import jax
import jax.numpy as jnp
import optax

from coaching_jax.models.network import unit_length


def cross_entropy(
    logits: jax.Array, targets: jax.Array, smoothing: float = 0.0, mask: jax.Array | None = None
) -> jax.Array:
    """The paper's l(x, y), as a mean over the batch.

    Args:
        logits: of shape (batch, classes).
        targets: class indices of shape (batch,), or distributions of shape (batch, classes). The gradient flows into
            them too, unless the caller stops it.
        smoothing: the share of each target that is spread evenly over the classes.
        mask: weights of shape (batch,). An example at 0 counts as zero, and still counts in the mean.
    """
    if targets.ndim < logits.ndim:
        targets = jax.nn.one_hot(targets, logits.shape[-1], dtype=logits.dtype)
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing))
    return jnp.mean(losses if mask is None else losses * mask)


def unconfident_cross_entropy(logits: jax.Array, labels: jax.Array, smoothed: jax.Array, limit: float) -> jax.Array:
    """The mean over the examples whose label has a probability of `limit` at most (Appendix C.3; Xie et al., 2019)."""
    if limit == 1:
        return cross_entropy(logits, smoothed)
    kept = jnp.sum(jax.nn.softmax(logits) * labels, axis=-1) <= limit
    return cross_entropy(logits, smoothed, mask=kept) * len(kept) / jnp.maximum(kept.sum(), 1)


def squared_error(logits: jax.Array, targets: jax.Array, mask: jax.Array | float = 1.0) -> jax.Array:
    """Between probabilities, as a mean over the classes too."""
    return jnp.mean(mask * optax.squared_error(jax.nn.softmax(logits), targets).mean(axis=-1))


def cosine_distance(guesses: jax.Array, targets: jax.Array) -> jax.Array:
    return 1 - jnp.mean(jnp.sum(unit_length(guesses) * unit_length(targets), axis=-1))


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(logits.argmax(axis=-1) == labels)


def entropy(logits: jax.Array) -> jax.Array:
    """The mean entropy in nats, of logits of shape (batch, classes)."""
    return cross_entropy(logits, jax.nn.softmax(logits))


def hard_labels(logits: jax.Array) -> jax.Array:
    """The most likely class of each example, one-hot."""
    return jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1], dtype=logits.dtype)
