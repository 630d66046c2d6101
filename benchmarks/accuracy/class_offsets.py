"""Two ways to learn an offset for each class of a moving-average teacher. `long_tail.py` compares them.

Both read a fixed set of labeled images, in which every class counts equally.
"""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from coaching_jax.core.batch import Batch
from coaching_jax.core.diagnostics import pseudo_label_metrics, update_metrics
from coaching_jax.core.feedback import History, LabeledLoss, StudentUpdate, estimate
from coaching_jax.core.learner import Learner, Metrics, Pass, Terms, Tree
from coaching_jax.extend import Coaching, State, Traced, cross_entropy

_ADAM = optax.scale_by_adam(b1=0.5)


@dataclasses.dataclass(frozen=True)
class WithOffsets(Coaching):
    """Coaching in which the offsets are all that the teacher learns, once in `feedback_every` steps."""

    offset_images: str = ""  # an .npz file of `pixels` and `labels`
    offset_lr: Traced[float] = 0.05

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        offsets = jnp.zeros(student.num_classes)
        with np.load(self.offset_images) as stored:
            images = jnp.array(stored["pixels"] / np.float32(255))
            labels = jnp.array(stored["labels"])
        return {"offsets": offsets, "adam": _ADAM.init(offsets), "images": images, "labels": labels}

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        memory = state.memory
        teacher = self.current_teacher(state)
        logits = self.labeling_teacher(teacher).forward(batch.select("weak"), key).logits["weak"]
        pseudo_labels = jax.nn.softmax((logits + memory["offsets"]) / self.label_temperature)
        batch = self.with_mixup(batch, key)
        student_pass = state.student.forward(batch.select(*self._student_views), key)

        def learn(labels: jax.Array) -> tuple[Terms, Tree]:
            return student_pass.gradient(lambda logits: self.student_loss(state, batch, labels, logits, {}))

        loss, gradient = learn(pseudo_labels)
        student = state.student.update(gradient, student_pass.batch_stats)
        if not self.skips_feedback:
            update = StudentUpdate(pseudo_labels, state.student, student, loss, gradient, lambda y: learn(y)[1])
            change, adam = _ADAM.update(self.offset_gradient(memory, teacher, logits, update), memory["adam"])
            memory = memory | {"offsets": memory["offsets"] - self.offset_lr * change, "adam": adam}
        metrics = update_metrics("student", state.student, loss, gradient) | pseudo_label_metrics(pseudo_labels)
        teacher = teacher.replace(updates=teacher.updates + 1)  # which lengthens its moving average
        return state.replace(student=student, teacher=teacher, memory=memory), metrics

    @abc.abstractmethod
    def offset_gradient(self, memory: Tree, teacher: Learner, logits: jax.Array, update: StudentUpdate) -> jax.Array:
        """`logits` are the teacher's for the unlabeled batch, without the offsets."""


@dataclasses.dataclass(frozen=True)
class FeedbackOffsets(WithOffsets):
    """The offsets follow the exact feedback, much as in L2AC (Wang et al., 2023)."""

    def offset_gradient(self, memory: Tree, teacher: Learner, logits: jax.Array, update: StudentUpdate) -> jax.Array:
        student_pass = _as_delivered(update.after, memory["images"])
        loss, gradient = student_pass.gradient(lambda logits: _balanced_loss(logits["labeled_weak"], memory["labels"]))
        feedback = estimate("exact", update, LabeledLoss(loss, loss, gradient), History.start(None))
        return jax.grad(lambda offsets: feedback.loss((logits + offsets) / self.label_temperature))(memory["offsets"])


@dataclasses.dataclass(frozen=True)
class FittedOffsets(WithOffsets):
    """The offsets lower the teacher's own loss, with no look at the student, much as in SEVAL (Li et al., 2024)."""

    def offset_gradient(self, memory: Tree, teacher: Learner, logits: jax.Array, update: StudentUpdate) -> jax.Array:
        of_labeled = _as_delivered(teacher, memory["images"]).logits["labeled_weak"]
        return jax.grad(lambda offsets: _balanced_loss(of_labeled + offsets, memory["labels"]))(memory["offsets"])


def _as_delivered(learner: Learner, images: jax.Array) -> Pass:
    """A pass without logit adjustment, and without the statistics of a batch whose classes are not the pool's."""
    unadjusted = learner.with_running_statistics().replace(class_shares=None)
    return unadjusted.forward({"labeled_weak": images}, jax.random.key(0))


def _balanced_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    counts = jnp.bincount(labels, length=logits.shape[-1])
    return cross_entropy(logits, labels, mask=counts.mean() / counts[labels])
