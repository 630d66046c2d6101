"""The labels alone: the paper's "Purely Supervised" baseline, and its fine-tuning (Section 3, detail 6)."""

import dataclasses

import jax

from coaching_jax.batch import Batch, View
from coaching_jax.learner import Logits, Metrics
from coaching_jax.losses import cross_entropy
from coaching_jax.methods.interface import Method, State, train_student


@dataclasses.dataclass(frozen=True)
class Supervised(Method):
    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled",)

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        def loss(logits: Logits) -> jax.Array:
            return cross_entropy(logits["labeled"], batch.labels, state.student.settings.label_smoothing)

        state, metrics, _ = train_student(state, batch, self.views, key, loss)
        return state, metrics
