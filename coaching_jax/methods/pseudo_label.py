"""Pseudo-Label (Lee, 2013), as the Coaching paper describes it (Section 4).

A trained, frozen teacher labels the images it is sure of, and a separate student learns from those and the true labels.
"""

import dataclasses

import jax

from coaching_jax.core.batch import Batch, StudentView, View, after_cutmix
from coaching_jax.core.diagnostics import pseudo_label_metrics
from coaching_jax.core.learner import Logits, Metrics, Terms
from coaching_jax.core.losses import cross_entropy, entropy, hard_labels
from coaching_jax.methods.interface import Method, State, between, optimizer_of, supervised_loss, train_student
from coaching_jax.support.schema import Fraction, Traced


@dataclasses.dataclass(frozen=True)
class PseudoLabel(Method):
    teacher = "pretrained"
    search_space = optimizer_of("student") | {"method.threshold": between(0.3, 0.98)}

    threshold: Traced[Fraction] = 0.95
    student_view: StudentView = "weak"

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", "weak", after_cutmix(self.student_view))

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        assert state.teacher is not None
        teacher_logits = state.teacher.adjusted(state.teacher.predict(batch.views["weak"]), "weak")
        pseudo_labels = hard_labels(teacher_logits)
        confident = jax.nn.softmax(teacher_logits).max(axis=-1) >= self.threshold
        view = after_cutmix(self.student_view)
        smoothed = state.student.smoothed(pseudo_labels, view)
        targets = batch.mixed(view, confident[:, None] * smoothed)  # a row of zeros teaches nothing

        def loss(logits: Logits) -> Terms:
            return {
                "supervised": supervised_loss(state.student, logits, batch),
                "pseudo_label": cross_entropy(logits[view], targets),
            }

        updated, metrics, _ = train_student(state, batch, ("labeled", view), key, loss)
        return updated, {
            **metrics,
            **pseudo_label_metrics(pseudo_labels, confident),
            "teacher_entropy": entropy(teacher_logits),
            "confident_share": confident.mean(),
        }
