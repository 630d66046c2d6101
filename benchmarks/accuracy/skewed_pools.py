"""Compares `fit` with tuned logistic regression on pools whose classes are far from even, over paired draws.

    python -m benchmarks.accuracy.skewed_pools FOLDER [--pools rare skewed whole] [--labels 4 16] [--validation]

image_collections.py describes FOLDER. --validation scores on a fifth of the pool, with other seeds.

Pools:
  rare     one class, at 2% of the pool, against all the others together. The draws take the classes in turn
  skewed   thinned until the classes are imbalanced 20:1
  whole    every image

The accuracy for the pool's mix weights each class's recall on the test images by its true share of the pool, and the
balanced accuracy weights all alike. The error of the shares is the total variation between the verdict's and the true.
"""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks.accuracy.image_collections import Collection, Draw, collections_in, print_row, skewed, with_rare_class
from benchmarks.support.arguments import make_parser
from coaching_jax.apps.fit.frozen import fit_frozen
from coaching_jax.apps.fit.pool_mix import pool_shares
from coaching_jax.apps.fit.recipe import fit_settings

POOLS = ("rare", "skewed", "whole")
FIGURES = (
    "baseline, pool's mix",
    "baseline, balanced",
    "gain, pool's mix",
    "gain, balanced",
    "error of the shares",
    "fits that gave the baseline",
)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=list(POOLS))
    parser.add_argument("--labels", nargs="+", type=int, default=[4, 16], help="for each class")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    collections = [each for each in collections_in(arguments.folder) if each.is_in_means]

    print("| Pool | Labels | Percent |", " | ".join(each.folder.name for each in collections), "| Mean |")
    for pool in arguments.pools:
        for labels in arguments.labels:
            figures = np.zeros((len(FIGURES), len(collections), arguments.draws))
            for index, seed in np.ndindex(figures.shape[1:]):
                draw, truth = draw_of(collections[index], pool, labels, seed, arguments.validation)
                figures[:, index, seed] = measure(collections[index], draw, truth)
            for name, values in zip(FIGURES, figures, strict=True):
                print_row(f"{pool} | {labels} | {name}", 100 * values, [True] * len(collections))


def draw_of(collection: Collection, pool: str, labels: int, seed: int, validation: bool) -> tuple[Draw, np.ndarray]:
    """Returns the draw, and the true class of each of the collection's images."""
    truth = collection.table.labels
    if pool != "rare":
        draw = collection.draw(labels, seed, validation)
        return skewed(draw, truth, seed) if pool == "skewed" else draw, truth
    is_rare = truth == seed % len(collection.table.classes)
    truth = is_rare.astype(int)
    draw = collection.draw(labels, seed, validation, truth)
    return dataclasses.replace(draw, unlabeled=with_rare_class(draw.unlabeled, is_rare)), truth


def measure(collection: Collection, draw: Draw, truth: np.ndarray) -> list[float]:
    """Returns FIGURES for one fit, as fractions."""
    inputs = collection.as_input(draw, "fast", with_test=True)
    result = fit_frozen(fit_settings({}), inputs)
    shares = np.bincount(truth[draw.unlabeled], minlength=truth.max() + 1) / len(draw.unlabeled)
    baseline = accuracies(result.baseline_logits, truth[draw.scored], shares)
    gain = accuracies(result.scored.logits, truth[draw.scored], shares) - baseline
    return [*baseline, *gain, np.abs(pool_shares(inputs.table, result) - shares).sum() / 2, result.is_baseline]


def accuracies(logits: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Returns the accuracy for a mix with these shares, and the balanced accuracy."""
    classes = np.unique(labels)
    recalls = [np.mean(logits[labels == label].argmax(axis=1) == label) for label in classes]
    return np.array([np.average(recalls, weights=shares[classes]), np.mean(recalls)])


if __name__ == "__main__":
    main()
