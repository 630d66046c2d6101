"""From the teacher's logits to those that pseudo labels are drawn from. The paper draws from the logits as they are."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.learner import Tree

_SHARES_DECAY = 0.95


@dataclasses.dataclass(frozen=True)
class Sharpening:
    temperature: float
    alignment: float  # how much to favour the classes that were taught least. It assumes a balanced pool

    def init(self, num_classes: int) -> Tree:
        return {"class_shares": jnp.ones(num_classes) / num_classes} if self.alignment else {}

    def apply(self, statistics: Tree, logits: jax.Array) -> jax.Array:
        sharpened = logits / self.temperature
        if not self.alignment:
            return sharpened
        return sharpened - self.alignment * jnp.log(statistics["class_shares"] + 1e-12)

    def observe(self, statistics: Tree, probabilities: jax.Array) -> Tree:
        """The statistics after a batch was taught with these probabilities."""
        now = {"class_shares": probabilities.mean(axis=0)} if self.alignment else {}
        return optax.incremental_update(now, statistics, 1 - _SHARES_DECAY)
