"""Writes the files of a finished fit: the model, the CSV files for review, its images, findings and results."""

import csv
import dataclasses
import functools
import io
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from scipy.special import softmax

from coaching_jax.apps.fit import dataset
from coaching_jax.apps.fit.comparison import Comparison
from coaching_jax.apps.fit.directory import PREDICTIONS, SUSPECTS
from coaching_jax.apps.fit.frozen import TableFeatures
from coaching_jax.apps.fit.result import FitResult, HeldOut
from coaching_jax.apps.fit.verdict import verdict
from coaching_jax.apps.fit.verdict_text import in_words
from coaching_jax.data.copies import distinct
from coaching_jax.data.manifest import Manifest
from coaching_jax.data.spreadsheet import as_kept_text, as_path
from coaching_jax.data.table import ImageTable, Mark, Role
from coaching_jax.experiment import findings
from coaching_jax.inference import review
from coaching_jax.inference.novelty import ReferenceFeatures, novelty_cells
from coaching_jax.inference.scores import score
from coaching_jax.support.json_files import write_json
from coaching_jax.support.paths import is_remote, write_whole
from coaching_jax.training.log_files import as_json_lines
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)

_MAX_UNLABELED_IN_FINDINGS = 5000
_ROWS_AT_A_TIME = 2048  # the probabilities of all rows at once may not fit in memory


def deliver(
    run: RunDirectory, settings: Settings, inputs: TableFeatures, result: FitResult, comparison: Comparison | None
) -> dict[str, Any]:
    """Writes every file, and returns the content of results.json."""
    table = inputs.table
    reference = ReferenceFeatures.of(result.embeddings, dataset.sorted_by_content(table, dataset.training_rows(table)))
    write_whole(run.model, dataclasses.replace(result.model, reference_features=reference).encode())
    _write_csv(run.path / PREDICTIONS, _prediction_lines(run.path, table, result, reference))
    _write_csv(run.path / SUSPECTS, _suspect_lines(run.path, table, result.held_out))
    Manifest.of(str(run.path), table, comparison.lineage.history if comparison else None).write()
    counted = dataset.counted_once(table, result.scored.rows, inputs.groups)
    scored = HeldOut(result.scored.rows[counted], result.scored.logits[counted])
    write_json(run.path / findings.FILE, _findings(table, result, scored))
    if result.metrics:
        write_whole(run.metrics, as_json_lines(result.metrics))

    results: dict[str, Any] = {"step": settings.finetune.steps}
    if len(scored.rows):
        split = "test" if len(table.rows(Role.TEST)) else "validation"
        results[split] = score(scored.logits, table.labels[scored.rows], table.classes)
    facts = verdict(table, result, counted, inputs.groups)
    if comparison:
        facts["parent"] = comparison.facts(inputs, scored, result.is_cross_validated)
    could_be_best = len(inputs.encoders) == 1 and settings.student.freeze == "backbone"
    text = in_words(facts, table.classes, settings.method_name, could_be_best, inputs.name_kernel is not None)
    results["verdict"] = facts | {"text": text}
    run.write_results(results)  # last, since it marks the fit as finished
    logger.info("In %s: the model, %s and %s.", run.path, PREDICTIONS, SUSPECTS)
    return results


def _prediction_lines(
    folder: epath.Path, table: ImageTable, result: FitResult, reference: ReferenceFeatures
) -> Iterator[list[str]]:
    """The labeled images are included, as reviewed rows, so that this file alone can be the next fit's input."""
    names = [as_kept_text(name) for name in table.classes]
    has_marks = dataset.has_chosen_marks(table)
    marks = np.select([table.marked(Mark.RANDOM), table.marked(Mark.SUGGESTED)], [Mark.RANDOM, Mark.SUGGESTED], "")
    yield ["path", "label", "confidence", "reviewed", "suggested", "novelty", "unknown"] + ["chosen"] * has_marks
    all_rows = np.concatenate([table.rows(Role.UNLABELED), table.rows(Role.LABELED)])
    for rows in np.array_split(all_rows, 1 + len(all_rows) // _ROWS_AT_A_TIME):
        predictions = softmax(result.logits_of(rows), axis=1)
        novelties = reference.novelty(result.embeddings[rows]).tolist()
        paths = _paths(folder, table, rows)
        for row, path, probabilities, novelty in zip(rows, paths, predictions, novelties, strict=True):
            if table.roles[row] == Role.LABELED:
                name = names[table.labels[row]]
                cells = [path, name, "", "yes", name]
            else:
                name = names[probabilities.argmax()]
                cells = [path, name, f"{probabilities.max():.4f}", "no", name]
            yield cells + novelty_cells(novelty) + [marks[row]] * has_marks


def _suspect_lines(folder: epath.Path, table: ImageTable, held_out: HeldOut) -> Iterator[list[str]]:
    names = [as_kept_text(name) for name in table.classes]
    probabilities = softmax(held_out.logits, axis=1)
    labels = table.labels[held_out.rows]
    suspects = review.suspect_labels(probabilities, labels)
    yield ["path", "label", "confidence", "suggested"]
    for index, path in zip(suspects, _paths(folder, table, held_out.rows[suspects]), strict=True):
        label = labels[index]
        yield [path, names[label], f"{probabilities[index, label]:.4f}", names[probabilities[index].argmax()]]


def _paths(folder: epath.Path, table: ImageTable, rows: np.ndarray) -> Iterator[str]:
    """Paths are relative to `folder`, unless that is in a bucket. An array is named by its index in the user's list."""
    relative = functools.cache(lambda parent: os.path.relpath(parent, folder))
    for row in rows:
        path = table.paths[row]
        if path not in table.embedded and not is_remote(folder):
            parent, name = os.path.split(path)
            path = os.path.normpath(relative(parent) + os.sep + name)
        yield as_path(path)


def _write_csv(path: epath.Path, lines: Iterable[Sequence[str]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    write_whole(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the BOM to see UTF-8


def _findings(table: ImageTable, result: FitResult, scored: HeldOut) -> dict[str, Any]:
    images = functools.partial(findings.PredictedImages, table, framing=result.model.framing)
    labeled = table.rows(Role.LABELED)
    unlabeled = distinct(table, table.rows(Role.UNLABELED))
    examples = unlabeled[:_MAX_UNLABELED_IN_FINDINGS]
    outliers = unlabeled[review.farthest_first(result.features[unlabeled], result.features[labeled])[: findings.SHOWN]]
    return findings.findings(
        table.classes,
        scored_on=result.scored_on,
        scored=images(*scored),
        labeled=images(*result.held_out),
        predicted_by="model",
        unlabeled=images(examples, result.logits_of(examples)),
        outliers=images(outliers, result.logits_of(outliers)),
    )
