"""`fit` beside tuned logistic regression, on a folder of collections, over paired draws of the labels.

    python -m benchmarks.accuracy.fit FOLDER [--arms fast best ...] [--pools whole skewed ...] [--labels 1 4 16 32]
    python -m benchmarks.accuracy.fit FOLDER --validation --try steps=300 ensemble._PRIOR_PRECISION=3+teacher.lr=1

image_collections.py describes FOLDER. Once the features are cached, each fit takes a fraction of a second.

Arms: `fast`; `best`; `numbers`, which is `best` with numbers for names; `wrong_names`, with each class under the next
one's name; `no_feedback`; `logistic_both`, on both encoders; and scikit-learn's `spreading` and `self_training` on
DINOv2, each with the best of a few settings on validation images. With `--labels 0`, `best` has the names alone.

Pools: `skewed` is thinned to 20:1, `strangers` is 40% from the other collections, and `wrong_labels` has a tenth of its
labels changed. `one_class` has 184 images of one class and 4 of each other, and is scored on those images themselves.

--validation scores on a fifth of the pool, with other seeds, and on no test image. Each of --try is settings joined by
`+`: config keys, or constants of coaching_jax.apps.features. It ends with what each collection would get, were it left
out of the choice.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

from benchmarks.accuracy.image_collections import Collection, Draw, collections_in, with_error, with_wrong_labels
from coaching_jax.apps.fit.recipe import fit_settings
from coaching_jax.training.settings import Settings

OURS = ("fast", "best", "numbers", "wrong_names", "no_feedback")
RIVALS = {
    "spreading": [LabelSpreading(gamma=gamma, alpha=alpha) for gamma in (5, 15) for alpha in (0.5, 0.9)],
    "self_training": [SelfTrainingClassifier(LogisticRegression(C=C), t) for C in (10, 100) for t in (0.6, 0.9)],
}
POOLS = ("whole", "skewed", "strangers", "wrong_labels", "one_class")
DEFAULTS = fit_settings({})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--collections", nargs="+", default=[])
    parser.add_argument("--arms", nargs="+", choices=(*OURS, "logistic_both", *RIVALS), default=["fast"])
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
    trials = ["", *arguments.trials]
    gains: dict[str, list[np.ndarray]] = {trial: [] for trial in trials}

    print("| Pool | Labels | Arm |", " | ".join(each.folder.name for each in collections), "| Mean |")
    for pool in arguments.pools:
        for labels in arguments.labels:
            draw = functools.partial(draw_of, collections, pool, labels, arguments.validation)
            draws = {each: [draw(each, seed) for seed in range(arguments.draws)] for each in collections}
            baseline = scores(draws, "logistic" if labels else "nothing", DEFAULTS)
            print_row(f"{pool} | {labels} | logistic", baseline, in_means)
            for arm in arguments.arms:
                for trial in trials:
                    with trying(trial) as settings:
                        chosen = best_rival(arm, collections, labels) if arm in RIVALS else settings
                        gain = scores(draws, arm, chosen) - baseline
                    gains[trial].append(gain.mean(axis=1))
                    print_row(f"{pool} | {labels} | {arm} {trial}, gain", gain, in_means)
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
        counts = len(by_class[0]) / 20 ** np.linspace(0, 1, classes)
        kept = [rows[: round(count)] for rows, count in zip(by_class, counts, strict=True)]
        return dataclasses.replace(draw, unlabeled=np.concatenate(kept))
    if pool == "one_class":
        by_class.sort(key=len, reverse=True)
        unlabeled = np.concatenate([by_class[0][:184], *(rows[:4] for rows in by_class[1:])])
        return dataclasses.replace(draw, unlabeled=unlabeled, scored=unlabeled)
    if pool == "strangers":
        others = [other for other in collections if other is not collection and other.is_in_means]
        count = round(len(draw.unlabeled) * 40 / 60 / len(others))
        strangers = tuple((other, other.split(seed, validation)[0][:count]) for other in others)
        return dataclasses.replace(draw, strangers=strangers)
    return with_wrong_labels(draw, classes, seed) if pool == "wrong_labels" else draw


def scores(draws: dict[Collection, list[Draw]], arm: str, settings: Any) -> np.ndarray:
    """In percent, for each collection and draw."""
    return np.array([[score(each, draw, arm, settings) for draw in of_each] for each, of_each in draws.items()])


def best_rival(arm: str, collections: list[Collection], labels: int) -> Any:
    """For this number of labels, in the mean over the collections, on validation images."""
    draws = {each: [each.draw(labels, seed, True) for seed in range(2)] for each in collections if each.is_in_means}
    return max(RIVALS[arm], key=lambda model: scores(draws, arm, model).mean())


def score(collection: Collection, draw: Draw, arm: str, settings: Any) -> float:
    """`settings` are ours, or a rival's model."""
    if arm == "nothing":
        return 0
    quality = "fast" if arm in ("fast", "no_feedback", "logistic", *RIVALS) else "best"
    encoded = collection.as_input(draw, quality, names=arm in ("best", "wrong_names"))
    if arm == "wrong_names":
        encoded = dataclasses.replace(encoded, name_kernel=np.roll(encoded.name_kernel, 1, axis=1))
    task, _ = encoded.task(DEFAULTS if arm in RIVALS else settings)
    features = collection.encoded(quality).features[draw.scored]
    if arm in OURS:
        classifier = task.learn(feedback=arm != "no_feedback").classifier
        guesses = classifier.logits(task.projection.projected(features)).argmax(axis=1)
    elif arm in RIVALS:
        with warnings.catch_warnings(action="ignore"):
            model = settings.fit(task.projection.centred(task.features), task.labels)
        guesses = model.predict(task.projection.centred(features))
    else:
        guesses = task.baseline().classifier.logits(task.projection.centred(features)).argmax(axis=1)
    return 100 * float(np.mean(guesses == collection.table.labels[draw.scored]))


@contextlib.contextmanager
def trying(trial: str) -> Iterator[Settings]:
    changes = dict(change.split("=") for change in trial.split("+") if change)
    with contextlib.ExitStack() as patches:
        for key in [key for key in changes if "._" in key]:
            module, name = key.split(".")
            owner = importlib.import_module(f"coaching_jax.apps.features.{module}")
            patches.enter_context(mock.patch.object(owner, name, type(getattr(owner, name))(changes.pop(key))))
        yield fit_settings(changes)


def print_row(name: str, values: np.ndarray, in_means: list[bool]) -> None:
    means = [with_error(values[in_means].mean(axis=0))] if any(in_means) else []
    print(f"| {name} |", " | ".join([*map(with_error, values), *means]), "|", flush=True)


def print_choices(gains: dict[str, np.ndarray], collections: list[Collection]) -> None:
    for place, collection in enumerate(collections):
        others = [number for number, other in enumerate(collections) if other.is_in_means and number != place]
        chosen = max(gains, key=lambda trial: gains[trial][others].mean())
        over_defaults = gains[chosen][place] - gains[""][place]
        print(f"Without {collection.folder.name}: {chosen or 'the defaults'}, which gives it {over_defaults:+.2f}")


if __name__ == "__main__":
    main()
