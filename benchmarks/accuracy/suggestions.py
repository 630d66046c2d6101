"""Compares suggested labels with random ones. Each collection's true labels stand in for the user.

    python -m benchmarks.accuracy.suggestions FOLDER [--labels 2 4 8 16 32] [--seeds 10] [--validation] [--page]
    python -m benchmarks.accuracy.suggestions FOLDER --rare [--seeds 10] [--validation]

image_collections.py describes FOLDER. A session starts with no labels, and each round labels as many images as there
are classes. `fit` is scored at each budget of --labels, which counts the mean labels per class. A class with no label
counts as wrong, and if only one class has labels, it is always predicted. `suggest` draws nothing at random, so each
seed gives both arms a different nine tenths of the pool.

--page queries the images as `coaching label` does, every third at random, and measures how often the page's interval
contains the test score.

--rare thins each class in turn to 2% of the pool, and counts the labels until the first image of it, in rounds of ten.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.accuracy.image_collections import (
    Collection,
    Draw,
    collections_in,
    print_row,
    with_error,
    with_rare_class,
)
from benchmarks.support.arguments import make_parser
from coaching_jax.apps.features.projection import Projection
from coaching_jax.apps.features.selection import select
from coaching_jax.apps.fit.recipe import fit_settings, head_settings
from coaching_jax.apps.label import active_learning
from coaching_jax.apps.label.query_strategy import QueryStrategy
from coaching_jax.apps.label.worker_process import Snapshot
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.inference.scores import wilson_interval

ROUND = 10  # labels, with --rare


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--labels", nargs="+", type=int, default=[2, 4, 8, 16, 32])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--page", action="store_true")
    parser.add_argument("--rare", action="store_true")
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    collections = [each for each in collections_in(arguments.folder) if each.is_in_means]
    if arguments.page:
        print_coverage(collections, arguments)
    elif arguments.rare:
        print_discovery(collections, arguments)
    else:
        print_gains(collections, arguments)


def print_gains(collections: list[Collection], arguments: argparse.Namespace) -> None:
    everywhere = [True] * len(collections)

    def simulated(is_suggested: bool) -> np.ndarray:
        """Returns the figures of `session`, in the shape (figures, collections, seeds)."""
        seeds = range(arguments.seeds)
        figures = [[session(each, seed, is_suggested, arguments) for seed in seeds] for each in collections]
        return np.moveaxis(np.array(figures), -1, 0)

    print("| Labels | Arm |", " | ".join(each.folder.name for each in collections), "| Mean |")
    random = simulated(False)
    for budget, scores in zip(arguments.labels, random, strict=False):
        print_row(f"{budget} | random", scores, everywhere)
    print("| Labels until every class is found | random |", " | ".join(map(with_error, random[-1])), "|")
    suggested = simulated(True)
    for budget, gains in zip(arguments.labels, suggested - random, strict=False):
        print_row(f"{budget} | suggested, gain", gains, everywhere)
    print("| Labels until every class is found | suggested |", " | ".join(map(with_error, suggested[-1])), "|")


def session(collection: Collection, seed: int, is_suggested: bool, arguments: argparse.Namespace) -> list[float]:
    """Returns the score at each budget, and then the number of labels that it took to find every class."""
    pool, scored = collection.split(seed, arguments.validation)
    pool = pool[: len(pool) * 9 // 10]
    classes = len(collection.table.classes)
    truth = collection.table.labels[pool]
    order = np.arange(len(pool))
    if is_suggested:
        features = collection.encoded("fast").features[pool]
        projected = Projection.of(features, order, classes).projected(features)
        order = order[:0]
        for _ in range(max(arguments.labels)):
            labels = np.where(np.isin(np.arange(len(pool)), order), truth, NO_LABEL)
            order = np.concatenate([order, select(projected, labels, np.flatnonzero(labels == NO_LABEL), classes)])
    scores = [fitted_score(collection, pool, pool[order[: budget * classes]], scored) for budget in arguments.labels]
    found, firsts = np.unique(truth[order], return_index=True)
    return [*scores, firsts.max() + 1 if len(found) == classes else np.nan]


def print_discovery(collections: list[Collection], arguments: argparse.Namespace) -> None:
    counts = [[labels_until_found(each, seed, arguments) for seed in range(arguments.seeds)] for each in collections]
    print("| Labels until the rare class is found |", " | ".join(each.folder.name for each in collections), "| Mean |")
    for name, values in zip(("random", "suggested"), np.moveaxis(np.array(counts), -1, 0), strict=True):
        print_row(name, values, [True] * len(collections))


def labels_until_found(collection: Collection, seed: int, arguments: argparse.Namespace) -> tuple[float, int]:
    """Returns the number that random draws need on average, and the number that the suggestions needed."""
    classes = len(collection.table.classes)
    is_rare = collection.table.labels == seed % classes
    pool, _ = collection.split(seed, arguments.validation)
    pool = with_rare_class(pool[: len(pool) * 9 // 10], is_rare)
    features = collection.encoded("fast").features[pool]
    projected = Projection.of(features, np.arange(len(pool)), classes).projected(features)
    order = np.zeros(0, int)
    while not is_rare[pool[order]].any():
        labels = np.where(np.isin(np.arange(len(pool)), order), collection.table.labels[pool], NO_LABEL)
        order = np.concatenate([order, select(projected, labels, np.flatnonzero(labels == NO_LABEL), ROUND)])
    return (len(pool) + 1) / (is_rare[pool].sum() + 1), int(is_rare[pool[order]].argmax()) + 1


def print_coverage(collections: list[Collection], arguments: argparse.Namespace) -> None:
    sessions = [(each, seed) for each in collections for seed in range(arguments.seeds)]
    figures = np.array([list(on_the_page(each, seed, arguments)) for each, seed in sessions])
    print("| Labels | Sessions with an interval | It contains the score | Width over Wilson's | Score |")
    for budget, rows in [*zip(arguments.labels, figures.swapaxes(0, 1), strict=True), ("All", figures.reshape(-1, 3))]:
        holds, widths, _ = rows[~np.isnan(rows[:, 0])].T
        print(f"| {budget} | {len(holds)} | {holds.mean():.1%} | {widths.mean():.2f} | {rows[:, 2].mean():.1f} |")


def on_the_page(collection: Collection, seed: int, arguments: argparse.Namespace) -> Iterator[list[float]]:
    """Yields at each budget whether the interval contains the fit's score, its width over Wilson's, and the score."""
    pool, scored = collection.split(seed, arguments.validation)
    table = collection.table
    features = collection.encoded("fast").features[pool]
    encoded = np.arange(len(pool))
    settings = head_settings(fit_settings({}))
    strategy = QueryStrategy([f"{seed}/{row}" for row in pool])
    snapshot = Snapshot({}, frozenset(), frozenset(), frozenset())
    for budget in range(1, max(arguments.labels) + 1):
        suggestions = active_learning.suggest_images(features, encoded, snapshot, strategy.reserved)
        queries = strategy.queries(suggestions, snapshot.labels, len(snapshot.labels))
        images = itertools.islice(queries, len(table.classes))
        labels = snapshot.labels | {image: table.classes[table.labels[pool[image]]] for image in images}
        snapshot = snapshot._replace(labels=labels, random=strategy.reserved.intersection(labels))
        if budget in arguments.labels:
            score = fitted_score(collection, pool, pool[list(labels)], scored)
            shown = active_learning.train_and_predict(features, encoded, snapshot, settings, {}).accuracy
            if shown is None:
                yield [np.nan, np.nan, score]
                continue
            low, high = shown["interval"]
            yield [
                low <= score / 100 <= high,
                (high - low) / np.ptp(wilson_interval(shown["top1"], shown["examples"])),
                score,
            ]


def fitted_score(collection: Collection, pool: np.ndarray, labeled: np.ndarray, scored: np.ndarray) -> float:
    truth = collection.table.labels
    known = np.unique(truth[labeled])
    predictions = np.zeros(len(scored), int)
    if len(known) > 1:
        draw = Draw(labeled, truth[labeled], pool[~np.isin(pool, labeled)], scored)
        task, _ = collection.as_input(draw, "fast").task(fit_settings({}))
        predictions = task.learn().logits(collection.encoded("fast").features[scored]).argmax(axis=1)
    return 100 * float(np.mean(known[predictions] == truth[scored]))


if __name__ == "__main__":
    main()
