"""Trains a linear head on feature vectors, with the trainer's own step, in memory and with no run directory."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from coaching_jax.core.learner import Tree
from coaching_jax.data.collection import NO_LABEL, numbered
from coaching_jax.data.in_memory import ResidentSource
from coaching_jax.data.source import Summary
from coaching_jax.inference.forward import power_of_two
from coaching_jax.methods.coaching import Coaching
from coaching_jax.methods.interface import Curating, State
from coaching_jax.support.errors import Diverged
from coaching_jax.training.log_files import Row
from coaching_jax.training.mesh import make_mesh, replicated, to_devices
from coaching_jax.training.own_code import check_own_code
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.trainer import Trainer
from coaching_jax.training.window import Window

# Features are padded with zeros to a few shapes, so that folds and later fits share one compilation.
_MIN_ROWS = 1024
_COLUMNS_MULTIPLE = 128
_STEPS_PER_CALL = 50


class Head(NamedTuple):
    kernel: np.ndarray  # of shape (features, classes). Logits are features times this
    rows: list[Row]  # the method's metrics, as a run would have logged them


def fit_head(
    features: np.ndarray, labels: np.ndarray, teacher_kernel: np.ndarray, settings: Settings, feedback: bool = True
) -> Head:
    """Trains a student from zero, beside a teacher if the method has one, and then fine-tunes it.

    Args:
        features: float32, of shape (rows, features). Every row is drawn as an unlabeled example.
        labels: for each row, its class or NO_LABEL.
        teacher_kernel: the teacher's first kernel, of shape (features, classes).
        settings: the method, the optimizers and the seed.
        feedback: if False, Coaching's feedback is switched off, with the same draws and the same compilation.

    Raises:
        Diverged: if a NaN or an infinity arose.
    """
    training, finetuning = _stages(settings)
    if not feedback and isinstance(training.method, Coaching):
        switched_off = dataclasses.replace(training.method, feedback_weight=np.float64(0))  # a NumPy zero stays traced
        training = dataclasses.replace(training, method=switched_off)

    width, num_classes = teacher_kernel.shape
    source = _padded_source(features, labels, num_classes)
    teacher = np.pad(teacher_kernel, ((0, source.resident.shape[1] - width), (0, 0)))
    student, rows = _train(training, source, np.zeros_like(teacher), teacher)
    finetuned, _ = _train(finetuning, source, student, teacher)
    if not np.isfinite(finetuned).all():
        raise Diverged
    return Head(finetuned[:width], rows)


def head_weights(head: Tree) -> Tree:
    """The Flax variables of a network that is only this last layer, and takes feature vectors as they are."""
    width = len(head["kernel"])
    constants = {"pixel_mean": np.zeros(width, np.float32), "pixel_std": np.ones(width, np.float32)}
    return {"params": {"head": head}, "constants": constants}


@functools.lru_cache(maxsize=8)
def _stages(settings: Settings) -> tuple[Settings, ...]:
    """The settings of the training and of the fine-tuning. Nothing is evaluated or saved between their steps."""
    return tuple(
        dataclasses.replace(
            stage,
            dtype="float32",
            steps_per_call=min(stage.log_every, _STEPS_PER_CALL),
            eval_every=stage.steps,
            checkpoint_every=stage.steps,
        )
        for stage in (settings, settings.of_finetuning("none"))
    )


def _padded_source(features: np.ndarray, labels: np.ndarray, num_classes: int) -> ResidentSource:
    count, width = features.shape
    padded = np.pad(features, ((0, max(_MIN_ROWS, power_of_two(count)) - count), (0, -width % _COLUMNS_MULTIPLE)))
    labeled = np.flatnonzero(labels != NO_LABEL)
    summary = Summary(list(numbered(num_classes)), padded.shape[1], len(labeled), len(padded) - len(labeled))
    return ResidentSource(summary, padded, labeled, labels[labeled].astype(np.int32), pool=np.arange(count))


def _train(
    settings: Settings, source: ResidentSource, student: np.ndarray, teacher: np.ndarray
) -> tuple[np.ndarray, list[Row]]:
    """From the networks' first kernels to the student's last one, and the rows of metrics."""
    mesh = make_mesh(jax.local_devices()[:1])
    weights = {"student": head_weights({"kernel": student}), "teacher": head_weights({"kernel": teacher})}
    state: State = StateBuilder(settings, source.summary, mesh).make_state(weights)
    check_own_code(settings, state, source.summary.channels)
    if isinstance(settings.method, Curating):
        predictions = softmax(source.resident[source.pool] @ teacher, axis=-1)
        state = state.replace(memory=settings.method.curate(state.memory, [(source.pool, predictions)]))
    state = to_devices(jax.tree.map(np.array, state), replicated(mesh))  # copies, since the state is donated

    trainer = Trainer(settings, source, mesh, state)
    rows = []
    step = 0
    window = Window(step, withheld_labels=None)
    with trainer.calls() as calls:
        for call in calls:
            state, measured = trainer.take(state, call)
            window.add(measured)
            step += call.steps
            if settings.is_due(step, settings.log_every):
                rows.append({"step": step, **window.means()})
                window = Window(step, withheld_labels=None)
    return np.array(state.student.weights()["params"]["head"]["kernel"]), rows
