"""Temporal Ensembling (Laine and Aila, 2017, Algorithm 2): each image's target is an average of its past predictions.

An image's average moves when it is drawn, once an epoch, and not at the epoch's end. Labeled images come in a batch of
their own, so the weight needs no scaling by their share. There is no whitening, and the rate follows a cosine.
"""

import dataclasses

import jax
import jax.numpy as jnp

from coaching_jax.core.batch import Batch, StudentView, View
from coaching_jax.core.diagnostics import pseudo_label_metrics
from coaching_jax.core.learner import Learner, Logits, Metrics, Terms, Tree
from coaching_jax.core.losses import hard_labels, squared_error
from coaching_jax.methods.interface import Method, State, between, optimizer_of, scaled, supervised_loss, train_student
from coaching_jax.methods.per_example import empty_table, read_rows, write_rows
from coaching_jax.support.schema import Count, NonNegative, ProperFraction, Traced


@dataclasses.dataclass(frozen=True)
class TemporalEnsemble(Method):
    search_space = optimizer_of("student") | {
        "method.consistency_weight": scaled(5),
        "method.ensemble_decay": between(0.3, 0.95),
    }

    consistency_weight: Traced[NonNegative] = 30.0
    consistency_warmup_steps: Count = 0
    ensemble_decay: ProperFraction = 0.6
    student_view: StudentView = "weak"

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", self.student_view)

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        return {"ensemble": empty_table(num_unlabeled, student.num_classes)}

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        ensemble = read_rows(state.memory, batch.pool_indices)["ensemble"]
        total = ensemble.sum(axis=-1, keepdims=True)  # after t visits this is 1 - decay^t, their start-up correction
        targets = ensemble / jnp.where(total > 0, total, 1)
        seen = total[:, 0] > 0

        def loss(logits: Logits) -> Terms:
            weight = self.consistency_weight * state.gaussian_ramp(self.consistency_warmup_steps)
            consistency = squared_error(logits[self.student_view], targets, mask=seen)
            return {"supervised": supervised_loss(state.student, logits, batch), "consistency": weight * consistency}

        updated, metrics, logits = train_student(state, batch, self.views, key, loss)
        decay = self.ensemble_decay
        ensemble = decay * ensemble + (1 - decay) * jax.nn.softmax(logits[self.student_view])
        metrics |= pseudo_label_metrics(hard_labels(ensemble), seen)
        return updated.replace(memory=write_rows(state.memory, batch.pool_indices, {"ensemble": ensemble})), metrics
