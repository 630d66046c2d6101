"""A fit that trains only a head, on an encoder's features."""

import logging

import numpy as np

from coaching_jax.data.table import ImageTable, Role
from coaching_jax.experiment.settings import Settings
from coaching_jax.features.encoder import Encoder
from coaching_jax.features.folds import make_folds
from coaching_jax.features.learning import Task
from coaching_jax.features.logistic import Baseline, tuned_baseline
from coaching_jax.workflows.fit.fitted import Fitted
from coaching_jax.workflows.fit.gathering import pool_of, training_labels
from coaching_jax.workflows.fit.recipe import head_recipe

logger = logging.getLogger(__name__)


def fit_frozen(settings: Settings, table: ImageTable, encoder: Encoder, features: np.ndarray) -> Fitted:
    """Without test images, it cross-validates."""
    task = task_of(settings, table, features)
    head = task.learn()
    labeled = table.rows(Role.LABELED)
    folds = make_folds(table.labels[labeled], settings.seed)
    baseline = baseline_of(task, labeled, folds)

    scored = table.rows(Role.TEST)
    if len(scored) or not folds:
        scored_on = "test images"
        logits = task.projected[scored] @ head.kernel
        baseline_logits = baseline.logits(task.projection.centred(features[scored]))
    else:
        logger.info("Cross-validating, in %d folds.", len(folds))
        scored = np.concatenate([labeled[fold] for fold in folds])
        scored_on = "labeled images, cross-validated"
        logits = task.cross_validate([labeled[fold] for fold in folds])
        baseline_logits = np.concatenate([baseline.held_out[fold] for fold in folds])
    return Fitted(
        model=encoder.with_head(task.projection, head.kernel, table.classes),
        features=task.projected,
        coached_logits=task.projected[labeled] @ head.before_finetuning,
        scored=scored,
        scored_on=scored_on,
        logits=logits,
        baseline=("tuned " if folds else "") + "logistic regression on the same features",
        baseline_logits=baseline_logits,
        metrics=head.metrics,
    )


def task_of(settings: Settings, table: ImageTable, features: np.ndarray) -> Task:
    return Task(features, training_labels(table), pool_of(table), len(table.classes), head_recipe(settings))


def baseline_of(task: Task, labeled: np.ndarray, folds: list[np.ndarray]) -> Baseline:
    return tuned_baseline(task.projection.centred(task.features[labeled]), task.labels[labeled], folds)
