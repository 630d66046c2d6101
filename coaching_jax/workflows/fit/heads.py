"""Coaching on cached features: a teacher and a student head, through the same step and loop as any other run."""

import dataclasses

import jax
import numpy as np

from coaching_jax import experiment
from coaching_jax.assembly import Assembly
from coaching_jax.data.in_memory import ResidentSource
from coaching_jax.data.settings import Framing
from coaching_jax.settings import Settings
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.stored_model import StoredModel, load_checkpointed
from coaching_jax.workflows.finetune import finetune_settings
from coaching_jax.workflows.fit.directory import COACHING, FINETUNE
from coaching_jax.workflows.fit.gathering import Gathered
from coaching_jax.workflows.fit.projection import Projection
from coaching_jax.workflows.fit.propagation import first_teacher


@dataclasses.dataclass(frozen=True)
class Heads:
    projection: Projection
    coached: np.ndarray  # the student's kernel before fine-tuning
    kernel: np.ndarray

    def logits(self, rows: np.ndarray, coached: bool = False) -> np.ndarray:
        return self.projection.projected[rows] @ (self.coached if coached else self.kernel)


def train_heads(settings: Settings, data: Gathered, features: np.ndarray, fit: RunDirectory, recorded: bool) -> Heads:
    """Nothing here depends on `data.test`, not even the centre: with few images, that alone would give labels away."""
    projection, labeled = Projection.of(features, data.pool, len(data.classes)), data.labeled
    summary = dataclasses.replace(data.summary(), channels=projection.projected.shape[1], test=0)
    source = ResidentSource(summary, projection.projected[:, None, None], labeled.rows, labeled.labels, data.pool)

    def run(settings: Settings, directory: RunDirectory, **kernels: np.ndarray) -> np.ndarray:
        starts = {role: _as_model(kernel, data.classes) for role, kernel in kernels.items()}
        if recorded:
            if directory.path.exists():  # these take seconds, and on another machine the axes could have other signs
                directory.path.rmtree()
            experiment.train(settings, directory.path, source=source, starts=starts)
            weights = load_checkpointed(directory).weights
        else:
            assembly = Assembly(settings, summary, make_mesh())
            first = assembly.start(source, starts)
            weights = assembly.stepper(source, first).rehearse(first).student.weights()
        return jax.device_get(weights["params"]["head"]["kernel"])

    teacher, coaching = first_teacher(projection, data, settings.seed), RunDirectory(fit.path / COACHING)
    coached = run(settings, coaching, teacher=teacher, student=np.zeros_like(teacher))
    tuned = run(finetune_settings(settings, coaching), RunDirectory(fit.path / FINETUNE), student=coached)
    return Heads(projection, coached, tuned)


def _as_model(kernel: np.ndarray, classes: tuple[str, ...]) -> StoredModel:
    width = len(kernel)
    constants = {"pixel_mean": np.zeros(width, np.float32), "pixel_std": np.full(width, 1 / 255, np.float32)}
    weights = {"params": {"head": {"kernel": kernel}}, "constants": constants}  # which undo the views' division by 255
    return StoredModel("a head", "none", classes, Framing(1, 1, width), weights)
