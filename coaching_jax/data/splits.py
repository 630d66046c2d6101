"""Divides the training images into validation, labeled and unlabeled ones (Appendix C.1)."""

import dataclasses
import fractions
from collections.abc import Mapping

import numpy as np

from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.settings import DataSettings
from coaching_jax.support.errors import UserError


@dataclasses.dataclass(frozen=True)
class Split:
    """Indices into the training images."""

    validation: np.ndarray
    labeled: np.ndarray
    pool: np.ndarray  # what is drawn as unlabeled: everything but the validation images

    def within(self, places: np.ndarray) -> "Split":
        """The same images, as indices into a larger collection in which these stood at `places`."""
        return Split(places[self.validation], places[self.labeled], places[self.pool])

    def withheld_labels(self, train: Collection) -> np.ndarray | None:
        """The true label of each image of `pool`, with NO_LABEL for the labeled ones. None if all are labeled."""
        if len(self.labeled) == len(self.pool):
            return None
        return np.where(np.isin(self.pool, self.labeled), NO_LABEL, train.labels[self.pool])

    def pool_shares(self, train: Collection, others: Mapping[str, Collection]) -> np.ndarray | None:
        """Each class's share of the pool, as the validation images show it. None unless they are a sample of it."""
        if not len(self.validation) or "unlabeled" in others:
            return None
        return np.bincount(train.labels[self.validation], minlength=len(train.classes)) / len(self.validation)


def refuse_one_class(train: Collection) -> None:
    if len(train.classes) < 2:
        raise UserError(f"{train.origin} has only the class {train.classes[0]!r}, and a classifier needs two.")


def split(train: Collection, settings: DataSettings) -> Split:
    refuse_one_class(train)
    ends = train.shard_ends if settings.split == "ordered" else None
    sizes = np.ones(len(train), np.int8) if ends is None else np.diff(ends, prepend=0)
    num_validation = 0 if settings.validation else _count(settings.num_validation, sizes[::-1])
    num_labeled = len(train) - num_validation if settings.num_labeled == "all" else _count(settings.num_labeled, sizes)
    if num_labeled < 1 or num_labeled + num_validation > len(train):
        raise UserError(
            f"data.num_labeled={settings.num_labeled} and data.num_validation={settings.num_validation} ask for more "
            f"images than the {len(train):,} in {train.origin}."
        )
    if settings.split == "ordered":
        _refuse_sorted(train)
        if ends is None:  # CIFAR-10 and SVHN: first the validation images, then the labeled ones
            validation, pool = np.split(np.arange(len(train)), [num_validation])
        else:  # ImageNet: the first shards are labeled, and the last are for validation
            pool, validation = np.split(np.arange(len(train)), [len(train) - num_validation])
        labeled = pool[:num_labeled]
    else:
        random = np.random.RandomState(settings.split_seed)  # the generator whose stream NumPy keeps fixed
        validation, pool = map(np.sort, np.split(proportional_order(train.labels, random), [num_validation]))
        labeled = np.sort(pool[_balanced_order(train.labels[pool], random)[:num_labeled]])
    _refuse_unlabeled_class(train, labeled)
    return Split(validation, labeled, pool)


def _count(amount: int | str, sizes: np.ndarray) -> int:
    """A percentage takes whole units of these sizes, rounded down but at least one: 10% of 1,024 shards is 102."""
    if isinstance(amount, int):
        return amount
    return int(sizes[: max(1, int(fractions.Fraction(amount.removesuffix("%")) * len(sizes) / 100))].sum())


def _refuse_unlabeled_class(train: Collection, labeled: np.ndarray) -> None:
    counts = np.bincount(train.labels[labeled], minlength=len(train.classes))
    missing = [train.classes[label] for label in np.flatnonzero(counts == 0)]
    if missing:
        absent = len(np.unique(train.labels)) < len(counts)
        advice = "Check data.num_classes." if absent else "Raise data.num_labeled, or set data.split=stratified."
        raise UserError(
            f"The {len(labeled):,} labeled images of {train.origin} leave out {len(missing)} of its {len(counts)} "
            f"classes, such as {missing[0]!r}. {advice}"
        )


def proportional_order(labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """A random order in which every beginning has the classes in their overall proportions."""
    share_of_class = (_random_rank_in_class(labels, random) + 0.5) / np.bincount(labels)[labels]
    return np.lexsort((random.permutation(len(labels)), share_of_class))


def _balanced_order(labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """A random order that takes from each class in turn, for as long as the class lasts."""
    return np.lexsort((random.permutation(len(labels)), _random_rank_in_class(labels, random)))


def _random_rank_in_class(labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    by_class = np.lexsort((random.permutation(len(labels)), labels))
    rank = np.empty(len(labels), np.int64)
    rank[by_class] = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return rank


def _refuse_sorted(train: Collection) -> None:
    if np.count_nonzero(np.diff(train.labels)) < len(np.unique(train.labels)):
        raise UserError(
            f"data.split=ordered takes the first images, and {train.origin} is sorted by class. "
            "Set data.split=stratified."
        )
