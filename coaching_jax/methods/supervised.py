"""The labels alone: the paper's "Purely Supervised" baseline, and its fine-tuning (Section 3, detail 6)."""

import dataclasses

import jax

from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Logits, Metrics, Terms
from coaching_jax.methods.interface import Method, State, between, optimizer_of, supervised_loss, train_student


@dataclasses.dataclass(frozen=True)
class Supervised(Method):
    views = ("labeled",)
    search_space = optimizer_of("student") | {
        "student.dropout": between(0, 0.6),
        "student.label_smoothing": between(0, 0.3),
    }

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        def loss(logits: Logits) -> Terms:
            return {"supervised": supervised_loss(state.student, logits, batch)}

        state, metrics, _ = train_student(state, batch, self.views, key, loss)
        return state, metrics
