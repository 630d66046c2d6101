"""Coaching: Algorithm 1 of "Semi-supervised Learning by Coaching", with the details of its Section 3."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax

from coaching_jax.core.batch import Batch, StudentView, View, taught
from coaching_jax.core.diagnostics import pseudo_label_metrics, update_metrics
from coaching_jax.core.feedback import Estimator, History, Lesson, estimate, no_feedback
from coaching_jax.core.learner import PROBE, Learner, Logits, Metrics, Terms, Tree
from coaching_jax.core.losses import accuracy, cosine_distance, cross_entropy, entropy, hard_labels
from coaching_jax.core.optimizers import NetworkSettings
from coaching_jax.core.search_space import optimizer_of, scaled
from coaching_jax.methods.consistency import Consistency
from coaching_jax.methods.freematch import FreeMatchLoss
from coaching_jax.methods.interface import Method, State, is_on, supervised_loss
from coaching_jax.methods.sharpening import Sharpening
from coaching_jax.methods.uda import UDALoss
from coaching_jax.methods.vat import VATLoss
from coaching_jax.support.errors import UserError
from coaching_jax.support.schema import Count, Fraction, NonNegative, Positive, PositiveCount, ProperFraction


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
    feedback_every: PositiveCount = 1
    labels: Literal["sample", "soft", "argmax"] = "sample"
    label_temperature: Positive = 1.0
    label_alignment: NonNegative = 0.0
    student_view: StudentView = "weak"
    labeled_weight: NonNegative = 0.0
    feature_weight: NonNegative = 0.0
    follow_decay: ProperFraction = 0.0
    supervised_weight: NonNegative = 1.0
    supervised_mask: Fraction = 1.0
    consistency: Literal["uda", "freematch", "vat"] = "uda"
    uda_weight: NonNegative = 1.0  # this and its warm-up are of whichever consistency loss
    uda_warmup_steps: Count = 0
    uda_temperature: Positive = 0.8
    uda_threshold: Fraction = 0.0
    uda_backoff: bool = False
    alignment: bool = False
    threshold_decay: Fraction = 0.999
    fairness_weight: NonNegative = 0.01
    vat_radius: NonNegative = 3.0
    entropy_weight: NonNegative = 0.2

    def step(self, state: State, batch: Batch, key: jax.Array, examined: bool = True) -> tuple[State, Metrics]:
        teacher = state.teacher
        student = state.student
        memory = dict(state.memory)
        assert teacher is not None
        teacher_key, label_key, student_key, reward_key = jax.random.split(key, 4)
        if self.follow_decay:
            teacher = teacher.following(student, self.follow_decay)

        # Line 4: the teacher samples pseudo labels.
        teachers_batch = batch.for_teacher()
        teacher_views = self._consistency.perturb(teacher, teachers_batch, teacher_key).select(*self._teacher_views)
        teacher_pass = teacher.forward(teacher_views, teacher_key)
        teacher_logits = teacher_pass.logits["weak"]
        sharpened = functools.partial(self._sharpening.apply, state.memory["sharpening"])
        probabilities = jax.nn.softmax(sharpened(teacher_logits))
        pseudo_labels = self._draw_labels(sharpened(teacher_logits), label_key)
        memory["sharpening"] = self._sharpening.observe(memory["sharpening"], probabilities)

        # Line 5, Equation 1: the student learns from them.
        student_pass = student.forward(batch.select(*self._student_views), student_key)

        def learn(labels: jax.Array) -> tuple[Terms, Tree]:
            return student_pass.gradient(lambda logits: self._student_loss(logits, labels, student, batch))

        student_loss, unlabeled_gradient = learn(pseudo_labels)
        learned = student.update(unlabeled_gradient, student_pass.batch_stats)
        metrics = {
            **update_metrics("student", student, student_loss, unlabeled_gradient),
            **pseudo_label_metrics(pseudo_labels),
            "teacher_entropy": entropy(teacher_logits),
        }

        # Equation 2: the student is examined on labeled data. Nothing of these passes stays in the student.
        feedback = no_feedback()
        if examined:
            exam = self._examine(learned, batch, reward_key)
            labeled_gradient, history = memory["feedback"].smoothed(exam.gradient, self.gradient_decay)
            lesson = Lesson(
                teacher_probabilities=probabilities,
                pseudo_labels=pseudo_labels,
                student=student,
                gradient_from=lambda labels: learn(labels)[1],
                unlabeled_gradient=unlabeled_gradient,
                labeled_gradient=labeled_gradient,
                labeled_loss_before=self._examine(student, batch, reward_key).loss,
                labeled_loss_after=exam.loss,
            )
            feedback = estimate(self.feedback, lesson, history)
            memory["feedback"] = history.updated(feedback.h, self.baseline_decay)
            metrics["h"] = feedback.h
            metrics["baseline"] = history.baseline
            metrics["student_labeled_loss"] = exam.loss
            metrics["student_accuracy"] = exam.accuracy

        # Line 6, Equation 3: the teacher learns from the result, through the logits that it sampled from.
        memory["consistency"] = self._consistency.observe(memory["consistency"], teacher_logits)
        uda_weight = self.uda_weight * state.ramp(self.uda_warmup_steps)

        def teacher_terms(logits: Logits) -> Terms:
            terms = {"feedback": self.feedback_weight * feedback.loss(sharpened(logits["weak"]))}
            if is_on(self.supervised_weight):  # detail 3
                supervised = supervised_loss(teacher, logits, teachers_batch, self.supervised_mask)
                terms["supervised"] = self.supervised_weight * supervised
            if is_on(self.uda_weight):  # detail 4
                terms |= self._consistency.weighted_terms(uda_weight, logits, memory["consistency"])
            return terms

        teacher_loss, gradient = teacher_pass.gradient(teacher_terms)
        coached = teacher.update(gradient, teacher_pass.batch_stats)
        metrics |= update_metrics("teacher", teacher, teacher_loss, gradient)
        if is_on(self.uda_weight):
            metrics |= self._consistency.metrics(uda_weight, teacher_logits, memory["consistency"])
        if is_on(self.supervised_weight):
            metrics["teacher_accuracy"] = accuracy(teacher_pass.logits["labeled"], batch.labels)
        return state.replace(teacher=coached, student=learned, memory=memory), metrics

    def _examine(self, student: Learner, batch: Batch, key: jax.Array) -> "_Exam":
        if self.feedback in ("taylor", "discrete"):  # one step changes the loss by less than bfloat16 can show
            student = student.in_float32()
        forward = student.forward(batch.select("labeled_weak"), key)
        loss, gradient = forward.gradient(lambda logits: cross_entropy(logits["labeled_weak"], batch.labels))
        return _Exam(loss, gradient, accuracy(forward.logits["labeled_weak"], batch.labels))

    def _draw_labels(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        if self.labels == "soft" or self.feedback == "exact":  # `exact` takes the expectation over all samples
            return jax.nn.softmax(logits)
        if self.labels == "argmax":
            return hard_labels(logits)
        return jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1], dtype=logits.dtype)

    def _student_loss(self, logits: Logits, pseudo_labels: jax.Array, student: Learner, batch: Batch) -> Terms:
        view = taught(self.student_view)
        targets = batch.mixed(view, pseudo_labels)
        terms = {"pseudo_label": cross_entropy(logits[view], targets, student.settings.label_smoothing)}
        if is_on(self.labeled_weight):  # ours: the paper's student never learns from a true label
            terms["supervised"] = self.labeled_weight * supervised_loss(student, logits, batch)
        if is_on(self.feature_weight):  # ours: features tell more of an image than its class does
            distance = cosine_distance(logits[PROBE], batch.mixed(view, batch.features[view]))
            terms["feature"] = self.feature_weight * distance
        return terms

    @property
    def _consistency(self) -> Consistency:
        return {
            "uda": UDALoss(self.uda_temperature, self.uda_threshold, self.alignment, self.uda_backoff),
            "freematch": FreeMatchLoss(self.threshold_decay, self.fairness_weight),
            "vat": VATLoss(self.vat_radius, self.entropy_weight),
        }[self.consistency]

    @property
    def _teacher_views(self) -> tuple[View, ...]:
        needed: dict[View, float] = {"weak": 1, "labeled": self.supervised_weight, "strong": self.uda_weight}
        return tuple(view for view, weight in needed.items() if is_on(weight))

    @property
    def _student_views(self) -> tuple[View, ...]:
        view = taught(self.student_view)
        return (view, "labeled") if is_on(self.labeled_weight) else (view,)

    @property
    def _sharpening(self) -> Sharpening:
        return Sharpening(self.label_temperature, self.label_alignment)

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(dict.fromkeys((*self._teacher_views, *self._student_views, "labeled_weak")))

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        return {
            "feedback": History.start(student.params if self.gradient_decay else None),
            "consistency": self._consistency.init(student.num_classes),
            "sharpening": self._sharpening.init(student.num_classes),
        }

    def cycle(self) -> tuple[Method, ...]:
        return (self, *[Unexamined(self)] * (self.feedback_every - 1))

    def check(self, student: NetworkSettings, teacher: NetworkSettings) -> None:
        if self.feature_weight and teacher.arch != "none":
            raise UserError("method.feature_weight needs a frozen teacher's features, as `coaching distill` has them.")
        if self.follow_decay and student.arch != teacher.arch:
            raise UserError(
                "With method.follow_decay the teacher is an average of the student, so teacher.arch "
                f"({teacher.arch}) must be student.arch ({student.arch})."
            )
        if self.follow_decay and student.image_size != teacher.image_size:
            raise UserError("With method.follow_decay, teacher.image_size must be student.image_size.")
        if self.feedback == "dot" and student.optimizer == "muon":
            raise UserError(
                "method.feedback=dot takes the update as linear in the gradient, and Muon's does not even grow with "
                "it. Set method.feedback to exact, cosine, taylor or discrete."
            )

    @property
    def learns_from_labels(self) -> bool:
        has_feedback = self.feedback != "none" and is_on(self.feedback_weight)
        return has_feedback or is_on(self.supervised_weight) or is_on(self.labeled_weight)

    def cause_of_collapse(self) -> str:
        of_consistency = self._consistency.cause_of_collapse(self.uda_weight)
        return of_consistency or "that method.feedback_weight, method.uda_weight or teacher.lr is too high"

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


@dataclasses.dataclass(frozen=True)
class Unexamined(Method):
    """The steps between two feedbacks. They skip the student's exam, which is most of the feedback's cost."""

    coaching: Coaching

    @property
    def views(self) -> tuple[View, ...]:
        return self.coaching.views

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        return self.coaching.step(state, batch, key, examined=False)


class _Exam(NamedTuple):
    loss: jax.Array
    gradient: Tree
    accuracy: jax.Array
