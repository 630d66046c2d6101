"""A fit that trains only a linear head, on the features of frozen encoders."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from coaching_jax.apps.features.encoder import Encoder
from coaching_jax.apps.features.full_model import with_head
from coaching_jax.apps.features.learning import Learned, Task
from coaching_jax.apps.features.logistic import Baseline, calibration_scale
from coaching_jax.apps.fit import dataset, pool_mix
from coaching_jax.apps.fit.recipe import head_settings
from coaching_jax.apps.fit.result import FitResult, HeldOut
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.support.errors import UserError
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
    """Returns the trained head, or the baseline if cross-validation shows the head to be worse.

    Cross-validation also calibrates the head and finds suspect labels. Without test images, it gives the score too.
    """
    task, rows = inputs.task(settings)
    table = inputs.table
    learned = task.learn()
    if not len(task.labeled):
        _check_names_differ(learned.logits(task.features), table.classes)
    if task.folds:
        logger.info("Cross-validating, in %d folds.", len(task.folds))
    held_out = rows[task.held_out]
    is_unbiased = dataset.is_unbiased(table, held_out)
    learned, held_out_logits = task.calibrate(learned, is_unbiased)
    result = _result(inputs, task, learned, HeldOut(held_out, held_out_logits))
    baseline = task.baseline()
    if baseline is None:
        return result

    counted = dataset.counted_once(table, held_out, inputs.groups)
    labels = table.labels[held_out]
    shares = pool_mix.pool_shares(table, result)
    if pool_mix.is_shown_worse(held_out_logits[counted], baseline.held_out_logits[counted], labels[counted], shares):
        scale = calibration_scale(baseline.held_out_logits[is_unbiased], labels[is_unbiased])
        learned = as_learned(baseline, task).scaled(scale)._replace(shares=learned.shares, metrics=learned.metrics)
        result = _result(inputs, task, learned, HeldOut(held_out, scale * baseline.held_out_logits))
        return dataclasses.replace(result, baseline_logits=result.scored.logits, is_baseline=True)

    test_features = inputs.features[table.rows(Role.TEST)]

    def logits_without_feedback(names: bool) -> np.ndarray:
        if result.is_cross_validated:
            return task.cross_validate(names, feedback=False)
        return task.learn(names, feedback=False).logits(test_features)

    *earlier_parts, last_part = _parts_beyond_baseline(settings, task)
    ablations = {part: logits_without_feedback(names=part == "names") for part in earlier_parts}
    ablations[last_part] = result.scored.logits
    test_logits = baseline.classifier.logits(task.pool_projection.centred(test_features))
    baseline_logits = baseline.held_out_logits if result.is_cross_validated else test_logits
    return dataclasses.replace(result, baseline_logits=baseline_logits, ablations=ablations)


def _check_names_differ(logits: np.ndarray, classes: Sequence[str]) -> None:
    """Refuses a model that has one answer. Without labels, nothing shows whether that answer is right."""
    answers = np.unique(logits.argmax(axis=1))
    if len(answers) == 1:
        raise UserError(
            f"The name {classes[answers[0]]!r} wins on every image. Either the images are all of that class, or the "
            "names do not describe how the classes differ. Give a few --labeled images of each class, or give "
            "--classes a file with the columns label and description, in a new --workdir."
        )


def as_learned(baseline: Baseline, task: Task) -> Learned:
    """Returns the baseline with a projection, from which a model can be made."""
    return Learned(task.pool_projection.unreduced(), baseline.classifier)


def _result(inputs: TableFeatures, task: Task, learned: Learned, held_out: HeldOut) -> FitResult:
    """Returns the result of one classifier, which is not yet compared with the baseline."""
    projected = learned.projection.projected(inputs.features)
    test = inputs.table.rows(Role.TEST)
    return FitResult(
        model=with_head(inputs.encoders, learned.projection, learned.classifier, inputs.table.classes),
        features=projected,
        embeddings=inputs.features,
        held_out=held_out,
        is_calibrated=bool(dataset.is_unbiased(inputs.table, held_out.rows).any()),
        scored=HeldOut(test, learned.classifier.logits(projected[test])) if len(test) else held_out,
        scored_on="test images" if len(test) else "labeled images, cross-validated",
        is_cross_validated=not len(test),
        baseline=("tuned " if task.folds else "") + "logistic regression on the same features",
        baseline_logits=None,
        shares=learned.shares,
        ablations={},
        metrics=list(learned.metrics),
    )


def _parts_beyond_baseline(settings: Settings, task: Task) -> list[str]:
    """Returns what the model has and the baseline lacks, in the order in which the verdict credits them."""
    parts = ["unlabeled images" if len(task.labeled) < len(task.features) else "neighbours among the labels"]
    if task.name_logits is not None:
        parts.append("names")
    if settings.method.control():
        parts.append("feedback")
    return parts
