"""Virtual Adversarial Training with entropy minimisation (Miyato et al., 2018).

Their power iteration takes a finite difference of size 1e-6, which float32 rounds away. We take its limit, by autodiff.
The radius is measured in pixels from 0 to 1, with no whitening.
"""

import dataclasses

import jax
import jax.numpy as jnp

from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Learner, Metrics, Terms, Tree
from coaching_jax.core.losses import cross_entropy, entropy
from coaching_jax.methods.consistency import Consistency, train_consistent_student
from coaching_jax.methods.interface import Method, State, optimizer_of, scaled
from coaching_jax.support.schema import Count, NonNegative, Traced


@dataclasses.dataclass(frozen=True)
class VATLoss(Consistency):
    """The prediction must hold where an image moves in the direction that changes it most."""

    radius: float
    entropy_weight: float = 0.0  # beside the divergence

    def perturb(self, learner: Learner, batch: Batch, key: jax.Array) -> Batch:
        images = batch.views["weak"]
        logits, push = jax.linearize(lambda moved: learner.forward({"weak": moved}, key).logits["weak"], images)
        # At no distance, the divergence's Hessian is J' (diag(p) - p p') J. One product with it is one iteration.
        change = push(jax.random.normal(jax.random.fold_in(key, 1), images.shape, images.dtype))
        _, weighted = jax.jvp(jax.nn.softmax, (logits,), (change,))
        (direction,) = jax.linear_transpose(push, images)(weighted)
        return batch.with_views(strong=images + self.radius * _unit_images(direction))

    def terms(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> Terms:
        target = jax.lax.stop_gradient(weak)
        divergence = cross_entropy(strong, jax.nn.softmax(target)) - entropy(target)
        return {"consistency": divergence, "entropy": self.entropy_weight * entropy(weak)}


def _unit_images(images: jax.Array) -> jax.Array:
    # A confident network's direction is so small that its square would underflow.
    each = tuple(range(1, images.ndim))
    images /= jnp.maximum(abs(images).max(axis=each, keepdims=True), 1e-30)
    return images / jnp.sqrt(jnp.maximum(jnp.sum(images**2, axis=each, keepdims=True), 1))


@dataclasses.dataclass(frozen=True)
class VAT(Method):
    views = ("labeled", "weak")
    search_space = optimizer_of("student") | {
        "method.consistency_weight": scaled(4),
        "method.vat_radius": scaled(3),
        "method.entropy_weight": scaled(5),
    }

    consistency_weight: Traced[NonNegative] = 0.3
    consistency_warmup_steps: Count = 0
    vat_radius: Traced[NonNegative] = 3.0
    entropy_weight: Traced[NonNegative] = 0.2

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        weight = self.consistency_weight * state.gaussian_ramp(self.consistency_warmup_steps)
        return train_consistent_student(state, batch, key, VATLoss(self.vat_radius, self.entropy_weight), weight)
