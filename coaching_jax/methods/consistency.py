"""Losses that ask a network to agree with itself. Each is a method of its own, and can serve Coaching's teacher."""

import abc
from typing import Literal

import jax
import jax.numpy as jnp

from coaching_jax.core.batch import Batch, View
from coaching_jax.core.diagnostics import pseudo_label_metrics
from coaching_jax.core.learner import Learner, Logits, Metrics, Terms, Tree, total
from coaching_jax.core.losses import hard_labels
from coaching_jax.methods.interface import State, supervised_loss, train_student

Targets = Literal["student", "average"]  # whose weights read the weak view


class Consistency(abc.ABC):
    def init(self, num_classes: int) -> Tree:
        """Returns the first value of the statistics that it keeps from step to step."""
        return {}

    def perturb(self, learner: Learner, batch: Batch, key: jax.Array) -> Batch:
        """Lets a loss make its own strong view, as VAT does. `key` is the dropout key of the pass to come."""
        return batch

    def observe(self, statistics: Tree, weak: jax.Array) -> Tree:
        """Returns the statistics after this batch, which its loss then reads."""
        return statistics

    def mask(self, weak: jax.Array, statistics: Tree) -> jax.Array:
        """Tells which images are confident enough to count."""
        return jnp.ones(len(weak), bool)

    def weight_in_force(self, weight: jax.Array, statistics: Tree) -> jax.Array:
        """The weight to apply, which may be lower than the one that the method asks for."""
        return weight

    @abc.abstractmethod
    def terms(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> Terms:
        """The loss, from the logits of the two views. Its main term is named "consistency"."""

    def loss(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> jax.Array:
        return total(self.terms(weak, strong, statistics))

    def weighted_terms(self, weight: jax.Array, logits: Logits, statistics: Tree) -> Terms:
        in_force = self.weight_in_force(weight, statistics)
        terms = self.terms(logits["weak"], logits["strong"], statistics)
        return {name: in_force * term for name, term in terms.items()}

    def cause_of_collapse(self, weight: float) -> str | None:
        """Explains a collapse, if this loss is known to be unstable at that weight."""
        return None

    def metrics(self, weight: jax.Array, weak: jax.Array, statistics: Tree) -> Metrics:
        return {
            "mask_rate": self.mask(weak, statistics).mean(),
            "consistency_weight": self.weight_in_force(weight, statistics),
        }


def train_consistent_student(
    state: State,
    batch: Batch,
    key: jax.Array,
    consistency: Consistency,
    weight: jax.Array,
    mask_above: float = 1.0,
    targets: Targets = "student",
) -> tuple[State, Metrics]:
    """The whole step of a method that trains one network on its labels and a consistency loss."""
    views: tuple[View, ...] = ("labeled", "weak", "strong")
    from_average: Logits = {}
    if targets == "average":  # in a pass of its own, the weak view needs no backward half
        views = ("labeled", "strong")
        from_average = state.student.averaged().forward(batch.select("weak"), jax.random.fold_in(key, 1)).logits

    def observed(logits: Logits) -> Tree:
        return consistency.observe(state.memory, jax.lax.stop_gradient(logits["weak"]))

    def loss(logits: Logits) -> Terms:
        logits = logits | from_average
        unsupervised = consistency.weighted_terms(weight, logits, observed(logits))
        return {"supervised": supervised_loss(state.student, logits, batch, mask_above), **unsupervised}

    perturbed = consistency.perturb(state.student, batch, key)
    updated, metrics, logits = train_student(state, perturbed, views, key, loss)
    logits = logits | from_average
    statistics = observed(logits)
    metrics |= pseudo_label_metrics(hard_labels(logits["weak"]), consistency.mask(logits["weak"], statistics))
    metrics["consistency_weight"] = consistency.weight_in_force(weight, statistics)
    return updated.replace(memory=statistics), metrics
