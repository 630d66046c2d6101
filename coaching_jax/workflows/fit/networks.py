"""A fit that trains whole networks on the images, as ordinary runs inside its directory.

Cross-validation would be too slow. Without test images, one fold of the labels is held out, and never learned from.
"""

import numpy as np

from coaching_jax.data.collection import DamageCount
from coaching_jax.data.sources import source_of
from coaching_jax.data.table import USED, ImageTable, Role
from coaching_jax.experiment import running
from coaching_jax.experiment.finetuning import finetune_settings
from coaching_jax.experiment.settings import Settings
from coaching_jax.features.encoder import Encoder
from coaching_jax.features.folds import make_folds
from coaching_jax.inference.forward import Inference, Seen
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.training.opening import load_model
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.workflows.fit.directory import COACHING, FINETUNE, LABELS_ONLY, MAY_MOVE
from coaching_jax.workflows.fit.fitted import Fitted
from coaching_jax.workflows.fit.frozen import baseline_of, task_of
from coaching_jax.workflows.fit.gathering import pool_of
from coaching_jax.workflows.fit.recipe import baseline_settings, with_networks


def fit_from_nothing(settings: Settings, table: ImageTable, fit: RunDirectory) -> Fitted:
    runs = _Runs(settings, table, fit)
    alone = runs.train(baseline_settings(settings), LABELS_ONLY)
    coached = runs.train(settings, COACHING)
    return runs.finish(
        settings,
        coached_logits=runs.look(coached, table.rows(Role.LABELED)).logits,
        baseline="the same network on the labels alone",
        baseline_logits=runs.look(alone, runs.scored).logits,
    )


def fit_unfrozen(
    settings: Settings, table: ImageTable, encoder: Encoder, features: np.ndarray, fit: RunDirectory
) -> Fitted:
    """The networks start as the encoder, with a head that was fitted to its frozen features."""
    runs = _Runs(settings, table, fit)
    task = task_of(settings, runs.table, features)
    head = task.learn()
    first = encoder.with_head(task.projection, head.kernel, table.classes)
    settings = with_networks(settings, arch=first.arch, init="none")
    runs.train(settings, COACHING, starts=dict.fromkeys(settings.networks, first))

    labeled = runs.table.rows(Role.LABELED)
    baseline = baseline_of(task, labeled, make_folds(table.labels[labeled], settings.seed))
    return runs.finish(
        settings,
        coached_logits=task.projected[table.rows(Role.LABELED)] @ head.before_finetuning,
        baseline="logistic regression on the frozen features",
        baseline_logits=baseline.logits(task.projection.centred(features[runs.scored])),
    )


class _Runs:
    """Those of one fit, which all learn from the same images."""

    def __init__(self, settings: Settings, table: ImageTable, fit: RunDirectory) -> None:
        self._fit = fit
        self._scored_on = "test images"
        labeled = table.rows(Role.LABELED)
        folds = make_folds(table.labels[labeled], settings.seed)
        if folds and not len(table.rows(Role.TEST)):
            table = table.with_role(labeled[folds[0]], Role.TEST)
            labeled = labeled[~folds[0]]
            self._scored_on = "labeled images that were held out"
        self.table = table
        self.scored = table.rows(Role.TEST)
        unlabeled = table.take(np.setdiff1d(pool_of(table), labeled))
        is_inception = settings.augment.crop == "inception"
        self._source = source_of(table.take(labeled), {"unlabeled": unlabeled}, settings.data, is_inception)

    def train(self, settings: Settings, name: str, starts: dict[str, StoredModel] | None = None) -> StoredModel:
        running.train(settings, self._fit.path / name, source=self._source, starts=starts, movable=MAY_MOVE)
        return load_model(str(self._fit.path / name))

    def look(self, model: StoredModel, rows: np.ndarray) -> Seen:
        return Inference(model).over(self.table, rows, DamageCount(self.table.origin, len(self.table)))

    def finish(
        self, settings: Settings, coached_logits: np.ndarray, baseline: str, baseline_logits: np.ndarray
    ) -> Fitted:
        """Fine-tunes the student, and runs it over every image."""
        model = self.train(finetune_settings(settings, str(self._fit.path / COACHING)), FINETUNE)
        rows = self.table.rows(*USED)
        seen = self.look(model, rows)
        features = np.zeros((len(self.table), model.width), np.float32)
        features[rows] = seen.features
        return Fitted(
            model=model,
            features=features,
            coached_logits=coached_logits,
            scored=self.scored,
            scored_on=self._scored_on,
            logits=seen.logits[np.isin(rows, self.scored)],
            baseline=baseline,
            baseline_logits=baseline_logits,
        )
