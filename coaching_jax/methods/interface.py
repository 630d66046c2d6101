"""What a method is, and the state that it carries from step to step."""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from coaching_jax.core.batch import Batch, View, is_labeled
from coaching_jax.core.diagnostics import update_metrics
from coaching_jax.core.learner import Learner, Logits, Loss, Metrics, Tree
from coaching_jax.core.losses import accuracy, unconfident_cross_entropy
from coaching_jax.core.optimizers import NetworkSettings, capped
from coaching_jax.core.traced import WithTracedFields

# What `coaching tune` may try for each key, in the form of a --space file. A list holds choices.
SearchSpace = dict[str, list[Any] | dict[str, Any]]


def between(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high}


def scaled(factor: float) -> dict[str, Any]:
    """The range from the config's own value divided by `factor` to that value times `factor`."""
    return {"factor": factor}


def optimizer_of(role: str) -> SearchSpace:
    return {f"{role}.lr": scaled(4), f"{role}.weight_decay": scaled(5)}


class State(struct.PyTreeNode):
    """Everything that training changes. Field names are keys in every checkpoint: do not rename them."""

    step: jax.Array
    student: Learner  # the network that the run delivers
    teacher: Learner | None
    memory: Tree  # whatever else the method keeps

    @property
    def learners(self) -> dict[str, Learner]:
        return {"student": self.student} | ({} if self.teacher is None else {"teacher": self.teacher})

    def observing(self, pseudo_label_shares: jax.Array) -> "State":
        learners = {role: learner.observing(pseudo_label_shares) for role, learner in self.learners.items()}
        return self.replace(**learners)

    def ramp(self, warmup_steps: int) -> jax.Array:
        """Rises linearly to 1 over the first `warmup_steps`."""
        return jnp.minimum(1.0, (self.step + 1) / max(capped(warmup_steps, self.student.total_steps), 1))

    def gaussian_ramp(self, warmup_steps: int) -> jax.Array:
        """The slower start of Laine and Aila (2017), from 0.007 to 1."""
        return jnp.exp(-5 * (1 - self.ramp(warmup_steps)) ** 2)


@dataclasses.dataclass(frozen=True)
class Method(WithTracedFields, abc.ABC):
    """A training method. Its fields are its `method.` keys. It knows no jit, mesh, file or logger."""

    # "learns": trained beside the student. "pretrained": trained on the labels first, unless `teacher.init` gives one.
    teacher: ClassVar[Literal["none", "learns", "pretrained"]] = "none"
    search_space: ClassVar[SearchSpace] = optimizer_of("student")

    @property
    @abc.abstractmethod
    def views(self) -> tuple[View, ...]:
        """The views that `step` reads. No other is computed, and unlabeled images are read only if one needs them."""

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        """Returns the first `State.memory`."""
        return {}

    @abc.abstractmethod
    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        """One pure update, which is traced by `jax.jit`. The caller advances `state.step`.

        Returns:
            The next state, with the same shapes and types, and scalars to log by their names.
        """

    def check(self, student: NetworkSettings, teacher: NetworkSettings) -> None:
        """Raises UserError if it cannot train such networks."""

    def check_own_optimizer(self, student: Learner) -> None:
        """Raises UserError if it would be wrong under the student's optimizer, which is the user's own."""

    def cycle(self) -> tuple["Method", ...]:
        """The kinds of step that it takes in turn. They share one memory, and read no view that `self` does not."""
        return (self,)

    @property
    def learns_from_labels(self) -> bool:
        """Whether the labels reach any network. If not, staying at chance is no failure."""
        return any(map(is_labeled, self.views))

    def cause_of_collapse(self) -> str:
        """The likeliest cause under these settings, for the message that stops a collapsed run."""
        return "a learning rate, or the weight of a loss on the unlabeled images, that is too high"

    def control(self) -> "Method | None":
        """The same method with its feedback off, if it has any. `coaching compare` runs that beside it."""
        return None


class Curating(Method):
    """A method whose teacher looks at the whole pool before the first step, and chooses the images to draw from."""

    @abc.abstractmethod
    def curate(self, memory: Tree, predictions: Iterable[tuple[np.ndarray, np.ndarray]]) -> Tree:
        """Returns the memory of step 0, from batches of pool indices and the teacher's probabilities for them."""

    @abc.abstractmethod
    def curated(self, memory: Tree) -> np.ndarray:
        """Returns the chosen pool indices. One that occurs twice is drawn twice as often."""


def supervised_loss(learner: Learner, logits: Logits, batch: Batch, mask_above: float = 1.0) -> jax.Array:
    """The cross-entropy on the view "labeled", with the learner's label smoothing and any CutMix.

    Args:
        learner: the network that gave the logits.
        logits: by view, each of shape (batch, classes).
        batch: the batch that the logits came from.
        mask_above: leaves out the examples whose label has a higher probability than this.
    """
    targets = batch.mixed("labeled", batch.one_hot_labels(logits["labeled"]))
    return unconfident_cross_entropy(logits["labeled"], targets, learner.smoothed(targets, "labeled"), mask_above)


def train_student(
    state: State, batch: Batch, views: tuple[View, ...], key: jax.Array, loss: Callable[[Logits], Loss]
) -> tuple[State, Metrics, Logits]:
    """The whole step of a method that is only a loss on the student's logits.

    Args:
        state: the state that `Method.step` was given.
        batch: the batch that `Method.step` was given.
        views: the views that the student sees, in one pass.
        key: for dropout.
        loss: from the logits of each view, of shape (batch, classes), to a scalar, or to a dict of terms that are
            added up, and logged by their names.

    Returns:
        The state with the student updated, the metrics, and the logits from before the update.
    """
    forward = state.student.forward(batch.select(*views), key)
    value, gradient = forward.gradient(loss)
    metrics = update_metrics("student", state.student, value, gradient)
    if "labeled" in views:
        metrics["student_accuracy"] = accuracy(forward.logits["labeled"], batch.labels)
    return state.replace(student=state.student.update(gradient, forward.batch_stats)), metrics, forward.logits
