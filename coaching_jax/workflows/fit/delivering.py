"""Writes all that a finished fit leaves in its directory."""

import logging
from typing import Any

import numpy as np

from coaching_jax.data.copies import distinct
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.experiment.settings import Settings
from coaching_jax.features import review
from coaching_jax.inference.scores import score
from coaching_jax.support.json_files import write_json
from coaching_jax.support.paths import write_whole
from coaching_jax.training.log_files import MetricsFile, Row
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.workflows import findings
from coaching_jax.workflows.fit import spreadsheets
from coaching_jax.workflows.fit.directory import PREDICTIONS, SUSPECTS
from coaching_jax.workflows.fit.fitted import Fitted
from coaching_jax.workflows.fit.verdict import verdict

logger = logging.getLogger(__name__)

_MAX_GUESSED = 5000


def deliver(run: RunDirectory, settings: Settings, table: ImageTable, fitted: Fitted) -> dict[str, Any]:
    """Returns what results.json holds."""
    write_whole(run.model, fitted.model.encode())
    spreadsheets.write_predictions(run.path, table, fitted)
    spreadsheets.write_suspects(run.path, table, fitted)
    write_json(run.path / findings.FILE, _findings(table, fitted))
    if fitted.metrics:
        _write_metrics(run, settings, fitted.metrics)
    results = _results(settings, table, fitted)
    run.write_results(results)  # last, since it marks the fit as finished
    logger.info("In %s: the model, %s and %s.", run.path, PREDICTIONS, SUSPECTS)
    return results


def _results(settings: Settings, table: ImageTable, fitted: Fitted) -> dict[str, Any]:
    labels = table.labels[fitted.scored]
    results: dict[str, Any] = {"step": settings.finetune.steps}
    if len(labels):
        split = "test" if len(table.rows(Role.TEST)) else "validation"
        results[split] = score(fitted.logits, labels, table.classes)
    results["verdict"] = verdict(
        ours=fitted.logits.argmax(axis=1) == labels,
        theirs=fitted.baseline_logits.argmax(axis=1) == labels,
        scored_on=fitted.scored_on,
        baseline=fitted.baseline,
        unscored=[name for label, name in enumerate(table.classes) if label not in labels],
        method="Coaching" if settings.method_name == "coaching" else settings.method_name,
    )
    return results


def _findings(table: ImageTable, fitted: Fitted) -> dict[str, Any]:
    def judged(rows: np.ndarray) -> findings.Judged:
        return findings.Judged(table, rows, fitted.logits_of(rows))

    labeled = table.rows(Role.LABELED)
    unlabeled = distinct(table, table.rows(Role.UNLABELED))
    strangest_first = unlabeled[review.unfamiliar(fitted.features[unlabeled], fitted.features[labeled])]
    return findings.findings(
        table.classes,
        scored_on=fitted.scored_on,
        scored=findings.Judged(table, fitted.scored, fitted.logits),
        labeled=findings.Judged(table, labeled, fitted.coached_logits),
        guessed_by="model",
        guessed=judged(unlabeled[:_MAX_GUESSED]),
        unfamiliar=judged(strangest_first[: findings.SHOWN]),
    )


def _write_metrics(run: RunDirectory, settings: Settings, metrics: dict[str, np.ndarray]) -> None:
    """As a run would have logged them."""
    file = MetricsFile(run.metrics, first_step=0)
    for start in range(0, settings.steps, settings.log_every):
        stop = min(start + settings.log_every, settings.steps)
        row: Row = {"step": stop}
        for name, values in metrics.items():
            if not np.isnan(values[start:stop]).all():
                row[name] = np.nanmean(values[start:stop], axis=0).tolist()
        file.add(row)
    file.publish()
