"""Pseudo-Label (Lee, 2013), as the Coaching paper describes it (Section 4).

A trained, frozen teacher labels the images it is sure of, and a separate student learns from those and the true labels.
"""

import dataclasses
from typing import Literal

import jax

from coaching_jax.batch import Batch, View
from coaching_jax.learner import Logits, Metrics
from coaching_jax.losses import cross_entropy, entropy, hard_labels
from coaching_jax.methods.interface import Method, State, train_student
from coaching_jax.schema import Fraction


@dataclasses.dataclass(frozen=True)
class PseudoLabel(Method):
    teacher = "pretrained"

    threshold: Fraction = 0.95
    student_view: Literal["weak", "strong"] = "weak"

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", "weak", self.student_view)

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        assert state.teacher is not None
        teacher_logits = state.teacher.predict(batch.views["weak"])
        pseudo_labels = hard_labels(teacher_logits)
        confident = jax.nn.softmax(teacher_logits).max(axis=-1) >= self.threshold

        def loss(logits: Logits) -> jax.Array:
            smoothing = state.student.settings.label_smoothing
            taught = cross_entropy(logits[self.student_view], pseudo_labels, smoothing, mask=confident)
            return cross_entropy(logits["labeled"], batch.labels, smoothing) + taught

        updated, metrics, _ = train_student(state, batch, ("labeled", self.student_view), key, loss)
        return updated, {
            **metrics,
            "teacher_entropy": entropy(teacher_logits),
            "confident_share": confident.mean(),
            "class_shares": pseudo_labels.mean(axis=0),
        }
