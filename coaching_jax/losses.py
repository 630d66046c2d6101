"""Losses and statistics of logits, shared by all methods. Each is a mean over the batch."""

import jax
import jax.numpy as jnp
import optax


def cross_entropy(
    logits: jax.Array, labels: jax.Array, smoothing: float = 0.0, mask: jax.Array | None = None
) -> jax.Array:
    """The paper's l(x, y). `labels` are class indices or distributions; masked-out examples count as zero."""
    targets = labels if labels.ndim == logits.ndim else jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing))
    return jnp.mean(losses if mask is None else losses * mask)


def unconfident_cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float, limit: float) -> jax.Array:
    """Cross-entropy that leaves out examples whose label already has a probability above `limit` (Appendix C.3)."""
    if limit >= 1:
        return cross_entropy(logits, labels, smoothing)
    confidence = jnp.sum(jax.nn.softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1]), axis=-1)
    return cross_entropy(logits, labels, smoothing, mask=confidence <= limit)


def uda_consistency(weak: jax.Array, strong: jax.Array, temperature: float, threshold: float) -> jax.Array:
    """UDA (Xie et al., 2019): the strong view must agree with the weak view's sharpened, confident predictions."""
    targets = jax.nn.softmax(jax.lax.stop_gradient(weak) / temperature)
    return cross_entropy(strong, targets, mask=targets.max(axis=-1) >= threshold)


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(logits.argmax(axis=-1) == labels)


def entropy(logits: jax.Array) -> jax.Array:
    """In nats."""
    return cross_entropy(logits, jax.nn.softmax(logits))


def hard_labels(logits: jax.Array) -> jax.Array:
    """The most likely class of each example, one-hot."""
    return jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1], dtype=logits.dtype)
