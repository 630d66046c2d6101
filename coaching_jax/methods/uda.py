"""Unsupervised Data Augmentation (Xie et al., 2019), as the Coaching paper runs it (Appendix C.3).

Confident labeled examples are masked at a fixed limit, where Xie et al. raise the limit over the run.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Learner, Metrics, Terms, Tree
from coaching_jax.core.losses import cross_entropy
from coaching_jax.methods.backoff import backed_off, first_backoff, next_backoff
from coaching_jax.methods.consistency import Consistency, Targets, train_consistent_student
from coaching_jax.methods.interface import Method, State, between, optimizer_of, scaled
from coaching_jax.support.schema import Count, Fraction, NonNegative, Positive, Traced

_ALIGNMENT_DECAY = 0.99
_ALIGNMENT_STRENGTH = 2


@dataclasses.dataclass(frozen=True)
class UDALoss(Consistency):
    """The strong view must agree with the weak view's sharpened, confident predictions."""

    temperature: float
    threshold: float
    alignment: bool = False  # favours the classes that have been predicted least, so it assumes a balanced pool
    backoff: bool = False

    def init(self, num_classes: int) -> Tree:
        statistics = {}
        if self.alignment:
            statistics["mean_prediction"] = jnp.ones(num_classes) / num_classes
        if self.backoff:
            statistics["backoff"] = first_backoff()
        return statistics

    def observe(self, statistics: Tree, weak: jax.Array) -> Tree:
        updated = dict(statistics)
        if self.alignment:
            now = jax.nn.softmax(weak).mean(axis=0)
            updated["mean_prediction"] = optax.incremental_update(now, updated["mean_prediction"], 1 - _ALIGNMENT_DECAY)
        if self.backoff:
            updated["backoff"] = next_backoff(updated["backoff"], self._targets(weak, updated))
        return updated

    def mask(self, weak: jax.Array, statistics: Tree) -> jax.Array:
        return self._targets(weak, statistics).max(axis=-1) >= self.threshold

    def terms(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> Terms:
        return {"consistency": cross_entropy(strong, self._targets(weak, statistics), mask=self.mask(weak, statistics))}

    def weight_in_force(self, weight: jax.Array, statistics: Tree) -> jax.Array:
        return backed_off(weight, statistics["backoff"], self.temperature) if self.backoff else weight

    def cause_of_collapse(self, weight: float) -> str | None:
        """Near a uniform prediction, a bias toward one class grows if sharpening gives it a gain above 1."""
        gain = weight * (1 / self.temperature - 1)
        if self.backoff or gain <= 1:
            return None
        return (
            f"method.uda_weight={weight:g}, which is too high for method.uda_temperature={self.temperature:g}: "
            "set method.uda_backoff=true, or lower the weight"
        )

    def _targets(self, weak: jax.Array, statistics: Tree) -> jax.Array:
        if self.alignment:
            weak -= _ALIGNMENT_STRENGTH * jnp.log(statistics["mean_prediction"] + 1e-12)
        return jax.nn.softmax(jax.lax.stop_gradient(weak) / self.temperature)


@dataclasses.dataclass(frozen=True)
class UDA(Method):
    views = ("labeled", "weak", "strong")
    search_space = optimizer_of("student") | {
        "method.uda_weight": scaled(4),
        "method.uda_temperature": scaled(2),
        "method.uda_threshold": between(0, 0.95),
    }

    supervised_mask: Fraction = 0.95
    uda_weight: Traced[NonNegative] = 1.0
    uda_temperature: Traced[Positive] = 0.7
    uda_threshold: Traced[Fraction] = 0.0
    uda_warmup_steps: Count = 0
    uda_backoff: bool = False
    alignment: bool = False
    targets: Targets = "student"

    @property
    def _loss(self) -> UDALoss:
        return UDALoss(self.uda_temperature, self.uda_threshold, self.alignment, self.uda_backoff)

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        return self._loss.init(student.num_classes)

    def cause_of_collapse(self) -> str:
        return self._loss.cause_of_collapse(self.uda_weight) or super().cause_of_collapse()

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        weight = self.uda_weight * state.ramp(self.uda_warmup_steps)
        return train_consistent_student(state, batch, key, self._loss, weight, self.supervised_mask, self.targets)
