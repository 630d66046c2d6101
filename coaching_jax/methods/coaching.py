"""Coaching: Algorithm 1 of "Semi-supervised Learning by Coaching", with the details of its Section 3."""

import dataclasses
from typing import Literal

import jax

from coaching_jax.batch import Batch, View
from coaching_jax.errors import UserError
from coaching_jax.feedback import Estimator, Feedback, History, Lesson, estimate
from coaching_jax.learner import Learner, Logits, Metrics, Tree
from coaching_jax.losses import (
    accuracy,
    cross_entropy,
    entropy,
    hard_labels,
    uda_consistency,
    unconfident_cross_entropy,
)
from coaching_jax.methods.interface import Method, State
from coaching_jax.schema import Count, Fraction, NonNegative, Positive


@dataclasses.dataclass(frozen=True)
class Coaching(Method):
    teacher = "learns"

    feedback: Estimator = "cosine"
    feedback_weight: NonNegative = 1.0
    baseline_decay: Fraction = 0.99
    labels: Literal["sample", "soft", "argmax"] = "sample"
    student_view: Literal["weak", "strong"] = "weak"
    supervised_weight: NonNegative = 1.0
    supervised_mask: Fraction = 1.0
    uda_weight: NonNegative = 1.0
    uda_temperature: Positive = 0.8
    uda_threshold: Fraction = 0.0
    uda_warmup_steps: Count = 0

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        teacher, student, history = state.teacher, state.student, state.memory
        assert teacher is not None
        teacher_key, label_key, student_key, reward_key = jax.random.split(key, 4)

        # Line 4: the teacher samples pseudo labels.
        teacher_pass = teacher.forward(batch.select(*self._teacher_views), teacher_key)
        teacher_logits = teacher_pass.logits["weak"]
        pseudo_labels = self._draw_labels(teacher_logits, label_key)

        # Line 5, Equation 1: the student learns from them, and from nothing else.
        student_pass = student.forward(batch.select(self.student_view), student_key)

        def learn(labels: jax.Array) -> tuple[jax.Array, Tree]:
            smoothing = student.settings.label_smoothing
            return student_pass.gradient(lambda logits: cross_entropy(logits[self.student_view], labels, smoothing))

        student_loss, unlabeled_gradient = learn(pseudo_labels)
        taught = student.update(unlabeled_gradient, student_pass.batch_stats)

        # Equation 2: the student is examined on labeled data. Nothing of these passes stays in the student.
        def examine(learner: Learner) -> tuple[jax.Array, Tree, jax.Array]:
            exam = learner.forward(batch.select("labeled_weak"), reward_key)
            loss, gradient = exam.gradient(lambda logits: cross_entropy(logits["labeled_weak"], batch.labels))
            return loss, gradient, accuracy(exam.logits["labeled_weak"], batch.labels)

        loss_after, labeled_gradient, student_accuracy = examine(taught)
        lesson = Lesson(
            teacher_probabilities=jax.nn.softmax(teacher_logits),
            pseudo_labels=pseudo_labels,
            student=student,
            gradient_from=lambda labels: learn(labels)[1],
            unlabeled_gradient=unlabeled_gradient,
            labeled_gradient=labeled_gradient,
            labeled_loss_before=examine(student)[0],
            labeled_loss_after=loss_after,
        )

        # Line 6, Equation 3: the teacher learns from the result, through the logits that it sampled from.
        feedback = estimate(self.feedback, lesson, history)
        teacher_loss, gradient = teacher_pass.gradient(
            lambda logits: self._teacher_loss(logits, feedback, state, batch)
        )
        coached = teacher.update(gradient, teacher_pass.batch_stats)

        metrics = {
            "h": feedback.h,
            "baseline": history.baseline,
            "student_loss": student_loss,
            "student_labeled_loss": loss_after,
            "student_accuracy": student_accuracy,
            "teacher_loss": teacher_loss,
            "teacher_entropy": entropy(teacher_logits),
            "class_shares": pseudo_labels.mean(axis=0),
        }
        if self.supervised_weight:
            metrics["teacher_accuracy"] = accuracy(teacher_pass.logits["labeled"], batch.labels)
        history = history.updated(feedback.h, self.baseline_decay)
        return state.replace(teacher=coached, student=taught, memory=history), metrics

    def _draw_labels(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        if self.labels == "soft" or self.feedback == "exact":  # `exact` takes the expectation over all samples
            return jax.nn.softmax(logits)
        if self.labels == "argmax":
            return hard_labels(logits)
        return jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1], dtype=logits.dtype)

    def _teacher_loss(self, logits: Logits, feedback: Feedback, state: State, batch: Batch) -> jax.Array:
        assert state.teacher is not None
        loss = self.feedback_weight * feedback.loss(logits["weak"])
        if self.supervised_weight:  # detail 3
            smoothing = state.teacher.settings.label_smoothing
            supervised = unconfident_cross_entropy(logits["labeled"], batch.labels, smoothing, self.supervised_mask)
            loss += self.supervised_weight * supervised
        if self.uda_weight:  # detail 4
            consistency = uda_consistency(logits["weak"], logits["strong"], self.uda_temperature, self.uda_threshold)
            loss += self.uda_weight * state.ramp(self.uda_warmup_steps) * consistency
        return loss

    @property
    def _teacher_views(self) -> tuple[View, ...]:
        needed: dict[View, float] = {"weak": 1, "labeled": self.supervised_weight, "strong": self.uda_weight}
        return tuple(view for view, weight in needed.items() if weight)

    @property
    def views(self) -> tuple[View, ...]:
        return (*self._teacher_views, self.student_view, "labeled_weak")

    def init(self, num_classes: int, num_unlabeled: int) -> Tree:
        return History.start()

    def __post_init__(self) -> None:
        if self.feedback == "exact" and self.labels == "argmax":
            raise UserError("method.feedback=exact teaches the teacher's probabilities: set method.labels=soft.")
        if self.feedback not in ("exact", "none") and self.labels == "soft":
            raise UserError(
                f"method.feedback={self.feedback} credits the label that was drawn, and soft labels would give it "
                "no gradient: set method.labels=sample, or method.feedback=exact."
            )
