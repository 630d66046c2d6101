"""Writes all that a finished fit leaves in its directory."""

import dataclasses
import logging
from typing import Any

import numpy as np

from coaching_jax.apps.fit import spreadsheets
from coaching_jax.apps.fit.dataset import counted_once, sorted_by_content, training_rows
from coaching_jax.apps.fit.directory import PREDICTIONS, SUSPECTS
from coaching_jax.apps.fit.fitted import Examined, Fitted
from coaching_jax.apps.fit.frozen import Encoded
from coaching_jax.apps.fit.verdict import verdict
from coaching_jax.apps.fit.verdict_text import in_words
from coaching_jax.data.copies import distinct
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.experiment import findings
from coaching_jax.inference import review
from coaching_jax.inference.novelty import ReferenceFeatures
from coaching_jax.inference.scores import score
from coaching_jax.support.json_files import write_json
from coaching_jax.support.paths import write_whole
from coaching_jax.training.log_files import MetricsFile
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)

_MAX_GUESSED = 5000


def deliver(run: RunDirectory, settings: Settings, encoded: Encoded, fitted: Fitted) -> dict[str, Any]:
    """Returns what results.json holds."""
    table = encoded.table
    familiar = ReferenceFeatures.of(fitted.embeddings, sorted_by_content(table, training_rows(table)))
    write_whole(run.model, dataclasses.replace(fitted.model, reference_features=familiar).encode())
    spreadsheets.write_predictions(run.path, table, fitted, familiar)
    spreadsheets.write_suspects(run.path, table, fitted)
    counted = counted_once(table, fitted.scored.rows, encoded.groups)
    scored = Examined(fitted.scored.rows[counted], fitted.scored.logits[counted])
    write_json(run.path / findings.FILE, _findings(table, fitted, scored))
    if fitted.metrics:
        MetricsFile(run.metrics, fitted.metrics)

    results: dict[str, Any] = {"step": settings.finetune.steps}
    if len(scored.rows):
        split = "test" if len(table.rows(Role.TEST)) else "validation"
        results[split] = score(scored.logits, table.labels[scored.rows], table.classes)
    facts = verdict(table, fitted, counted, encoded.groups)
    could_be_best = len(encoded.encoders) == 1 and settings.student.freeze == "backbone"
    text = in_words(facts, table.classes, settings.method_name, could_be_best, encoded.name_kernel is not None)
    results["verdict"] = facts | {"text": text}
    run.write_results(results)  # last, since it marks the fit as finished
    logger.info("In %s: the model, %s and %s.", run.path, PREDICTIONS, SUSPECTS)
    return results


def _findings(table: ImageTable, fitted: Fitted, scored: Examined) -> dict[str, Any]:
    def judged(rows: np.ndarray, logits: np.ndarray | None = None) -> findings.PredictedImages:
        return findings.PredictedImages(
            table, rows, fitted.logits_of(rows) if logits is None else logits, fitted.model.framing
        )

    labeled = table.rows(Role.LABELED)
    unlabeled = distinct(table, table.rows(Role.UNLABELED))
    strangest_first = unlabeled[:0]
    if len(labeled):
        strangest_first = unlabeled[review.farthest_first(fitted.features[unlabeled], fitted.features[labeled])]
    return findings.findings(
        table.classes,
        scored_on=fitted.scored_on,
        scored=judged(*scored),
        labeled=judged(*fitted.held_out),
        predicted_by="model",
        unlabeled=judged(unlabeled[:_MAX_GUESSED]),
        outliers=judged(strangest_first[: findings.SHOWN]),
    )
