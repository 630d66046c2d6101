"""Interpolation Consistency Training (Verma et al., 2019): a blend of two images must get the blend of their targets.

The targets come from the student's moving average, as in Mean Teacher. Each pair has its own share, where the authors
draw one for the batch, and there is no whitening.
"""

import dataclasses

import jax
import jax.numpy as jnp

from coaching_jax.core.batch import Batch, StudentView, View
from coaching_jax.core.diagnostics import pseudo_label_metrics
from coaching_jax.core.learner import Logits, Metrics, Terms
from coaching_jax.core.losses import cross_entropy, hard_labels, squared_error
from coaching_jax.methods.interface import Method, State, optimizer_of, scaled, train_student
from coaching_jax.support.schema import Count, NonNegative, Positive, Traced


@dataclasses.dataclass(frozen=True)
class ICT(Method):
    search_space = optimizer_of("student") | {"method.consistency_weight": scaled(5), "method.mixup_alpha": scaled(5)}

    consistency_weight: Traced[NonNegative] = 100.0
    consistency_warmup_steps: Count = 0
    mixup_alpha: Traced[Positive] = 1.0
    student_view: StudentView = "weak"

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", "weak", self.student_view)

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        teacher_key, labeled_key, unlabeled_key, student_key = jax.random.split(key, 4)
        teacher_logits = state.student.averaged().forward(batch.select("weak"), teacher_key).logits["weak"]
        true_labels = batch.mixed("labeled", batch.one_hot_labels(teacher_logits))
        labeled, labels = mix_up(batch.views["labeled"], true_labels, self.mixup_alpha, labeled_key)
        guesses = jax.nn.softmax(teacher_logits)
        unlabeled, targets = mix_up(batch.views[self.student_view], guesses, self.mixup_alpha, unlabeled_key)

        def loss(logits: Logits) -> Terms:
            weight = self.consistency_weight * state.gaussian_ramp(self.consistency_warmup_steps)
            supervised = cross_entropy(logits["labeled"], state.student.smoothed(labels, "labeled"))
            return {"supervised": supervised, "consistency": weight * squared_error(logits["strong"], targets)}

        blended = batch.with_views(labeled=labeled, strong=unlabeled).replace(labels=labels.argmax(axis=-1))
        updated, metrics, _ = train_student(state, blended, ("labeled", "strong"), student_key, loss)
        return updated, metrics | pseudo_label_metrics(hard_labels(teacher_logits))


def mix_up(
    images: jax.Array, targets: jax.Array, alpha: float, key: jax.Array, mostly_own: bool = False
) -> tuple[jax.Array, jax.Array]:
    """MixUp (Zhang et al., 2018): blends each image and its target with a random partner's, by a Beta share."""
    partner_key, share_key = jax.random.split(key)
    partners = jax.random.permutation(partner_key, len(images))
    # Not `symmetric_beta`: runs of earlier releases resume with these draws.
    share = jax.random.beta(share_key, alpha, alpha, (len(images),), images.dtype)
    share = jnp.maximum(share, 1 - share) if mostly_own else share

    def blend(array: jax.Array) -> jax.Array:
        return jax.vmap(lambda share, own, other: share * own + (1 - share) * other)(share, array, array[partners])

    return blend(images), blend(targets)
