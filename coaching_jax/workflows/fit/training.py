"""The two ways to a fit's model: heads on a frozen backbone, or whole networks on the images."""

import dataclasses
import logging

import numpy as np

from coaching_jax import experiment
from coaching_jax.data.collection import DamageCount
from coaching_jax.data.sources import source_of
from coaching_jax.settings import Settings
from coaching_jax.training.inference import Inference
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.stored_model import StoredModel, load_checkpointed
from coaching_jax.workflows.finetune import finetune_settings
from coaching_jax.workflows.fit.directory import COACHING, FINETUNE, LABELS_ONLY, MAY_MOVE
from coaching_jax.workflows.fit.gathering import Gathered, Part
from coaching_jax.workflows.fit.heads import train_heads
from coaching_jax.workflows.fit.logistic import tuned_logits
from coaching_jax.workflows.fit.recipe import baseline_settings, heads_settings, with_networks
from coaching_jax.workflows.fit.verdict import make_folds

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitted:
    model: StoredModel
    features: np.ndarray  # what the head reads, for each distinct image
    coached_logits: np.ndarray  # of the labeled images, from a student that was not yet fine-tuned on them
    scored: Part  # images that neither the model nor the baseline learned from
    scored_on: str
    logits: np.ndarray  # of those
    baseline: str
    baseline_logits: np.ndarray


def fit_frozen(
    settings: Settings, data: Gathered, backbone: StoredModel, features: np.ndarray, fit: RunDirectory
) -> Fitted:
    settings, folds = heads_settings(settings), make_folds(data.labeled.labels, settings.seed)
    heads = train_heads(settings, data, features, fit, recorded=True)
    held_out_baseline, baseline = tuned_logits(heads.projection.centred, data.labeled, folds, data.test.rows)
    scored, scored_on, logits = data.test, "test images", heads.logits(data.test.rows)
    if folds and not len(data.test):
        logger.info("Cross-validating, in %d folds.", len(folds))
        order, parts = np.concatenate(list(map(np.flatnonzero, folds))), map(data.holding_out, folds)
        scored, scored_on, baseline = data.labeled[order], "labeled images, cross-validated", held_out_baseline[order]
        logits = np.concatenate(
            [train_heads(settings, part, features, fit, recorded=False).logits(part.test.rows) for part in parts]
        )
    return Fitted(
        model=heads.projection.whole_model(backbone, heads.kernel, data.classes),
        features=heads.projection.projected,
        coached_logits=heads.logits(data.labeled.rows, coached=True),
        scored=scored,
        scored_on=scored_on,
        logits=logits,
        baseline=f"{'tuned ' * bool(folds)}logistic regression on the same features",
        baseline_logits=baseline,
    )


def fit_networks(
    settings: Settings, given: Gathered, start: tuple[StoredModel, np.ndarray] | None, fit: RunDirectory
) -> Fitted:
    """From heads fitted to frozen features, or from nothing. Cross-validation is too slow: it holds out a fold."""
    folds = [] if len(given.test) else make_folds(given.labeled.labels, settings.seed)
    data = given.holding_out(folds[0]) if folds else given
    unlabeled = data.images.take(np.setdiff1d(data.pool, data.labeled.rows))
    train = dataclasses.replace(data.images.take(data.labeled.rows), classes=data.classes, labels=data.labeled.labels)
    source = source_of(train, {"unlabeled": unlabeled}, settings.data, settings.augment.crop == "inception")

    def run(settings: Settings, name: str, starts: dict[str, StoredModel] | None = None) -> StoredModel:
        experiment.train(settings, fit.path / name, source=source, starts=starts, movable=MAY_MOVE)
        return load_checkpointed(RunDirectory(fit.path / name))

    if start:
        backbone, frozen = start
        heads = train_heads(heads_settings(settings), data, frozen, fit, recorded=False)
        first = heads.projection.whole_model(backbone, heads.kernel, data.classes)
        settings = with_networks(settings, arch=first.arch, init="none")
        run(settings, COACHING, dict.fromkeys(settings.networks, first))
        coached_logits, inner_folds = (
            heads.logits(given.labeled.rows, coached=True),
            make_folds(train.labels, settings.seed),
        )
        baseline = tuned_logits(heads.projection.centred, data.labeled, inner_folds, data.test.rows)[1]
    else:
        alone = run(baseline_settings(settings), LABELS_ONLY)
        coached = run(settings, COACHING)
        coached_logits = coached.logits(_features(coached, data, given.labeled.rows))
        baseline = alone.logits(_features(alone, data, data.test.rows))
    model = run(finetune_settings(settings, RunDirectory(fit.path / COACHING)), FINETUNE)
    features, whole = np.zeros((len(data.images), model.width), np.float32), np.union1d(data.pool, data.test.rows)
    features[whole] = _features(model, data, whole)
    return Fitted(
        model=model,
        features=features,
        coached_logits=coached_logits,
        scored=data.test,
        scored_on="labeled images that were held out" if folds else "test images",
        logits=model.logits(features[data.test.rows]),
        baseline="logistic regression on the frozen features" if start else "the same network on the labels alone",
        baseline_logits=baseline,
    )


def _features(model: StoredModel, data: Gathered, rows: np.ndarray) -> np.ndarray:
    damage = DamageCount(data.images.origin, len(data.images))
    framed = data.images.framed(model.framing, rows, damage)
    return np.array([row for _, row in Inference.of_features(model)(framed)], np.float32).reshape(
        len(rows), model.width
    )
