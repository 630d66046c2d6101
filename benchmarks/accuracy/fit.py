"""Compares `fit` with tuned logistic regression on a folder of collections, over paired draws of the labels.

    python -m benchmarks.accuracy.fit FOLDER [--arms fast best ...] [--pools whole skewed ...] [--labels 1 4 16 32]
    python -m benchmarks.accuracy.fit FOLDER --validation --try steps=300 student.lr=1+teacher.lr=0.3

image_collections.py describes FOLDER. Once the features are cached, each fit takes a fraction of a second.

Arms:
  fast, best     `fit` at that quality. With `--labels 0`, `best` has only the class names
  numbers        `best`, with numbers for class names
  wrong_names    `best`, with each class under the next one's name
  no_feedback    `fast`, with the feedback off
  logistic_both  logistic regression on both encoders
  spreading, self_training
                 scikit-learn's methods on DINOv2, each with the best of four settings on validation images

Pools:
  whole          every image
  skewed         thinned until the classes are imbalanced 20:1
  strangers      40% out-of-distribution images, from the other collections
  wrong_labels   a tenth of the labels are changed
  one_class      184 images of one class and 4 of each other class. The model is scored on those images

--validation scores on a fifth of the pool, with other seeds, and on no test image. Each word of --try is a trial:
config keys joined by `+`. The last lines say which trial would be chosen without each collection, and what it gives.
"""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

from benchmarks.accuracy.image_collections import Collection, Draw, collections_in, print_row, skewed, with_wrong_labels
from benchmarks.support.arguments import make_parser
from coaching_jax.apps.fit.recipe import fit_settings
from coaching_jax.training.settings import Settings

FIT_ARMS = ("fast", "best", "numbers", "wrong_names", "no_feedback")
SKLEARN_ARMS = {
    "spreading": [LabelSpreading(gamma=gamma, alpha=alpha) for gamma in (5, 15) for alpha in (0.5, 0.9)],
    "self_training": [SelfTrainingClassifier(LogisticRegression(C=C), t) for C in (10, 100) for t in (0.6, 0.9)],
}
POOLS = ("whole", "skewed", "strangers", "wrong_labels", "one_class")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--collections", nargs="+", default=[])
    parser.add_argument("--arms", nargs="+", choices=(*FIT_ARMS, "logistic_both", *SKLEARN_ARMS), default=["fast"])
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=["whole"])
    parser.add_argument("--labels", nargs="+", type=int, default=[1, 4, 16, 32], help="for each class")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--try", nargs="+", default=[], dest="trials")
    arguments = parser.parse_args()
    if arguments.trials and not arguments.validation:
        parser.error("settings are chosen on validation images: add --validation")
    collections = collections_in(arguments.folder, arguments.collections)
    in_means = [collection.is_in_means for collection in collections]
    trials = {trial: settings_of(trial) for trial in ["", *arguments.trials]}
    gains: dict[str, list[np.ndarray]] = {trial: [] for trial in trials}

    print("| Pool | Labels | Arm |", " | ".join(each.folder.name for each in collections), "| Mean |")
    for pool in arguments.pools:
        for labels in arguments.labels:
            draw = functools.partial(draw_of, collections, pool, labels, arguments.validation)
            draws = {each: [draw(each, seed) for seed in range(arguments.draws)] for each in collections}
            baseline = scores(draws, "logistic" if labels else "nothing", fit_settings({}))
            print_row(f"{pool} | {labels} | logistic", baseline, in_means)
            for arm in arguments.arms:
                for trial, settings in trials.items():
                    chosen = best_sklearn_model(arm, collections, labels) if arm in SKLEARN_ARMS else settings
                    gain = scores(draws, arm, chosen) - baseline
                    gains[trial].append(gain.mean(axis=1))
                    name = f"{arm}+{trial}" if trial else arm
                    print_row(f"{pool} | {labels} | {name}, gain", gain, in_means)
    if arguments.trials:
        print_choices({trial: np.mean(rows, axis=0) for trial, rows in gains.items()}, collections)


def draw_of(
    collections: list[Collection], pool: str, labels: int, validation: bool, collection: Collection, seed: int
) -> Draw:
    draw = collection.draw(labels, seed, validation)
    truth = collection.table.labels[draw.unlabeled]
    classes = len(collection.table.classes)
    random = np.random.RandomState(seed)
    by_class = [draw.unlabeled[truth == label] for label in random.permutation(classes)]
    if pool == "skewed":
        return skewed(draw, collection.table.labels, seed)
    if pool == "one_class":
        by_class.sort(key=len, reverse=True)
        unlabeled = np.concatenate([by_class[0][:184], *(rows[:4] for rows in by_class[1:])])
        return dataclasses.replace(draw, unlabeled=unlabeled, scored=unlabeled)
    if pool == "strangers":
        others = [other for other in collections if other is not collection and other.is_in_means]
        count = round(len(draw.unlabeled) * 40 / 60 / len(others))
        outside = tuple((other, other.split(seed, validation)[0][:count]) for other in others)
        return dataclasses.replace(draw, out_of_distribution=outside)
    return with_wrong_labels(draw, classes, seed) if pool == "wrong_labels" else draw


def scores(draws: dict[Collection, list[Draw]], arm: str, settings: Any) -> np.ndarray:
    """Returns the top-1 accuracy in percent, for each collection and draw."""
    return np.array([[score(each, draw, arm, settings) for draw in of_each] for each, of_each in draws.items()])


def best_sklearn_model(arm: str, collections: list[Collection], labels: int) -> Any:
    """Returns the model with the best mean validation score over the collections, at this number of labels."""
    draws = {each: [each.draw(labels, seed, True) for seed in range(2)] for each in collections if each.is_in_means}
    return max(SKLEARN_ARMS[arm], key=lambda model: scores(draws, arm, model).mean())


def score(collection: Collection, draw: Draw, arm: str, settings: Any) -> float:
    """`settings` are those of a fit, or else a model of scikit-learn."""
    if arm == "nothing":
        return 0
    quality = "fast" if arm in ("fast", "no_feedback", "logistic", *SKLEARN_ARMS) else "best"
    encoded = collection.as_input(draw, quality, names=arm in ("best", "wrong_names"))
    if arm == "wrong_names":
        encoded = dataclasses.replace(encoded, name_kernel=np.roll(encoded.name_kernel, 1, axis=1))
    task, _ = encoded.task(fit_settings({}) if arm in SKLEARN_ARMS else settings)
    features = collection.encoded(quality).features[draw.scored]
    if arm in FIT_ARMS:
        predictions = task.learn(feedback=arm != "no_feedback").logits(features).argmax(axis=1)
    elif arm in SKLEARN_ARMS:
        with warnings.catch_warnings(action="ignore"):
            model = settings.fit(task.pool_projection.centred(task.features), task.labels)
        predictions = model.predict(task.pool_projection.centred(features))
    else:
        predictions = task.baseline().classifier.logits(task.pool_projection.centred(features)).argmax(axis=1)
    return 100 * float(np.mean(predictions == collection.table.labels[draw.scored]))


def settings_of(trial: str) -> Settings:
    return fit_settings(dict(change.split("=") for change in trial.split("+") if change))


def print_choices(gains: dict[str, np.ndarray], collections: list[Collection]) -> None:
    """Prints the trial that is best on the other collections, and its gain on the one that was left out."""
    for index, collection in enumerate(collections):
        others = [number for number, other in enumerate(collections) if other.is_in_means and number != index]
        chosen = max(gains, key=lambda trial: gains[trial][others].mean())
        over_defaults = gains[chosen][index] - gains[""][index]
        print(f"Without {collection.folder.name}: {chosen or 'the defaults'}, which gives it {over_defaults:+.2f}")


if __name__ == "__main__":
    main()
