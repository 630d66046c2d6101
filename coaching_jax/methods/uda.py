"""Unsupervised Data Augmentation (Xie et al., 2019), as the Coaching paper runs it (Appendix C.3).

Confident labeled examples are masked at a fixed limit, where Xie et al. raise the limit over the run.
"""

import dataclasses

import jax

from coaching_jax.batch import Batch, View
from coaching_jax.learner import Logits, Metrics
from coaching_jax.losses import hard_labels, uda_consistency, unconfident_cross_entropy
from coaching_jax.methods.interface import Method, State, train_student
from coaching_jax.schema import Count, Fraction, NonNegative, Positive


@dataclasses.dataclass(frozen=True)
class UDA(Method):
    supervised_mask: Fraction = 0.95
    uda_weight: NonNegative = 1.0
    uda_temperature: Positive = 0.7
    uda_threshold: Fraction = 0.0
    uda_warmup_steps: Count = 0

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", "weak", "strong")

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        def loss(logits: Logits) -> jax.Array:
            smoothing = state.student.settings.label_smoothing
            supervised = unconfident_cross_entropy(logits["labeled"], batch.labels, smoothing, self.supervised_mask)
            consistency = uda_consistency(logits["weak"], logits["strong"], self.uda_temperature, self.uda_threshold)
            return supervised + self.uda_weight * state.ramp(self.uda_warmup_steps) * consistency

        updated, metrics, logits = train_student(state, batch, self.views, key, loss)
        return updated, {**metrics, "class_shares": hard_labels(logits["weak"]).mean(axis=0)}
