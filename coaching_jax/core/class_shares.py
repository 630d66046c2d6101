"""Each class's share of the labels, which is known, and of the pool, which is estimated as the run goes.

Logit adjustment (Menon et al., 2021) adds their logarithms to the logits in training. docs/method.md gives the reasons.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct

from coaching_jax.core.batch import View, is_labeled

_DECAY = 0.99
_EVEN_BATCHES = 10  # the estimate starts as if it had seen this many even batches
_LEAST_SHARE = 0.01  # of an even share. With none, a class that the pseudo labels once lost could never return


class ClassShares(struct.PyTreeNode):
    """Field names are keys in every checkpoint: do not rename them."""

    label_counts: jax.Array
    pool_counts: jax.Array  # the pseudo labels' shares, summed over the steps with a decay

    @classmethod
    def start(cls, labeled_per_class: Sequence[int]) -> "ClassShares":
        label_counts = jnp.array(labeled_per_class, float).clip(min=1)
        return cls(label_counts, jnp.full_like(label_counts, _EVEN_BATCHES / len(label_counts)))

    @property
    def of_pool(self) -> jax.Array:
        return self.pool_counts / self.pool_counts.sum()

    def of_view(self, view: View) -> jax.Array:
        """The shares among the images that this view is drawn from. None is zero."""
        if view == "mixup":
            return (self.of_view("labeled") + self.of_view("weak")) / 2
        least = _LEAST_SHARE * self.pool_counts.mean()
        counts = self.label_counts if is_labeled(view) else jnp.maximum(self.pool_counts, least)
        return counts / counts.sum()

    def observed(self, pseudo_label_shares: jax.Array) -> "ClassShares":
        """One step of online EM (Saerens et al., 2002), since the pseudo labels were made under the last estimate."""
        return self.replace(pool_counts=_DECAY * self.pool_counts + pseudo_label_shares)
