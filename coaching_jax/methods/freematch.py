"""FreeMatch (Wang et al., 2023): FixMatch with a threshold that follows the network's confidence in each class.

As in FixMatch, the strong view and the end of the schedule are ours. On SVHN the threshold has an upper limit only.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Learner, Metrics, Terms, Tree
from coaching_jax.core.losses import cross_entropy, hard_labels
from coaching_jax.methods.consistency import Consistency, Targets, train_consistent_student
from coaching_jax.methods.interface import Method, State, optimizer_of, scaled
from coaching_jax.support.schema import Count, Fraction, NonNegative, Traced


@dataclasses.dataclass(frozen=True)
class FreeMatchLoss(Consistency):
    decay: float
    fairness_weight: float
    max_threshold: float = 1.0

    def init(self, num_classes: int) -> Tree:
        uniform = jnp.ones(num_classes) / num_classes
        return {"confidence": uniform[0], "mean_prediction": uniform, "histogram": uniform.copy()}

    def observe(self, statistics: Tree, weak: jax.Array) -> Tree:
        probabilities = jax.nn.softmax(weak)
        now = {
            "confidence": probabilities.max(axis=-1).mean(),  # the global threshold
            "mean_prediction": probabilities.mean(axis=0),
            "histogram": hard_labels(weak).mean(axis=0),
        }
        return optax.incremental_update(now, statistics, 1 - self.decay)

    def mask(self, weak: jax.Array, statistics: Tree) -> jax.Array:
        """Self-adaptive thresholding: a class that is predicted less needs less confidence."""
        mean = statistics["mean_prediction"]
        thresholds = jnp.minimum(statistics["confidence"], self.max_threshold) * mean / mean.max()
        return jax.nn.softmax(weak).max(axis=-1) >= jnp.sum(hard_labels(weak) * thresholds, axis=-1)

    def terms(self, weak: jax.Array, strong: jax.Array, statistics: Tree) -> Terms:
        confident = self.mask(weak, statistics)

        # Self-adaptive fairness, which the paper defines as a negated cross-entropy.
        kept = confident[:, None]
        in_batch = _per_label((kept * jax.nn.softmax(strong)).sum(axis=0), (kept * hard_labels(strong)).sum(axis=0))
        running = _per_label(statistics["mean_prediction"], statistics["histogram"])
        fairness = jnp.sum(running * jnp.log(in_batch + 1e-12))
        return {
            "consistency": cross_entropy(strong, hard_labels(weak), mask=confident),
            "fairness": self.fairness_weight * fairness * confident.any(),
        }


def _per_label(probability: jax.Array, histogram: jax.Array) -> jax.Array:
    """SumNorm(p / h), without the classes that got no label."""
    ratio = jnp.where(histogram > 0, probability / jnp.maximum(histogram, 1e-12), 0)
    return ratio / jnp.maximum(ratio.sum(), 1e-12)


@dataclasses.dataclass(frozen=True)
class FreeMatch(Method):
    views = ("labeled", "weak", "strong")
    search_space = optimizer_of("student") | {
        "method.consistency_weight": scaled(4),
        "method.threshold_decay": [0.9, 0.99, 0.999],
        "method.fairness_weight": scaled(10),
    }

    consistency_weight: Traced[NonNegative] = 1.0
    consistency_warmup_steps: Count = 0
    threshold_decay: Fraction = 0.999
    max_threshold: Traced[Fraction] = 1.0
    fairness_weight: Traced[NonNegative] = 0.01
    targets: Targets = "student"

    @property
    def _loss(self) -> FreeMatchLoss:
        return FreeMatchLoss(self.threshold_decay, self.fairness_weight, self.max_threshold)

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        return self._loss.init(student.num_classes)

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        weight = self.consistency_weight * state.ramp(self.consistency_warmup_steps)
        return train_consistent_student(state, batch, key, self._loss, weight, targets=self.targets)
