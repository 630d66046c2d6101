"""A fit that trains only a linear head, on the features of frozen encoders."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from coaching_jax.apps.features.encoder import Encoder
from coaching_jax.apps.features.full_model import with_head
from coaching_jax.apps.features.learning import Task
from coaching_jax.apps.fit import dataset
from coaching_jax.apps.fit.recipe import head_settings
from coaching_jax.apps.fit.result import FitResult, HeldOut
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TableFeatures:
    """A fit's images, and what the encoders computed from them."""

    table: ImageTable
    encoders: Sequence[Encoder]
    features: np.ndarray  # for each row of the table
    groups: np.ndarray  # for each row of the table, a number that it shares with its near copies
    name_kernel: np.ndarray | None = None  # maps the last encoder's features to zero-shot logits

    def task(self, settings: Settings) -> tuple[Task, np.ndarray]:
        """Returns the learning problem, and the table's row for each of its rows."""
        rows = dataset.sorted_by_content(self.table, dataset.training_rows(self.table))
        features = self.features[rows]
        name_logits = None
        if self.name_kernel is not None:
            to_unit_length = np.float32(len(self.encoders) ** 0.5)
            name_logits = features[:, -len(self.name_kernel) :] * to_unit_length @ self.name_kernel
        task = Task(
            features=features,
            labels=dataset.training_labels(self.table)[rows],
            num_classes=len(self.table.classes),
            settings=head_settings(settings),
            widths=tuple(encoder.model.width for encoder in self.encoders),
            name_logits=name_logits,
            # Groups are numbered by the task's rows, so that the folds do not depend on the order of the table.
            groups=np.argsort(rows)[np.searchsorted(np.sort(rows), self.groups[rows])],
        )
        return task, rows


def fit_frozen(settings: Settings, inputs: TableFeatures) -> FitResult:
    """Cross-validation calibrates the head and finds suspect labels. Without test images, it gives the score too."""
    task, rows = inputs.task(settings)
    learned = task.learn()
    if task.folds:
        logger.info("Cross-validating, in %d folds.", len(task.folds))
    is_unbiased = dataset.is_unbiased(inputs.table, rows[task.held_out])
    head, held_out_logits = task.calibrate(learned.classifier, is_unbiased)
    held_out = HeldOut(rows[task.held_out], held_out_logits)
    projected = task.projection.projected(inputs.features)

    test = inputs.table.rows(Role.TEST)
    is_cross_validated = not len(test)
    scored = held_out if is_cross_validated else HeldOut(test, head.logits(projected[test]))

    def logits_without_feedback(names: bool) -> np.ndarray:
        if is_cross_validated:
            return task.cross_validate(names, feedback=False)
        return task.learn(names, feedback=False).classifier.logits(projected[test])

    ablations = {}
    baseline_logits = None
    if baseline := task.baseline():
        centred = task.projection.centred(inputs.features[test])
        baseline_logits = baseline.held_out_logits if is_cross_validated else baseline.classifier.logits(centred)
        *earlier_parts, last_part = _parts_beyond_baseline(settings, task)
        ablations = {part: logits_without_feedback(names=part == "names") for part in earlier_parts}
        ablations[last_part] = scored.logits
    return FitResult(
        model=with_head(inputs.encoders, task.projection, head, inputs.table.classes),
        features=projected,
        embeddings=inputs.features,
        held_out=held_out,
        is_calibrated=bool(is_unbiased.any()),
        scored=scored,
        scored_on="labeled images, cross-validated" if is_cross_validated else "test images",
        is_cross_validated=is_cross_validated,
        baseline=("tuned " if task.folds else "") + "logistic regression on the same features",
        baseline_logits=baseline_logits,
        ablations=ablations,
        metrics=learned.metrics,
    )


def _parts_beyond_baseline(settings: Settings, task: Task) -> list[str]:
    """Returns what the model has and the baseline lacks, in the order in which the verdict credits them."""
    parts = ["unlabeled images" if len(task.labeled) < len(task.features) else "neighbours among the labels"]
    if task.name_logits is not None:
        parts.append("names")
    if settings.method.control():
        parts.append("feedback")
    return parts
