"""Compares distilled students with their teachers, on a folder of collections. It takes hours, and it resumes.

    python -m benchmarks.accuracy.distill FOLDER --workdir=runs/students [--arms fast best ...] [--labels 4 16]
    python -m benchmarks.accuracy.distill FOLDER --workdir=runs/trials --validation --arms fast+student.lr=1e-3

image_collections.py describes FOLDER. An arm is the teacher's quality, `fast` or `best`, or else `alone`, which is the
student's network fine-tuned on the labels. Any `+KEY=VALUE` may follow. Each student is also exported with int8.
"""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from scipy.special import softmax

import coaching_jax
from benchmarks.accuracy.image_collections import Collection, Draw, collections_in, with_error
from benchmarks.support import commands
from benchmarks.support.arguments import make_parser
from coaching_jax.apps.distill.recipe import distill_request
from coaching_jax.apps.distill.source import DistillationSource, DistillationSplit, FramedImages
from coaching_jax.apps.distill.student import DistillationBuilder, without_probe
from coaching_jax.apps.features.logistic import Linear
from coaching_jax.apps.fit import dataset
from coaching_jax.data import copies
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support import process
from coaching_jax.training import loop
from coaching_jax.training.loading import load_model
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.run_directory import RunDirectory

ARMS = ("fast", "best", "fast+method.feedback=exact", "alone")
ALONE = {"steps": 100, "method.feature_weight": 0}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--collections", nargs="+", default=[])
    parser.add_argument("--arms", nargs="+", default=ARMS)
    parser.add_argument("--labels", nargs="+", type=int, default=[4, 16])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    collections = [each for each in collections_in(arguments.folder, arguments.collections) if each.is_in_means]
    process.keep_freed_memory()  # as the command line does

    figures: dict[tuple[str, int], list[dict[str, float]]] = {}
    for seed, arm, collection, labels in itertools.product(
        range(arguments.draws), arguments.arms, collections, arguments.labels
    ):
        name = f"{collection.folder.name}_{labels}_{seed}{'_validation' * arguments.validation}_{arm}"
        file = arguments.workdir / f"{name}.json"
        if not file.exists():
            kind, *changes = arm.split("+")
            config = {"seed": seed} | dict(change.split("=") for change in changes)
            draw = collection.draw(labels, seed, arguments.validation)
            if kind == "alone":
                found = score_on_labels_alone(collection, draw, config)
            else:
                found = score_distilled(collection, draw, kind, config, arguments.workdir / name)
            arguments.workdir.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(found))
            print(name, {key: round(value, 2) for key, value in found.items()}, flush=True)
        figures.setdefault((arm, labels), []).append(json.loads(file.read_text()))
    print_figures(figures, arguments.draws)


def print_figures(figures: dict[tuple[str, int], list[dict[str, float]]], draws: int) -> None:
    """Prints a row for each figure, with a column for each collection and one for their mean."""
    first_arm, _ = next(iter(figures))
    for (arm, labels), runs in figures.items():
        rows = {key: np.reshape([run[key] for run in runs], (draws, -1)) for key in runs[0]}
        if arm != first_arm:
            of_first_arm = np.reshape([run["student"] for run in figures[first_arm, labels]], (draws, -1))
            rows[f"minus the student of {first_arm}"] = rows["student"] - of_first_arm
        for key, values in rows.items():
            by_collection = " | ".join(f"{value:.1f}" for value in values.mean(axis=0))
            print(f"| {arm} | {labels} | {key} | {by_collection} | {with_error(values.mean(axis=1))} |")


def score_distilled(
    collection: Collection, draw: Draw, quality: str, config: dict[str, Any], workdir: Path
) -> dict[str, float]:
    table = collection.table

    def pair(rows: np.ndarray) -> tuple[list[str], list[str]]:
        return [table.paths[row] for row in rows], [table.classes[label] for label in table.labels[rows]]

    images = {"labeled": pair(draw.labeled), "unlabeled": pair(draw.unlabeled)[0], "test": pair(draw.scored)}
    with tempfile.TemporaryDirectory() as teacher:
        coaching_jax.fit(images["labeled"], images["unlabeled"], workdir=teacher, quality=quality)
        verdict = coaching_jax.distill(teacher, **images, workdir=workdir, config=config).results["verdict"]

    student = load_model(str(workdir))
    pixels = table.decoded(student.framing, draw.scored).pixels
    logits = np.array([outputs.logits for _, outputs in Inference(student).stream(enumerate(pixels))])
    probabilities = softmax(logits, axis=-1)
    int8_file = workdir / "int8.onnx"
    int8_file.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as pool:
        for row in draw.unlabeled:
            Path(pool, f"{row}.jpg").symlink_to(table.paths[row])
        flags = ["--format=onnx", "--quantize=int8", f"--images={pool}", f"--output={int8_file}"]
        commands.run_logged("export", str(workdir), *flags, log=workdir / "export.log")
    (of_int8,) = onnxruntime.InferenceSession(int8_file).run(None, {"images": pixels})
    top1 = np.mean(probabilities.argmax(axis=1) == table.labels[draw.scored])
    top1_of_int8 = np.mean(of_int8.argmax(axis=1) == table.labels[draw.scored])
    return {
        "student": 100 * verdict["top1"],
        "teacher": 100 * verdict["teacher"]["top1"],
        "student less teacher": 100 * (verdict["top1"] - verdict["teacher"]["top1"]),
        "agreement": 100 * verdict["agreement"]["top1"],
        "confidence less accuracy": 100 * float(probabilities.max(axis=1).mean() - top1),
        "int8 less student": 100 * float(top1_of_int8 - top1),
        "int8 megabytes": int8_file.stat().st_size / 1e6,
    }


def score_on_labels_alone(collection: Collection, draw: Draw, config: dict[str, Any]) -> dict[str, float]:
    """Trains the student by the recipe of `distill`, with one-hot labels in place of a teacher's features."""
    request, pretrained = distill_request(ALONE | config, 0)
    settings = request.settings
    table = collection.table
    classes = len(table.classes)
    framing = settings.data.training_framing(3)
    one_hot = np.eye(classes, dtype=np.float32)
    summary = dataset.summary(table)
    scored = rows_that_distill_scores(table, draw)
    with tempfile.TemporaryFile() as file, tempfile.TemporaryDirectory() as workdir:
        framed = FramedImages(table, np.concatenate([draw.labeled, scored]), framing, file)
        source = DistillationSource(summary, framed, one_hot[table.labels], table.labels, draw.labeled, draw.labeled)
        teacher_head = Linear(6 * one_hot, np.zeros(classes, np.float32))
        builder = DistillationBuilder(settings, summary, make_mesh(), teacher_head)
        delivered = loop.train(builder, source, RunDirectory.at(workdir), builder.start(source, pretrained))
        student = StoredModel(workdir, settings.student.arch, table.classes, framing, without_probe(delivered.weights))
        predictions = [each.logits.argmax() for _, each in Inference(student).stream(framed.each(scored))]
    return {"student": 100 * float(np.mean(predictions == table.labels[scored]))}


def rows_that_distill_scores(table: ImageTable, draw: Draw) -> np.ndarray:
    """Near copies count once, and not at all if one of them is labeled."""
    table = table.with_role(np.arange(len(table)), Role.UNLABELED)
    table = table.with_role(draw.labeled, Role.LABELED).with_role(draw.scored, Role.TEST)
    return DistillationSplit.of(copies.without_copies(table), seed=0).scored


if __name__ == "__main__":
    main()
