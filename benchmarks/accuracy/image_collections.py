"""Collections of photos for the benchmarks of `fit`, with their cached features and random draws of the labels.

Each FOLDER/NAME is a collection, with its images at CLASS/NNNN.jpg. In the order of those numbers, the first 800 images
are the pool, from which labels are drawn, and the next 400 are the test set. A collection may instead have train/CLASS
and test/CLASS, as CIFAR-10 does. Then as many images are drawn from each at random, and it is left out of the means.
"""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

from coaching_jax.apps.features.encoder import Encoder
from coaching_jax.apps.fit import fitting
from coaching_jax.apps.fit.classes import texts_of
from coaching_jax.apps.fit.frozen import TableFeatures
from coaching_jax.apps.fit.listing import SIGLIP
from coaching_jax.apps.fit.recipe import fit_settings
from coaching_jax.data import copies
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.training.mesh import make_mesh

POOL = 800
TEST = 400
VALIDATION = 160  # images of the pool, which --validation scores on
RARE_SHARE = 0.02


@dataclasses.dataclass(frozen=True)
class Draw:
    """Rows of one collection's table."""

    labeled: np.ndarray
    labels: np.ndarray  # as the user gave them
    unlabeled: np.ndarray
    scored: np.ndarray
    out_of_distribution: tuple[tuple["Collection", np.ndarray], ...] = ()  # unlabeled rows of other collections


@dataclasses.dataclass(frozen=True, eq=False)
class Collection:
    folder: Path

    @property
    def is_in_means(self) -> bool:
        return not (self.folder / "train").is_dir()

    @functools.cached_property
    def table(self) -> ImageTable:
        files = sorted(self.folder.glob("*/*.jpg"), key=lambda file: file.name)
        if not self.is_in_means:
            random = np.random.RandomState(0)
            for part, count in (("train", POOL), ("test", TEST)):
                of_part = sorted(self.folder.glob(f"{part}/*/*.jpg"))
                files += [of_part[index] for index in random.permutation(len(of_part))[:count]]
        return copies.with_digests(ImageTable.of_list(self.folder.name, files, [file.parent.name for file in files]))

    @functools.cache  # noqa: B019
    def encoded(self, quality: str) -> TableFeatures:
        texts = texts_of(self.table.classes, {}) if quality == "best" else []
        return fitting.encode(self.table.with_role(np.arange(POOL, POOL + TEST), Role.TEST), encoders(quality), texts)

    def split(self, seed: int, validation: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the shuffled pool and the rows to score. Validation takes those from the pool, with other seeds."""
        order = np.random.RandomState(seed + 1000 * validation).permutation(POOL)
        if validation:
            return order[:-VALIDATION], order[-VALIDATION:]
        return order, np.arange(POOL, POOL + TEST)

    def draw(self, labels_per_class: int, seed: int, validation: bool, truth: np.ndarray | None = None) -> Draw:
        """`truth` gives each image another class than its folder's."""
        pool, scored = self.split(seed, validation)
        truth = self.table.labels if truth is None else truth
        labeled = np.concatenate([pool[truth[pool] == label][:labels_per_class] for label in np.unique(truth)])
        return Draw(labeled, truth[labeled], pool[~np.isin(pool, labeled)], scored)

    def as_input(self, draw: Draw, quality: str, names: bool = True, with_test: bool = False) -> TableFeatures:
        """Returns what a fit has once it has encoded the images of this draw. Classes with no label are left out.

        `with_test` adds the scored images as test images, without their labels.
        """
        whole = self.encoded(quality)
        test = draw.scored if with_test else draw.scored[:0]
        parts = [(self, draw.labeled), (self, draw.unlabeled), *draw.out_of_distribution, (self, test)]
        digests = [collection.table.digests[row] for collection, rows in parts for row in rows]
        labels = np.full(len(digests), NO_LABEL)
        known = np.unique(draw.labels) if len(draw.labels) else np.arange(len(self.table.classes))
        labels[: len(draw.labels)] = np.searchsorted(known, draw.labels)
        table = ImageTable.of_paths("a draw", [digest.hex() for digest in digests])
        table = dataclasses.replace(table, classes=tuple(self.table.classes[label] for label in known), labels=labels)
        table = dataclasses.replace(table, digests=digests, originals=np.arange(len(digests)))
        table = table.with_role(np.arange(len(draw.labels)), Role.LABELED)
        table = table.with_role(np.arange(len(digests) - len(test), len(digests)), Role.TEST)
        groups = np.arange(len(digests))
        _, firsts, group_of = np.unique(whole.groups[draw.labeled], return_index=True, return_inverse=True)
        groups[: len(draw.labels)] = firsts[group_of]
        features = np.concatenate([collection.encoded(quality).features[rows] for collection, rows in parts])
        name_kernel = whole.name_kernel[:, known] if names and whole.name_kernel is not None else None
        return TableFeatures(table, whole.encoders, features, groups, name_kernel)


def collections_in(folder: Path, names: Iterable[str] = ()) -> list[Collection]:
    prepare_process()
    found = [Collection(path) for path in sorted(folder.iterdir()) if path.is_dir()]
    wanted = [collection for collection in found if not names or collection.folder.name in names]
    return sorted(wanted, key=lambda collection: not collection.is_in_means)


@functools.cache
def encoders(quality: str) -> list[Encoder]:
    return fitting.open_encoders(fit_settings({}), {}, SIGLIP if quality == "best" else None, make_mesh())[1]


def skewed(draw: Draw, truth: np.ndarray, seed: int) -> Draw:
    """Thins the unlabeled images until the classes, in a random order, fall 20:1."""
    order = np.random.RandomState(seed).permutation(truth.max() + 1)
    by_class = [draw.unlabeled[truth[draw.unlabeled] == label] for label in order]
    counts = len(by_class[0]) / 20 ** np.linspace(0, 1, len(order))
    kept = [rows[: round(count)] for rows, count in zip(by_class, counts, strict=True)]
    return dataclasses.replace(draw, unlabeled=np.concatenate(kept))


def with_rare_class(rows: np.ndarray, is_rare: np.ndarray) -> np.ndarray:
    """Thins the rows of one class until it has RARE_SHARE of them all. `is_rare` is a mask over the collection."""
    count = max(1, round(np.sum(~is_rare[rows]) * RARE_SHARE / (1 - RARE_SHARE)))
    rare = rows[is_rare[rows]]
    dropped = np.random.RandomState(0).permutation(rare)[count:]  # the first would stay at the front of the rows
    return rows[~np.isin(rows, dropped)]


def with_wrong_labels(draw: Draw, classes: int, seed: int) -> Draw:
    """Changes a tenth of the labels, but never the last one of a class."""
    random = np.random.RandomState(seed)
    labels = draw.labels.copy()
    for index in random.permutation(len(labels))[: int(len(labels) / 10 + random.rand())]:
        if np.sum(labels == labels[index]) > 1:
            labels[index] = (labels[index] + random.randint(1, classes)) % classes
    return dataclasses.replace(draw, labels=labels)


def with_error(values: Any) -> str:
    """Formats the mean over draws, with its standard error if there are several."""
    if len(values) == 1:
        return f"{values[0]:.1f}"
    return f"{np.mean(values):.1f} ± {scipy.stats.sem(values):.1f}"


def print_row(name: str, values: np.ndarray, in_means: list[bool]) -> None:
    """Prints a cell for each collection, and one for their mean. `values` has the shape (collections, draws)."""
    means = [with_error(values[in_means].mean(axis=0))] if any(in_means) else []
    print(f"| {name} |", " | ".join([*map(with_error, values), *means]), "|", flush=True)
