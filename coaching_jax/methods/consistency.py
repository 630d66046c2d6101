"""Losses that ask a network to agree with itself. Each is a method of its own, and can serve Coaching's teacher."""

import abc
from typing import Literal

import jax

from coaching_jax.core.batch import Batch, View
from coaching_jax.core.learner import Learner, Logits, Metrics, Tree
from coaching_jax.core.losses import hard_labels
from coaching_jax.methods.interface import State, supervised_loss, train_student

Targets = Literal["student", "average"]  # whose weights read the weak view


class Consistency(abc.ABC):
    def init(self, num_classes: int) -> Tree:
        """The statistics that it keeps."""
        return {}

    def perturb(self, learner: Learner, batch: Batch, key: jax.Array) -> Batch:
        """For a loss that makes its own strong view. `key` is that of the pass to come."""
        return batch

    def observe(self, statistics: Tree, weak: jax.Array) -> Tree:
        """The statistics after this batch, which its loss then reads."""
        return statistics

    @abc.abstractmethod
    def loss(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> jax.Array:
        """Of the logits of the two views."""


def train_consistent_student(
    state: State,
    batch: Batch,
    key: jax.Array,
    consistency: Consistency,
    weight: jax.Array,
    mask_above: float = 1.0,
    targets: Targets = "student",
) -> tuple[State, Metrics]:
    """One network, on its labels and a consistency loss."""
    views: tuple[View, ...] = ("labeled", "weak", "strong")
    from_average: Logits = {}
    if targets == "average":  # in a pass of its own, the weak view needs no backward half
        views = ("labeled", "strong")
        from_average = state.student.averaged().forward(batch.select("weak"), jax.random.fold_in(key, 1)).logits

    def observed(logits: Logits) -> Tree:
        return consistency.observe(state.memory, jax.lax.stop_gradient(logits["weak"]))

    def loss(logits: Logits) -> jax.Array:
        logits = logits | from_average
        unsupervised = consistency.loss(logits["weak"], logits["strong"], observed(logits))
        return supervised_loss(state.student, logits, batch, mask_above) + weight * unsupervised

    perturbed = consistency.perturb(state.student, batch, key)
    updated, metrics, logits = train_student(state, perturbed, views, key, loss)
    logits = logits | from_average
    return updated.replace(memory=observed(logits)), {**metrics, "class_shares": hard_labels(logits["weak"]).mean(0)}
