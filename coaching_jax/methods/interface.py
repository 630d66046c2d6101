"""What a method is, and the state that it carries from step to step."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import struct

from coaching_jax.batch import Batch, View
from coaching_jax.learner import Learner, Logits, Metrics, Tree
from coaching_jax.losses import accuracy
from coaching_jax.optimizers import capped


class State(struct.PyTreeNode):
    """Everything that training changes. Field names are keys in every checkpoint: do not rename them."""

    step: jax.Array
    student: Learner  # the network that the run delivers
    teacher: Learner | None
    memory: Tree  # whatever else the method keeps

    def ramp(self, warmup_steps: int) -> jax.Array:
        """Rises linearly to 1 over the first `warmup_steps`."""
        return jnp.minimum(1.0, (self.step + 1) / max(capped(warmup_steps, self.student.total_steps), 1))


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """A training method. Its fields are its `method.` keys. It knows no jit, mesh, file or logger."""

    # "learns": trained beside the student. "pretrained": trained on the labels first, unless `teacher.init` gives one.
    teacher: ClassVar[Literal["none", "learns", "pretrained"]] = "none"

    @property
    @abc.abstractmethod
    def views(self) -> tuple[View, ...]:
        """The views that `step` reads. No other is computed, and unlabeled images are read only if one needs them."""

    def init(self, num_classes: int, num_unlabeled: int) -> Tree:
        """The first `State.memory`."""
        return {}

    @abc.abstractmethod
    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        """One pure update. The caller advances `state.step`."""


def train_student(
    state: State, batch: Batch, views: tuple[View, ...], key: jax.Array, loss: Callable[[Logits], jax.Array]
) -> tuple[State, Metrics, Logits]:
    """The whole step of a method that is only a loss on the student's logits."""
    forward = state.student.forward(batch.select(*views), key)
    value, gradient = forward.gradient(loss)
    metrics = {"student_loss": value, "student_accuracy": accuracy(forward.logits["labeled"], batch.labels)}
    return state.replace(student=state.student.update(gradient, forward.batch_stats)), metrics, forward.logits
