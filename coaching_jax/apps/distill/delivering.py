"""Calibrates the student, compares it with its teacher, and writes the files and the verdict of a distillation."""

import dataclasses
import shlex
import statistics
import timeit
from typing import Any

import jax
import numpy as np
from scipy.special import softmax

from coaching_jax.apps.distill.source import DistillationSplit, FramedImages
from coaching_jax.apps.distill.teacher import Teacher
from coaching_jax.apps.features.logistic import calibration_scale
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.experiment import findings
from coaching_jax.inference import review
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.scores import score, sign_test, wilson_interval
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.json_files import write_json
from coaching_jax.support.paths import write_whole
from coaching_jax.training.run_directory import RunDirectory

_TIMED_IMAGES = 5
_SIGNIFICANT = 0.05
_NO_COMPARISON = "If the teacher learned these labels, both score too high on them. To compare, give --test."


def deliver(
    run: RunDirectory,
    steps: int,
    table: ImageTable,
    split: DistillationSplit,
    framed: FramedImages,
    student: StoredModel,
    model: StoredModel,
    teacher: Teacher,
) -> dict[str, Any]:
    """Returns what results.json holds. `model` is the teacher as a whole."""
    logits = np.zeros((len(table), len(table.classes)), np.float32)
    logits[split.unseen] = [outputs.logits for _, outputs in Inference(student).stream(framed.each(split.unseen))]
    # Temperature scaling toward the teacher's probabilities, on images that the student has not learned from.
    scale = calibration_scale(logits[split.calibration], softmax(teacher.logits(split.calibration), axis=-1), default=1)
    logits *= scale
    student = student.with_logits_scaled(scale)
    write_whole(run.model, student.encode())

    is_tested = bool(len(split.scored) and len(table.rows(Role.TEST)))
    scored = split.scored if len(split.scored) else split.calibration
    scored_on = "test images" if is_tested else "labeled images that the student never saw"
    if not len(split.scored):
        scored_on = "images that the student never saw, with the teacher's guesses for labels"
        table = dataclasses.replace(table, labels=teacher.logits(np.arange(len(table))).argmax(axis=1))
    write_json(run.path / findings.FILE, _findings(table, split, scored, scored_on, logits, student, teacher))

    facts: dict[str, Any] = {
        "scored_on": scored_on,
        "examples": len(scored),
        "agreement": _agreement(logits, teacher, split.unseen if is_tested else split.calibration),
    }
    facts |= {"student": _costs(student), "teacher": _costs(model)}
    if len(split.scored):
        ours = logits[scored].argmax(axis=1) == table.labels[scored]
        theirs = teacher.logits(scored).argmax(axis=1) == table.labels[scored]
        facts |= _accuracy(ours)
        facts["teacher"] |= _accuracy(theirs)
        if is_tested:  # the teacher may have learned any other labels
            facts["p_value"] = sign_test(ours, theirs)
    results = {
        "step": steps,
        "test" if is_tested else "validation": score(logits[scored], table.labels[scored], table.classes),
        "verdict": facts | {"text": in_words(facts, str(run.path))},
    }
    run.write_results(results)  # last, since it marks the directory as finished
    return results


def _accuracy(hits: np.ndarray) -> dict[str, Any]:
    return {"top1": float(hits.mean()), "interval": wilson_interval(float(hits.mean()), len(hits))}


def _agreement(logits: np.ndarray, teacher: Teacher, rows: np.ndarray) -> dict[str, Any]:
    return _accuracy(logits[rows].argmax(axis=1) == teacher.logits(rows).argmax(axis=1)) | {"examples": len(rows)}


def _costs(model: StoredModel) -> dict[str, Any]:
    """Measures the size of its weights, and its time for one image on this machine."""
    inference = Inference(model)
    image = np.zeros((model.framing.size, model.framing.size, model.framing.channels), model.input_type())
    seconds = timeit.repeat(lambda: list(inference.stream([(0, image)])), repeat=1 + _TIMED_IMAGES, number=1)
    size = sum(array.nbytes for array in jax.tree.leaves(model.weights))
    return {"megabytes": size / 1e6, "milliseconds": 1000 * statistics.median(seconds[1:])}


def _findings(
    table: ImageTable,
    split: DistillationSplit,
    scored: np.ndarray,
    scored_on: str,
    logits: np.ndarray,
    student: StoredModel,
    teacher: Teacher,
) -> dict[str, Any]:
    def predicted(rows: np.ndarray) -> findings.PredictedImages:
        return findings.PredictedImages(table, rows, logits[rows], student.framing)

    nothing = predicted(scored[:0])
    found = findings.findings(
        table.classes,
        scored_on=scored_on,
        scored=predicted(scored),
        labeled=nothing,
        predicted_by="student",
        unlabeled=predicted(split.calibration),
        outliers=nothing,
    )
    unseen = predicted(split.unseen)
    theirs = teacher.logits(split.unseen).argmax(axis=1)
    indices = review.mistakes(unseen.probabilities, theirs)[: findings.SHOWN]
    return found | {"disagreements": [unseen.picture(index, theirs[index]) for index in indices]}


def in_words(facts: dict[str, Any], workdir: str) -> str:
    lines = [f"{'':<9}{'Megabytes':>9}  {'Milliseconds an image':>21}" + "  Accuracy" * ("top1" in facts)]
    for name, costs, scored in (("Teacher", facts["teacher"], facts["teacher"]), ("Student", facts["student"], facts)):
        accuracy = f"  {_with_interval(scored)}" if "top1" in scored else ""
        lines.append(f"{name:<9}{costs['megabytes']:9.1f}  {costs['milliseconds']:21.1f}{accuracy}")
    lines.append("")
    if "top1" in facts:
        lines.append(f"Accuracy is on {facts['examples']:,} {facts['scored_on']}, with 95% intervals.")
        lines.append(_comparison(facts) if "p_value" in facts else _NO_COMPARISON)
    else:
        lines.append("There are no labels to score on that the teacher has not learned. Give --test for an accuracy.")
    agreement = facts["agreement"]
    lines += [
        f"They agree on {_with_interval(agreement)} of {agreement['examples']:,} images that the student never saw.",
        "",
        f"Next: coaching export {shlex.quote(workdir)} --format=onnx --output=student.onnx",
    ]
    return "\n".join(lines)


def _comparison(facts: dict[str, Any]) -> str:
    gain = 100 * (facts["top1"] - facts["teacher"]["top1"])
    if facts["p_value"] >= _SIGNIFICANT:
        return f"These images cannot tell the two apart ({gain:+.1f} points, p = {facts['p_value']:.2f})."
    if gain > 0:
        return f"The student is better, by {gain:.1f} points (p = {facts['p_value']:.1g})."
    return f"The student is worse, by {-gain:.1f} points (p = {facts['p_value']:.1g}). More images and --minutes help."


def _with_interval(score: dict[str, Any]) -> str:
    low, high = score["interval"]
    return f"{score['top1']:.1%} ({low:.1%} to {high:.1%})"
