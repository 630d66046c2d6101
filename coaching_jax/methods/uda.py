"""Unsupervised Data Augmentation (Xie et al., 2019), as the Coaching paper runs it (Appendix C.3).

Confident labeled examples are masked at a fixed limit, where Xie et al. raise the limit over the run.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.batch import Batch, View
from coaching_jax.core.learner import Learner, Metrics, Tree
from coaching_jax.core.losses import cross_entropy
from coaching_jax.core.search_space import between, optimizer_of, scaled
from coaching_jax.methods.consistency import Consistency, Targets, train_consistent_student
from coaching_jax.methods.interface import Method, State
from coaching_jax.support.schema import Count, Fraction, NonNegative, Positive

_ALIGNMENT_DECAY = 0.99
_ALIGNMENT_STRENGTH = 2


@dataclasses.dataclass(frozen=True)
class UDALoss(Consistency):
    """The strong view must agree with the weak view's sharpened, confident predictions."""

    temperature: float
    threshold: float
    alignment: bool = False  # favours the classes that have been predicted least, so it assumes a balanced pool

    def init(self, num_classes: int) -> Tree:
        return {"mean_prediction": jnp.ones(num_classes) / num_classes} if self.alignment else {}

    def observe(self, statistics: Tree, weak: jax.Array) -> Tree:
        now = {"mean_prediction": jax.nn.softmax(weak).mean(axis=0)} if self.alignment else {}
        return optax.incremental_update(now, statistics, 1 - _ALIGNMENT_DECAY)

    def loss(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> jax.Array:
        if self.alignment:
            weak -= _ALIGNMENT_STRENGTH * jnp.log(statistics["mean_prediction"] + 1e-12)
        targets = jax.nn.softmax(jax.lax.stop_gradient(weak) / self.temperature)
        return cross_entropy(strong, targets, mask=targets.max(axis=-1) >= self.threshold)


@dataclasses.dataclass(frozen=True)
class UDA(Method):
    search_space = optimizer_of("student") | {
        "method.uda_weight": scaled(4),
        "method.uda_temperature": scaled(2),
        "method.uda_threshold": between(0, 0.95),
    }

    supervised_mask: Fraction = 0.95
    uda_weight: NonNegative = 1.0
    uda_temperature: Positive = 0.7
    uda_threshold: Fraction = 0.0
    uda_warmup_steps: Count = 0
    alignment: bool = False
    targets: Targets = "student"

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", "weak", "strong")

    @property
    def _loss(self) -> UDALoss:
        return UDALoss(self.uda_temperature, self.uda_threshold, self.alignment)

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        return self._loss.init(student.num_classes)

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        weight = self.uda_weight * state.ramp(self.uda_warmup_steps)
        return train_consistent_student(state, batch, key, self._loss, weight, self.supervised_mask, self.targets)
