"""A fit that trains only a head, on its encoders' features."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from coaching_jax.apps.features.encoder import Encoder
from coaching_jax.apps.features.full_model import with_head
from coaching_jax.apps.features.learning import Task
from coaching_jax.apps.features.logistic import Baseline, Linear, calibration_scale, tuned_baseline
from coaching_jax.apps.fit.dataset import is_unbiased, sorted_by_content, training_labels, training_rows
from coaching_jax.apps.fit.fitted import Examined, Fitted
from coaching_jax.apps.fit.recipe import head_settings
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Each array has a row for each of the table's."""

    table: ImageTable
    encoders: Sequence[Encoder]
    features: np.ndarray
    groups: np.ndarray  # of near copies
    name_kernel: np.ndarray | None = None  # from the last encoder's features to the text tower's logits

    def task(self, settings: Settings) -> tuple[Task, np.ndarray]:
        """And the table's row for each of its own."""
        rows = sorted_by_content(self.table, training_rows(self.table))
        features = self.features[rows]
        name_logits = None
        if self.name_kernel is not None:
            of_siglip = features[:, -len(self.name_kernel) :] * np.float32(len(self.encoders) ** 0.5)  # of unit length
            name_logits = of_siglip @ self.name_kernel
        task = Task(
            features=features,
            labels=training_labels(self.table)[rows],
            num_classes=len(self.table.classes),
            recipe=head_settings(settings),
            widths=tuple(encoder.model.width for encoder in self.encoders),
            name_logits=name_logits,
            groups=np.argsort(rows)[np.searchsorted(np.sort(rows), self.groups[rows])],
        )
        return task, rows


def fit_frozen(settings: Settings, encoded: Encoded) -> Fitted:
    """It always cross-validates, to calibrate and to find suspect labels. With no test images, that scores it too."""
    task, rows = encoded.task(settings)
    learned = task.learn()
    if task.folds:
        logger.info("Cross-validating, in %d folds.", len(task.folds))
    fair = is_unbiased(encoded.table, rows[task.held_out])
    head, held_out_logits = calibrated(task, learned.classifier, fair)
    held_out = Examined(rows[task.held_out], held_out_logits)
    projected = task.projection.projected(encoded.features)
    baseline = baseline_of(task)

    test = encoded.table.rows(Role.TEST)
    is_cross_validated = not len(test)

    def logits_with(names: bool, feedback: bool) -> np.ndarray:
        if is_cross_validated:
            return task.cross_validate(names, feedback)
        return task.learn(names, feedback).classifier.logits(projected[test])

    scored = held_out if is_cross_validated else Examined(test, head.logits(projected[test]))
    parts = {}
    baseline_logits = None
    if baseline:
        centred = task.projection.centred(encoded.features[test])
        baseline_logits = baseline.held_out if is_cross_validated else baseline.classifier.logits(centred)
        added = _parts_of(settings, task)
        parts = {part: logits_with("names" in added[: place + 1], False) for place, part in enumerate(added[:-1])}
        parts[added[-1]] = scored.logits
    return Fitted(
        model=with_head(encoded.encoders, task.projection, head, encoded.table.classes),
        features=projected,
        embeddings=encoded.features,
        held_out=held_out,
        is_calibrated=bool(fair.any()),
        scored=scored,
        scored_on="labeled images, cross-validated" if is_cross_validated else "test images",
        is_cross_validated=is_cross_validated,
        baseline=("tuned " if task.folds else "") + "logistic regression on the same features",
        baseline_logits=baseline_logits,
        parts=parts,
        metrics=learned.metrics,
    )


def calibrated(task: Task, classifier: Linear, fair: np.ndarray) -> tuple[Linear, np.ndarray]:
    """The classifier and the logits of `task.held_out`, at the scale that suits those of them that are `fair`."""
    logits = task.cross_validate()
    scale = calibration_scale(logits[fair], task.labels[task.held_out][fair])
    return classifier.scaled(scale), scale * logits


def baseline_of(task: Task) -> Baseline | None:
    """None if a class has no label."""
    labels = task.labels[task.labeled]
    if len(np.unique(labels)) < task.num_classes:
        return None
    return tuned_baseline(task.projection.centred(task.features[task.labeled]), labels, task.folds)


def _parts_of(settings: Settings, task: Task) -> list[str]:
    """What this model has that the baseline lacks, in the order in which they are credited."""
    parts = ["unlabeled images" if len(task.labeled) < len(task.features) else "neighbours among the labels"]
    if task.name_logits is not None:
        parts.append("names")
    if settings.method.control():
        parts.append("feedback")
    return parts
