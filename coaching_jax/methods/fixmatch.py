"""FixMatch (Sohn et al., 2020).

The strong view is our RandomAugment with cutout. The rate's cosine ends at zero, where theirs stops at a fifth.
"""

import dataclasses

import jax

from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Metrics, Terms, Tree
from coaching_jax.core.losses import cross_entropy, hard_labels
from coaching_jax.methods.consistency import Consistency, Targets, train_consistent_student
from coaching_jax.methods.interface import Method, State, between, optimizer_of, scaled
from coaching_jax.support.schema import Count, Fraction, NonNegative, Traced


@dataclasses.dataclass(frozen=True)
class FixMatchLoss(Consistency):
    """The strong view learns the weak view's class, where that is confident."""

    threshold: float

    def mask(self, weak: jax.Array, statistics: Tree) -> jax.Array:
        return jax.nn.softmax(weak).max(axis=-1) >= self.threshold

    def terms(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> Terms:
        return {"consistency": cross_entropy(strong, hard_labels(weak), mask=self.mask(weak, statistics))}


@dataclasses.dataclass(frozen=True)
class FixMatch(Method):
    views = ("labeled", "weak", "strong")
    search_space = optimizer_of("student") | {
        "method.consistency_weight": scaled(4),
        "method.threshold": between(0.5, 0.98),
    }

    consistency_weight: Traced[NonNegative] = 1.0
    consistency_warmup_steps: Count = 0
    threshold: Traced[Fraction] = 0.95
    targets: Targets = "student"

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        weight = self.consistency_weight * state.ramp(self.consistency_warmup_steps)
        return train_consistent_student(state, batch, key, FixMatchLoss(self.threshold), weight, targets=self.targets)
