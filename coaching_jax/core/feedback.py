"""The feedback: how the student's loss on labeled data becomes a loss for the teacher.

Each estimator turns the student's update and its labeled loss into a `Feedback`. docs/method.md derives them and lists
their scales.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.learner import Learner, Terms, Tree
from coaching_jax.core.losses import cross_entropy
from coaching_jax.core.own_optimizer import probe
from coaching_jax.support.errors import UserError

Estimator = Literal["cosine", "dot", "taylor", "discrete", "exact", "none"]

# These bring each estimator to about the size of a cosine, at which feedback_weight=1 trains.
_TYPICAL_SIZE = 0.1
_DISCRETE_SCALE = 0.3
_MIN_SPREAD = 1e-3


class History(NamedTuple):
    """Moving averages. A step uses those of h before it adds its own h, so that they add no bias."""

    baseline: jax.Array  # Section 3, detail 2
    variance: jax.Array  # about the baseline
    labeled_gradient: Tree | None = None

    @classmethod
    def start(cls, params: Tree | None) -> "History":
        """Without `params`, the labeled gradient is not averaged."""
        return cls(jnp.zeros(()), jnp.zeros(()) + _TYPICAL_SIZE**2, optax.tree.zeros_like(params))

    def smoothed(self, labeled_gradient: Tree, decay: float) -> tuple[Tree, "History"]:
        """Ours: one batch's labeled gradient is noisy, and the student moves slowly enough to average over several."""
        if self.labeled_gradient is None:
            return labeled_gradient, self
        average = optax.incremental_update(labeled_gradient, self.labeled_gradient, 1 - decay)
        return average, self._replace(labeled_gradient=average)

    def standardised(self, h: jax.Array) -> jax.Array:
        """Rescales an h whose size depends on the network and the learning rate. At the start, this is h itself."""
        return (h - self.baseline) * _TYPICAL_SIZE / jnp.maximum(jnp.sqrt(self.variance), _MIN_SPREAD)

    def updated(self, h: jax.Array, decay: float) -> "History":
        now = (h, (h - self.baseline) ** 2)
        baseline, variance = optax.incremental_update(now, (self.baseline, self.variance), 1 - decay)
        return self._replace(baseline=baseline, variance=variance)


@dataclasses.dataclass(frozen=True)
class StudentUpdate:
    """Equation 1: one step of the student on pseudo labels."""

    pseudo_labels: jax.Array  # one row for each image: one-hot, or soft
    before: Learner
    after: Learner
    loss: Terms
    gradient: Tree  # g_u
    gradient_from: Callable[[jax.Array], Tree]  # what g_u would be for any pseudo labels


@dataclasses.dataclass(frozen=True)
class LabeledLoss:
    """Equation 2: the student's loss on the labeled batch. The compiler drops whatever an estimator does not read."""

    before: jax.Array  # the student's update
    after: jax.Array
    gradient: Tree  # g_l, after the update


@dataclasses.dataclass(frozen=True)
class Feedback:
    h: jax.Array  # before the baseline is subtracted
    loss: Callable[[jax.Array], jax.Array]  # of the teacher's logits, the ones that the pseudo labels came from


def no_feedback() -> Feedback:
    return Feedback(jnp.zeros(()), lambda logits: jnp.zeros(()))


def estimate(estimator: Estimator, update: StudentUpdate, labeled: LabeledLoss, history: History) -> Feedback:
    match estimator:
        case "dot":  # Equation 3
            h = optax.tree.vdot(update.gradient, _helpful_gradient(update, labeled))
            return _reinforce(update, h, history.standardised(h))
        case "cosine":  # Section 3, detail 1
            h = _cosine(update.gradient, labeled.gradient)
            return _reinforce(update, h, h - history.baseline)
        case "taylor":  # `dot` to first order. Before minus after: an update that helped has a positive h.
            h = labeled.before - labeled.after
            return _reinforce(update, h, history.standardised(h))
        case "discrete":
            h = jnp.where(labeled.before > labeled.after, 1.0, -0.1)
            return _reinforce(update, h, _DISCRETE_SCALE * h)
        case "exact":
            return _exact(update, labeled)
        case "none":
            return no_feedback()


def check_own_optimizer(estimator: Estimator, student: Learner) -> None:
    """Refuses an estimator that would be wrong under the student's optimizer, which is the user's own."""
    if estimator in ("cosine", "none"):  # these read nothing of the update
        return
    name = student.settings.optimizer
    found = jax.device_get(probe(name, student.params))
    differentiates = estimator in ("exact", "dot")
    if not found.always_updates:
        flaw = "does not act on every step's gradient. Set method.feedback=cosine"
    elif differentiates and not found.has_finite_derivative:
        flaw = (
            "has a NaN derivative, as a square root or a norm has at zero. Give Adam eps_root=1e-16, clip with "
            "student.clip_norm, or set method.feedback to cosine, taylor or discrete"
        )
    elif differentiates and not found.has_nonzero_derivative:
        flaw = "has a derivative of zero, as a sign has. Set method.feedback to cosine, taylor or discrete"
    elif estimator == "dot" and not found.is_linear:
        flaw = "is not linear in the gradient. Set method.feedback to exact, cosine, taylor or discrete"
    else:
        return
    raise UserError(f"method.feedback={estimator} cannot follow the update of {name}, which {flaw}.")


def _reinforce(update: StudentUpdate, h: jax.Array, advantage: jax.Array) -> Feedback:
    """Equations 3 and 4: labels that helped become more likely. The mean is Equation 4's sum over the batch size."""
    return Feedback(h, lambda logits: advantage * cross_entropy(logits, update.pseudo_labels))


def _exact(update: StudentUpdate, labeled: LabeledLoss) -> Feedback:
    """The gradient of Equation 2 itself, with no sampling. The pseudo labels must be the teacher's probabilities.

    Cross-entropy is linear in the label, so the expected student is the one that learned the teacher's soft labels.
    The chain rule then gives the labeled loss's derivative in each image's probability of each class.
    """
    _, pull_back = jax.vjp(update.gradient_from, update.pseudo_labels)
    (benefit,) = pull_back(_helpful_gradient(update, labeled))
    expected = jnp.sum(update.pseudo_labels * benefit, axis=-1, keepdims=True)
    advantage = benefit - expected  # changes no gradient, since probabilities sum to one
    size = jnp.sqrt(jnp.mean(advantage**2))
    cost = -_TYPICAL_SIZE * advantage / jnp.where(size > 0, size, 1)
    # The sum of `expected` is `dot`'s h for the soft labels. Here it is only logged.
    return Feedback(expected.sum(), lambda logits: jnp.mean(jnp.sum(jax.nn.softmax(logits) * cost, axis=-1)))


def _helpful_gradient(update: StudentUpdate, labeled: LabeledLoss) -> Tree:
    """The direction in which a change of g_u lowers the labeled loss: lr * g_l, under plain SGD.

    The paper derives that case alone. Pulling g_l back through the update covers momentum, Adam and clipping too.
    """
    student = update.before
    _, pull_back = jax.vjp(lambda g_u: student.update(g_u, student.batch_stats).params, update.gradient)
    return optax.tree.scale(-1, pull_back(labeled.gradient)[0])


def _cosine(a: Tree, b: Tree) -> jax.Array:
    norms = optax.tree.norm(a) * optax.tree.norm(b)
    return optax.tree.vdot(a, b) / jnp.where(norms > 0, norms, 1)
