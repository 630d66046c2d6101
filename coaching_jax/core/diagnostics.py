"""What a step reports about its losses, its updates and its pseudo labels. None of it changes a weight."""

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.learner import Learner, Loss, Metrics, Tree, total

# The one metric with a value for each unlabeled image. It is scored outside the step, which has no true labels.
PSEUDO_LABELS = "per_image/pseudo_label"


def update_metrics(role: str, learner: Learner, loss: Loss, gradient: Tree) -> Metrics:
    """For the update that `learner` is about to take. The gradient's norm is from before any clipping."""
    terms = loss if isinstance(loss, dict) else {}
    return {
        f"{role}_loss": total(loss),
        **{f"{role}_{name}_loss": term for name, term in terms.items()},
        f"{role}_lr": learner.learning_rate,
        f"{role}_gradient_norm": optax.tree.norm(gradient),
    }


def pseudo_label_metrics(pseudo_labels: jax.Array, mask: jax.Array | None = None) -> Metrics:
    """`pseudo_labels` has a distribution for each image. `mask` tells which passed the method's threshold, if any."""
    return {
        PSEUDO_LABELS: pseudo_labels.argmax(axis=-1).astype(jnp.int32),
        "class_shares": pseudo_labels.mean(axis=0),
        "mask_rate": jnp.ones(()) if mask is None else mask.mean(),
    }


def pool_metrics(learner: Learner) -> Metrics:
    """The estimate of the pool's class shares, if the learner keeps one."""
    return {} if learner.class_shares is None else {"pool_shares": learner.class_shares.of_pool}
