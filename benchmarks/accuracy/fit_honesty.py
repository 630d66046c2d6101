"""Checks what `fit` reports about its model, on a folder of collections.

    python -m benchmarks.accuracy.fit_honesty FOLDER [--checks interval calibration suspects unknown] [--validation]

image_collections.py describes FOLDER. --validation scores on a fifth of the pool, with other seeds.

interval     how often the 95% interval contains the test score, over random draws of 20 to 100 labels
calibration  the gap between confidence and accuracy, in ten bins of equal mass
suspects     the recall and precision of the suspect labels, at 16 labels per class with a tenth of them flipped
unknown      the share of images that `--unknown` flags, from the other collections and from its own
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import softmax

from benchmarks.accuracy.image_collections import Collection, Draw, collections_in, with_error, with_wrong_labels
from benchmarks.support.arguments import make_parser
from coaching_jax.apps.fit.dataset import counted_once
from coaching_jax.apps.fit.pool_mix import accuracy_interval
from coaching_jax.apps.fit.recipe import fit_settings
from coaching_jax.inference import review
from coaching_jax.inference.novelty import ReferenceFeatures
from coaching_jax.inference.scores import wilson_interval


def main() -> None:
    checks = {check.__name__: check for check in (interval, calibration, suspects, unknown)}
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--quality", choices=("fast", "best"), default="fast")
    parser.add_argument("--draws", type=int, default=10, help="for each collection; four times as many for `interval`")
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    collections = [each for each in collections_in(arguments.folder) if each.is_in_means]
    for name in arguments.checks:
        checks[name](collections, arguments)


class Fit:
    """The model that `fit` trains on one draw without a test set, and its predictions on the draw's scored rows."""

    def __init__(self, collection: Collection, draw: Draw, quality: str) -> None:
        self.encoded = collection.as_input(draw, quality)
        task, rows = self.encoded.task(fit_settings({}))
        self.held_out = rows[task.held_out]
        learned, self.held_out_logits = task.calibrate(task.learn(), np.ones(len(self.held_out), bool))
        known = np.unique(draw.labels)
        scored = draw.scored[np.isin(collection.table.labels[draw.scored], known)]
        self.probabilities = softmax(learned.logits(collection.encoded(quality).features[scored]), axis=-1)
        self.hits = known[self.probabilities.argmax(axis=1)] == collection.table.labels[scored]


def interval(collections: list[Collection], arguments: argparse.Namespace) -> None:
    holds = []
    widths = []
    for collection in collections:
        for seed in range(4 * arguments.draws):
            pool, scored = collection.split(seed, arguments.validation)
            labeled, unlabeled = np.split(pool, [np.random.RandomState(seed).randint(20, 101)])
            fit = Fit(collection, Draw(labeled, collection.table.labels[labeled], unlabeled, scored), arguments.quality)
            table = fit.encoded.table
            right = fit.held_out_logits.argmax(axis=1) == table.labels[fit.held_out]
            right = right[counted_once(table, fit.held_out, fit.encoded.groups)]
            low, high = accuracy_interval(right, is_cross_validated=True)
            holds.append(low <= fit.hits.mean() <= high)
            widths.append((high - low) / np.ptp(wilson_interval(right.mean(), len(right))))
    by_collection = np.reshape(holds, (len(collections), -1)).mean(axis=1)
    print(
        f"The interval contains the score in {np.mean(holds):.1%} of {len(holds)} draws; by collection {by_collection}."
    )
    print(f"It is {np.mean(widths):.2f} times as wide as Wilson's.", flush=True)


def calibration(collections: list[Collection], arguments: argparse.Namespace) -> None:
    for labels in (1, 4, 16):
        errors = np.zeros((len(collections), arguments.draws))
        excesses = errors.copy()
        for index, seed in np.ndindex(errors.shape):
            collection = collections[index]
            fit = Fit(collection, collection.draw(labels, seed, arguments.validation), arguments.quality)
            errors[index, seed] = calibration_error(fit.probabilities, fit.hits)
            excesses[index, seed] = 100 * (fit.probabilities.max(axis=1).mean() - fit.hits.mean())
        error, excess = with_error(errors.mean(axis=0)), with_error(excesses.mean(axis=0))
        print(
            f"{labels} labels per class: a calibration error of {error}; confidence minus accuracy {excess}.",
            flush=True,
        )


def calibration_error(probabilities: np.ndarray, hits: np.ndarray) -> float:
    confidence = probabilities.max(axis=1)
    bins = np.array_split(np.argsort(confidence), 10)
    return 100 * float(np.mean([abs(confidence[rows].mean() - hits[rows].mean()) for rows in bins]))


def suspects(collections: list[Collection], arguments: argparse.Namespace) -> None:
    for flips in (True, False):
        counts = np.zeros(4)
        for collection in collections:
            for seed in range(arguments.draws):
                draw = collection.draw(16, seed, arguments.validation)
                given = with_wrong_labels(draw, len(collection.table.classes), seed) if flips else draw
                fit = Fit(collection, given, arguments.quality)
                probabilities = softmax(fit.held_out_logits, axis=-1)
                listed = fit.held_out[review.suspect_labels(probabilities, given.labels[fit.held_out])]
                is_flipped = given.labels != draw.labels
                counts += len(is_flipped), is_flipped.sum(), len(listed), is_flipped[listed].sum()
        labels, flipped, listed, found = counts
        shares = f", with {found / flipped:.1%} recall and {found / listed:.1%} precision" if flips else ""
        print(f"Of {labels:.0f} labels with {flipped:.0f} flipped, {listed / labels:.1%} are suspects{shares}.")


def unknown(collections: list[Collection], arguments: argparse.Namespace) -> None:
    for collection in collections:
        pool, scored = collection.split(0, arguments.validation)
        reference = ReferenceFeatures.of(collection.encoded(arguments.quality).features, pool)
        flagged = {
            each: reference.novelty(each.encoded(arguments.quality).features[scored]) > 1 for each in collections
        }
        own = flagged.pop(collection).mean()
        others = np.mean(list(flagged.values()))
        print(f"{collection.folder.name}: {others:.1%} of others' images, {own:.1%} of its own.")


if __name__ == "__main__":
    main()
