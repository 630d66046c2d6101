"""Coaching: Algorithm 1 of "Semi-supervised Learning by Coaching", with the details of its Section 3."""

import dataclasses
from typing import Literal

import jax

from coaching_jax.batch import Batch, StudentView, View, taught
from coaching_jax.errors import UserError
from coaching_jax.feedback import Estimator, Feedback, History, Lesson, estimate
from coaching_jax.learner import Learner, Logits, Metrics, Tree
from coaching_jax.losses import accuracy, cross_entropy, entropy, hard_labels
from coaching_jax.methods.consistency import Consistency
from coaching_jax.methods.freematch import FreeMatchLoss
from coaching_jax.methods.interface import Method, State, supervised_loss
from coaching_jax.methods.uda import UDALoss
from coaching_jax.methods.vat import VATLoss
from coaching_jax.schema import Count, Fraction, NonNegative, Positive, ProperFraction
from coaching_jax.search_space import optimizer_of, scaled


@dataclasses.dataclass(frozen=True)
class Coaching(Method):
    teacher = "learns"
    search_space = optimizer_of("teacher") | {
        "student.lr": scaled(4),
        "method.feedback_weight": scaled(10),
        "method.uda_weight": scaled(4),
    }

    feedback: Estimator = "cosine"
    feedback_weight: NonNegative = 1.0
    baseline_decay: Fraction = 0.99
    gradient_decay: ProperFraction = 0.0
    labels: Literal["sample", "soft", "argmax"] = "sample"
    student_view: StudentView = "weak"
    supervised_weight: NonNegative = 1.0
    supervised_mask: Fraction = 1.0
    consistency: Literal["uda", "freematch", "vat"] = "uda"
    uda_weight: NonNegative = 1.0  # this and its warm-up are of whichever consistency loss
    uda_warmup_steps: Count = 0
    uda_temperature: Positive = 0.8
    uda_threshold: Fraction = 0.0
    alignment: bool = False
    threshold_decay: Fraction = 0.999
    fairness_weight: NonNegative = 0.01
    vat_radius: NonNegative = 3.0
    entropy_weight: NonNegative = 0.2

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        teacher, student, history = state.teacher, state.student, state.memory["feedback"]
        assert teacher is not None
        teacher_key, label_key, student_key, reward_key = jax.random.split(key, 4)

        # Line 4: the teacher samples pseudo labels.
        teacher_views = self._consistency.perturb(teacher, batch, teacher_key).select(*self._teacher_views)
        teacher_pass = teacher.forward(teacher_views, teacher_key)
        teacher_logits = teacher_pass.logits["weak"]
        pseudo_labels = self._draw_labels(teacher_logits, label_key)

        # Line 5, Equation 1: the student learns from them, and from nothing else.
        view = taught(self.student_view)
        student_pass = student.forward(batch.select(view), student_key)

        def learn(labels: jax.Array) -> tuple[jax.Array, Tree]:
            targets, smoothing = batch.mixed(view, labels), student.settings.label_smoothing
            return student_pass.gradient(lambda logits: cross_entropy(logits[view], targets, smoothing))

        student_loss, unlabeled_gradient = learn(pseudo_labels)
        learned = student.update(unlabeled_gradient, student_pass.batch_stats)

        # Equation 2: the student is examined on labeled data. Nothing of these passes stays in the student.
        def examine(learner: Learner) -> tuple[jax.Array, Tree, jax.Array]:
            exam = learner.forward(batch.select("labeled_weak"), reward_key)
            loss, gradient = exam.gradient(lambda logits: cross_entropy(logits["labeled_weak"], batch.labels))
            return loss, gradient, accuracy(exam.logits["labeled_weak"], batch.labels)

        loss_after, labeled_gradient, student_accuracy = examine(learned)
        labeled_gradient, history = history.smoothed(labeled_gradient, self.gradient_decay)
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
        statistics = self._consistency.observe(state.memory["consistency"], teacher_logits)
        teacher_loss, gradient = teacher_pass.gradient(
            lambda logits: self._teacher_loss(logits, feedback, statistics, state, batch)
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
        memory = {"feedback": history.updated(feedback.h, self.baseline_decay), "consistency": statistics}
        return state.replace(teacher=coached, student=learned, memory=memory), metrics

    def _draw_labels(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        if self.labels == "soft" or self.feedback == "exact":  # `exact` takes the expectation over all samples
            return jax.nn.softmax(logits)
        if self.labels == "argmax":
            return hard_labels(logits)
        return jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1], dtype=logits.dtype)

    def _teacher_loss(
        self, logits: Logits, feedback: Feedback, statistics: Tree, state: State, batch: Batch
    ) -> jax.Array:
        assert state.teacher is not None
        loss = self.feedback_weight * feedback.loss(logits["weak"])
        if self.supervised_weight:  # detail 3
            loss += self.supervised_weight * supervised_loss(state.teacher, logits, batch, self.supervised_mask)
        if self.uda_weight:  # detail 4
            consistency = self._consistency.loss(logits["weak"], logits["strong"], statistics)
            loss += self.uda_weight * state.ramp(self.uda_warmup_steps) * consistency
        return loss

    @property
    def _consistency(self) -> Consistency:
        return {
            "uda": UDALoss(self.uda_temperature, self.uda_threshold, self.alignment),
            "freematch": FreeMatchLoss(self.threshold_decay, self.fairness_weight),
            "vat": VATLoss(self.vat_radius, self.entropy_weight),
        }[self.consistency]

    @property
    def _teacher_views(self) -> tuple[View, ...]:
        needed: dict[View, float] = {"weak": 1, "labeled": self.supervised_weight, "strong": self.uda_weight}
        return tuple(view for view, weight in needed.items() if weight)

    @property
    def views(self) -> tuple[View, ...]:
        return (*self._teacher_views, taught(self.student_view), "labeled_weak")

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        history = History.start(student.params if self.gradient_decay else None)
        return {"feedback": history, "consistency": self._consistency.init(student.num_classes)}

    def control(self) -> "Coaching | None":
        if self.feedback == "none":
            return None
        unread = ("feedback_weight", "baseline_decay", "gradient_decay")
        defaults = {name: getattr(Coaching, name) for name in unread}  # so that arms can share one control
        labels = "soft" if self.feedback == "exact" else self.labels
        return dataclasses.replace(self, feedback="none", labels=labels, **defaults)

    def __post_init__(self) -> None:
        if self.gradient_decay and self.feedback in ("taylor", "discrete"):
            raise UserError(f"method.feedback={self.feedback} reads no labeled gradient: set method.gradient_decay=0.")
        if self.alignment and self.consistency != "uda":
            raise UserError(f"method.alignment is part of UDA's loss, and method.consistency is {self.consistency}.")
        if self.feedback == "exact" and self.labels == "argmax":
            raise UserError("method.feedback=exact teaches the teacher's probabilities: set method.labels=soft.")
        if self.feedback not in ("exact", "none") and self.labels == "soft":
            raise UserError(
                f"method.feedback={self.feedback} credits the label that was drawn, and soft labels would give it "
                "no gradient: set method.labels=sample, or method.feedback=exact."
            )
