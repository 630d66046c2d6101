"""What we add to the paper's Coaching. Each class is one addition: its `method.` keys, and what they do.

`Coaching` inherits them all. docs/method.md gives the reason for each.
"""

import dataclasses
import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.batch import Batch, view_key
from coaching_jax.core.learner import Learner, Logits, Terms, Tree
from coaching_jax.core.losses import cross_entropy
from coaching_jax.core.optimizers import NetworkSettings
from coaching_jax.core.traced import is_on
from coaching_jax.methods.consistency import Consistency
from coaching_jax.methods.freematch import FreeMatchLoss
from coaching_jax.methods.interface import State, supervised_loss
from coaching_jax.methods.uda import UDALoss
from coaching_jax.methods.vat import VATLoss
from coaching_jax.support.errors import UserError
from coaching_jax.support.schema import Fraction, NonNegative, Positive, PositiveCount, ProperFraction, Traced

_SHARES_DECAY = 0.95


@dataclasses.dataclass(frozen=True)
class MovingAverageTeacher:
    """Self-training from a moving average: before each step, the teacher's weights move toward the student's."""

    follow_decay: Traced[ProperFraction] = 0.0  # 0: the teacher is a network of its own

    def current_teacher(self, state: State) -> Learner:
        assert state.teacher is not None
        return state.teacher.following(state.student, self.follow_decay) if is_on(self.follow_decay) else state.teacher

    def labeling_teacher(self, teacher: Learner) -> Learner:
        """A batch's own statistics would centre the features on the pool's largest class, unlike the student's."""
        return teacher.with_running_statistics() if is_on(self.follow_decay) else teacher

    def check_teacher_can_follow(self, student: NetworkSettings, teacher: NetworkSettings) -> None:
        if self.follow_decay and student.arch != teacher.arch:
            raise UserError(
                "With method.follow_decay the teacher is an average of the student, so teacher.arch "
                f"({teacher.arch}) must be student.arch ({student.arch})."
            )
        if self.follow_decay and student.image_size != teacher.image_size:
            raise UserError("With method.follow_decay, teacher.image_size must be student.image_size.")


@dataclasses.dataclass(frozen=True)
class Sharpening:
    """Adjusts the teacher's logits before pseudo labels are drawn from them."""

    label_temperature: Traced[Positive] = 1.0
    label_alignment: NonNegative = 0.0  # favours the classes that were drawn least, so it assumes a balanced pool

    def sharpened(self, statistics: Tree, logits: jax.Array) -> jax.Array:
        logits = logits / self.label_temperature
        if not self.label_alignment:
            return logits
        return logits - self.label_alignment * jnp.log(statistics["class_shares"] + 1e-12)

    def first_shares(self, num_classes: int) -> Tree:
        return {"class_shares": jnp.ones(num_classes) / num_classes} if self.label_alignment else {}

    def observe_shares(self, statistics: Tree, logits: jax.Array) -> Tree:
        """Updates the moving average of each class's share of the pseudo labels."""
        if not self.label_alignment:
            return statistics
        shares = jax.nn.softmax(self.sharpened(statistics, logits)).mean(axis=0)
        return optax.incremental_update({"class_shares": shares}, statistics, 1 - _SHARES_DECAY)


@dataclasses.dataclass(frozen=True)
class LabeledStudent:
    """The student learns from the true labels too. In the paper it sees them only when it is fine-tuned."""

    labeled_weight: Traced[NonNegative] = 0.0

    def labeled_terms(self, student: Learner, batch: Batch, logits: Logits) -> Terms:
        if not is_on(self.labeled_weight):
            return {}
        return {"supervised": self.labeled_weight * supervised_loss(student, logits, batch)}


@dataclasses.dataclass(frozen=True)
class ConfidenceThreshold:
    """The student is taught only the images of which the teacher is sure, before any sharpening."""

    label_threshold: Traced[Fraction] = 0.0
    adaptive_threshold_decay: ProperFraction = 0.0  # of FreeMatch's threshold for each class. 0: there is none

    def first_thresholds(self, num_classes: int) -> Tree:
        return self._adaptive.init(num_classes) if self.adaptive_threshold_decay else {}

    def observe_confidence(self, statistics: Tree, logits: jax.Array) -> Tree:
        return self._adaptive.observe(statistics, logits) if self.adaptive_threshold_decay else statistics

    def with_confidence(self, batch: Batch, statistics: Tree, logits: jax.Array) -> Batch:
        """Adds the extra "confident", if there is a threshold: whether each unlabeled image passes it."""
        if not is_on(self.label_threshold) and not self.adaptive_threshold_decay:
            return batch
        confident = jax.nn.softmax(logits).max(axis=-1) >= self.label_threshold
        if self.adaptive_threshold_decay:
            confident &= self._adaptive.mask(logits, statistics)
        return batch.with_extras(confident=confident)

    @property
    def _adaptive(self) -> FreeMatchLoss:
        return FreeMatchLoss(self.adaptive_threshold_decay, fairness_weight=0)


def where_confident(batch: Batch, targets: jax.Array) -> jax.Array:
    """Sets the targets of the images below the threshold to zero, which teaches nothing."""
    return targets * batch.extras["confident"][:, None] if "confident" in batch.extras else targets


@dataclasses.dataclass(frozen=True)
class Mixup:
    """The student also learns from blends (Zhang et al., 2018) of each unlabeled image with a labeled one."""

    mixup_weight: Traced[NonNegative] = 0.0
    mixup_alpha: Traced[Positive] = 0.75

    def with_mixup(self, batch: Batch, key: jax.Array) -> Batch:
        """Adds the view "mixup", and the extra "mixup_share": the unlabeled image's share of each blend."""
        if not is_on(self.mixup_weight):
            return batch
        weak = batch.views["weak"]
        share = symmetric_beta(view_key(key, "mixup"), self.mixup_alpha, len(weak))
        blends = _blended(share, weak, batch.views["labeled_weak"])
        return batch.with_views(mixup=blends).with_extras(mixup_share=share)

    def mixup_terms(self, student: Learner, batch: Batch, pseudo_labels: jax.Array, logits: Logits) -> Terms:
        if not is_on(self.mixup_weight):
            return {}
        of_unlabeled = where_confident(batch, student.smoothed(pseudo_labels, "weak"))
        of_labeled = student.smoothed(batch.one_hot_labels(pseudo_labels), "labeled")
        targets = _blended(batch.extras["mixup_share"], of_unlabeled, of_labeled)
        return {"mixup": self.mixup_weight * cross_entropy(logits["mixup"], targets)}


def symmetric_beta(key: jax.Array, alpha: float, count: int) -> jax.Array:
    """Draws exactly from Beta(alpha, alpha), without the loops that make `jax.random.beta` slow to compile."""
    for_radius, for_angle = jax.random.uniform(key, (2, count))
    radius = jnp.sqrt(jnp.expm1(-jnp.log(for_radius) / alpha))
    scaled_t = radius * jnp.cos(2 * jnp.pi * for_angle)  # Student's t with 2 alpha degrees, over sqrt(2 alpha)
    return (1 + jnp.sin(jnp.arctan(scaled_t))) / 2


def _blended(share: jax.Array, unlabeled: jax.Array, labeled: jax.Array) -> jax.Array:
    """Blends each unlabeled row with a labeled one that is on the same device. Labeled rows repeat as needed."""
    groups = math.gcd(len(unlabeled), len(labeled))  # a multiple of the device count, which divides both
    grouped = labeled.reshape(groups, -1, *labeled.shape[1:])
    in_turn = jnp.arange(len(unlabeled) // groups) % grouped.shape[1]
    partners = grouped[:, in_turn].reshape(unlabeled.shape)
    share = jnp.expand_dims(share, range(1, unlabeled.ndim))
    return share * unlabeled + (1 - share) * partners


@dataclasses.dataclass(frozen=True)
class FeedbackSchedule:
    """Measures the feedback at only some steps, which is cheaper, or averages it over steps, which is less noisy."""

    feedback_every: PositiveCount = 1
    gradient_decay: ProperFraction = 0.0  # of the labeled gradient's moving average

    def cycle(self) -> tuple[Self, ...]:
        return (self, *[self.between_feedbacks()] * (self.feedback_every - 1))

    def between_feedbacks(self) -> Self:
        """The method for a step that measures no feedback. Internally, `feedback_every=0` marks such a step."""
        return dataclasses.replace(self, feedback_every=0)

    @property
    def skips_feedback(self) -> bool:
        return self.feedback_every == 0


@dataclasses.dataclass(frozen=True)
class ConsistencyChoice:
    """The teacher's loss on unlabeled images. The paper's is UDA, with a temperature and a threshold."""

    consistency: Literal["uda", "freematch", "vat"] = "uda"  # `uda_weight` weighs whichever is chosen
    uda_temperature: Traced[Positive] = 0.8
    uda_threshold: Traced[Fraction] = 0.0
    uda_backoff: bool = False
    alignment: bool = False
    threshold_decay: Fraction = 0.999
    fairness_weight: Traced[NonNegative] = 0.01
    vat_radius: Traced[NonNegative] = 3.0
    entropy_weight: Traced[NonNegative] = 0.2

    @property
    def consistency_loss(self) -> Consistency:
        match self.consistency:
            case "uda":
                return UDALoss(self.uda_temperature, self.uda_threshold, self.alignment, self.uda_backoff)
            case "freematch":
                return FreeMatchLoss(self.threshold_decay, self.fairness_weight)
            case "vat":
                return VATLoss(self.vat_radius, self.entropy_weight)

    def check_consistency_keys(self) -> None:
        if self.alignment and self.consistency != "uda":
            raise UserError(f"method.alignment is part of UDA's loss, and method.consistency is {self.consistency}.")
