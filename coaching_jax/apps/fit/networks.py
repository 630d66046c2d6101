"""A fit that trains whole networks on the images, as ordinary runs inside its directory.

Cross-validation would be too slow. Without test images, one fold of the labels is held out and never trained on.
"""

import dataclasses
from collections.abc import Set

import numpy as np

from coaching_jax.apps.features.full_model import with_head
from coaching_jax.apps.features.learning import make_folds
from coaching_jax.apps.features.logistic import calibration_scale
from coaching_jax.apps.fit.dataset import sorted_by_content, training_rows
from coaching_jax.apps.fit.directory import COACHING, FINETUNE, LABELS_ONLY, MOVABLE_KEYS
from coaching_jax.apps.fit.frozen import TableFeatures, as_learned
from coaching_jax.apps.fit.pool_mix import is_shown_worse, pool_shares
from coaching_jax.apps.fit.recipe import baseline_settings, with_networks
from coaching_jax.apps.fit.result import FitResult, HeldOut
from coaching_jax.apps.invariance import LabelJudge, ModelJudge, with_safe_augmentation
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.opening import source_of
from coaching_jax.data.roles import Roles
from coaching_jax.data.table import USED, ImageTable, Role
from coaching_jax.experiment.train import train
from coaching_jax.inference.forward import Inference, Predictions
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.training.loading import load_model
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings


def with_safe_defaults(settings: Settings, typed: Set[str], inputs: TableFeatures) -> tuple[Settings, list[str]]:
    """Turns off the default augmentations that change the labels. Images that will be scored have no say in that."""
    table = inputs.table.with_role(_held_out(inputs.table, settings.seed, inputs.groups), Role.TEST)
    framing = settings.data.training_framing(table.channels, depth=table.depth)
    label_judge = LabelJudge(framing, table, sorted_by_content(table, table.rows(Role.LABELED)))
    if not inputs.encoders:
        return with_safe_augmentation(settings, typed, label_judge)

    kept = typed | {"student.arch"}  # the architecture is the encoder's
    task, rows = dataclasses.replace(inputs, table=table).task(settings)
    learned = task.learn()
    start = with_head(inputs.encoders, learned.projection, learned.classifier, table.classes)
    model_judge = ModelJudge(start, table, rows, learned.logits(task.features))
    settings, by_model = with_safe_augmentation(settings, kept, model_judge)
    # Encoders are pretrained to ignore flips, so a frozen one may not see the sides that it is about to learn.
    all_but_the_flip = kept | {"augment.crop", "augment.cutout", "augment.ops"}
    settings, by_labels = with_safe_augmentation(settings, all_but_the_flip, label_judge)
    return settings, by_labels + by_model


def fit_from_nothing(settings: Settings, inputs: TableFeatures, fit: RunDirectory) -> FitResult:
    runs = _Runs(settings, inputs, fit)
    supervised = runs.train(baseline_settings(settings), LABELS_ONLY)
    runs.train(settings, COACHING)
    baseline_logits = runs.predict(supervised, runs.scored).logits
    return runs.finish(settings, "the same network on the labels alone", supervised, baseline_logits)


def fit_unfrozen(settings: Settings, inputs: TableFeatures, fit: RunDirectory) -> FitResult:
    """The networks start as the encoder, with a head that was fitted to its frozen features."""
    runs = _Runs(settings, inputs, fit)
    task, rows = dataclasses.replace(inputs, table=runs.table).task(settings)
    learned = task.learn()
    start = with_head(inputs.encoders, learned.projection, learned.classifier, inputs.table.classes)
    settings = with_networks(settings, arch=start.arch, init="none")
    runs.train(settings, COACHING, starts=dict.fromkeys(settings.networks, start))

    baseline = task.baseline()
    assert baseline is not None
    logistic = as_learned(baseline, task)
    baseline_model = with_head(inputs.encoders, logistic.projection, logistic.classifier, inputs.table.classes)
    baseline_logits = logistic.logits(inputs.features[runs.scored])
    result = runs.finish(settings, "logistic regression on the frozen features", baseline_model, baseline_logits)
    # The frozen head can be cross-validated, so it can check every label for suspects.
    logits = task.cross_validate()
    scale = calibration_scale(logits, task.labels[task.held_out])
    held_out = HeldOut(
        rows=np.concatenate([result.held_out.rows, rows[task.held_out]]),
        logits=np.concatenate([result.held_out.logits, scale * logits]),
    )
    return dataclasses.replace(result, held_out=held_out)


def _held_out(table: ImageTable, seed: int, groups: np.ndarray | None) -> np.ndarray:
    """Returns the labeled rows to score on, if there are no test images."""
    labeled = table.rows(Role.LABELED)
    folds = make_folds(table.labels[labeled], seed, None if groups is None else groups[labeled])
    return labeled[folds[0]] if folds and not len(table.rows(Role.TEST)) else labeled[:0]


class _Runs:
    """The training runs of one fit, which all learn from the same images."""

    def __init__(self, settings: Settings, inputs: TableFeatures, fit: RunDirectory) -> None:
        self._fit = fit
        # Before version 3, folds ignored near copies. Such a fit must resume with the fold that it started with.
        groups = inputs.groups if fit.read_record()["fit"].get("format_version", 1) >= 3 else None
        self._held_out = _held_out(inputs.table, settings.seed, groups)
        table = inputs.table.with_role(self._held_out, Role.TEST)
        labeled = table.rows(Role.LABELED)
        self.table = table
        self.scored = table.rows(Role.TEST)
        train = dataclasses.replace(table.take(labeled), depth=table.depth)
        unlabeled = table.take(np.setdiff1d(training_rows(table), labeled))
        self._source = source_of(Roles([train], [unlabeled]), settings.data, settings.augment.crop == "inception")

    def train(self, settings: Settings, name: str, starts: dict[str, StoredModel] | None = None) -> StoredModel:
        train(settings, self._fit.path / name, source=self._source, starts=starts, movable=MOVABLE_KEYS)
        return load_model(str(self._fit.path / name))

    def predict(self, model: StoredModel, rows: np.ndarray) -> Predictions:
        return Inference(model).predict(self.table, rows, DamageCount(self.table.origin, len(self.table)))

    def finish(
        self, settings: Settings, baseline: str, baseline_model: StoredModel, baseline_logits: np.ndarray
    ) -> FitResult:
        """Fine-tunes the student and returns its result, or the baseline's if held-out labels show it to be worse."""
        student = self.train(settings.of_finetuning(str(self._fit.path / COACHING)), FINETUNE)
        result = self._result(student, baseline, baseline_logits)
        labels = self.table.labels[self._held_out]
        shares = pool_shares(self.table, result)
        if len(labels) and is_shown_worse(result.held_out.logits, baseline_logits, labels, shares):
            result = self._result(baseline_model, baseline, baseline_logits)
            return dataclasses.replace(result, is_baseline=True, ablations={})
        return result

    def _result(self, model: StoredModel, baseline: str, baseline_logits: np.ndarray) -> FitResult:
        """Runs the model over every image, and calibrates it on the held-out labels."""
        rows = self.table.rows(*USED)
        predictions = self.predict(model, rows)
        index_of = np.zeros(len(self.table), np.int64)  # unused rows get the outputs of any image
        index_of[rows] = np.arange(len(rows))
        logits = predictions.logits[index_of]
        if len(self._held_out):
            scale = np.float32(calibration_scale(logits[self._held_out], self.table.labels[self._held_out], default=1))
            logits = scale * logits
            model = model.with_logits_scaled(float(scale))
        return FitResult(
            model=model,
            features=predictions.features[index_of],
            embeddings=predictions.embeddings[index_of],
            held_out=HeldOut(self._held_out, logits[self._held_out]),
            is_calibrated=bool(len(self._held_out)),
            scored=HeldOut(self.scored, logits[self.scored]),
            scored_on="labeled images that were held out" if len(self._held_out) else "test images",
            baseline=baseline,
            baseline_logits=baseline_logits,
            ablations={"unlabeled images and the method together": logits[self.scored]},
        )
