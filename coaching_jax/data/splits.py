"""Divides the training images into validation, labeled and unlabeled ones (Appendix C.1)."""

import dataclasses
import fractions

import numpy as np

from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.settings import DataSettings
from coaching_jax.support.errors import UserError


@dataclasses.dataclass(frozen=True)
class Split:
    """Sorted indices into the training images."""

    validation: np.ndarray
    labeled: np.ndarray
    pool: np.ndarray  # what is drawn as unlabeled. It includes the labeled images

    def within(self, indices: np.ndarray) -> "Split":
        """Returns the same images as indices into a larger collection, in which these stood at `indices`."""
        return Split(indices[self.validation], indices[self.labeled], indices[self.pool])

    def among(self, indices: np.ndarray) -> "Split":
        """Undoes `within`. Images that are not at `indices` are dropped."""
        return Split(*(np.flatnonzero(np.isin(indices, part)) for part in (self.validation, self.labeled, self.pool)))

    def num_unused(self, train: Collection) -> int:
        """Returns how many images were left out to shape the pool."""
        return len(train) - len(self.pool) - len(self.validation)

    def withheld_labels(self, train: Collection) -> np.ndarray | None:
        """Returns the true label of each image of `pool`, with NO_LABEL for labeled ones. None if all are labeled."""
        if len(self.labeled) == len(self.pool):
            return None
        return np.where(np.isin(self.pool, self.labeled), NO_LABEL, train.labels[self.pool])

    def pool_shares(self, train: Collection, has_other_pool: bool) -> np.ndarray | None:
        """Estimates each class's share of the pool from the validation images. None unless they are a sample of it."""
        if not len(self.validation) or has_other_pool or self.num_unused(train):
            return None
        return np.bincount(train.labels[self.validation], minlength=len(train.classes)) / len(self.validation)


def refuse_one_class(train: Collection) -> None:
    if len(train.classes) < 2:
        raise UserError(f"{train.origin} has only the class {train.classes[0]!r}, and a classifier needs two.")


def split(train: Collection, settings: DataSettings, has_validation: bool = False) -> Split:
    """Sets aside validation images, unless the data `has_validation` already, and chooses the labeled ones."""
    refuse_one_class(train)
    ends = train.shard_ends if settings.split == "ordered" else None
    sizes = np.ones(len(train), np.int8) if ends is None else np.diff(ends, prepend=0)
    num_validation = 0 if has_validation else _count(settings.num_validation, sizes[::-1])
    num_labeled = len(train) - num_validation if settings.num_labeled == "all" else _count(settings.num_labeled, sizes)
    if num_labeled < 1 or num_labeled + num_validation > len(train):
        raise UserError(
            f"data.num_labeled={settings.num_labeled} and data.num_validation={settings.num_validation} ask for more "
            f"images than the {len(train):,} in {train.origin}."
        )

    validation, candidates = _validation_and_candidates(train, settings, num_validation)
    labeled = candidates[:num_labeled]
    unlabeled = candidates[num_labeled:]
    if settings.labeled_imbalance:
        count = None if settings.num_labeled == "all" else num_labeled
        is_labeled = _long_tail(train, candidates, settings.labeled_imbalance, count, "labeled")
        labeled = candidates[is_labeled]
        unlabeled = candidates[~is_labeled]
    unlabeled = _shaped_pool(train, unlabeled, settings)
    refuse_unlabeled_class(train, labeled, "Raise data.num_labeled, or set data.split=stratified.")
    return Split(np.sort(validation), np.sort(labeled), np.sort(np.concatenate([labeled, unlabeled])))


def _validation_and_candidates(
    train: Collection, settings: DataSettings, num_validation: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the validation images, and the others in the order in which they are given labels."""
    if settings.split == "ordered":
        _refuse_sorted(train)
        if train.shard_ends is None:  # CIFAR-10 and SVHN: first the validation images, then the labeled ones
            return np.arange(num_validation), np.arange(num_validation, len(train))
        first = len(train) - num_validation  # ImageNet: the first shards are labeled, and the last are for validation
        return np.arange(first, len(train)), np.arange(first)

    random = np.random.RandomState(settings.split_seed)  # the generator whose stream NumPy keeps fixed
    validation, others = np.split(proportional_order(train.labels, random), [num_validation])
    others = np.sort(others)
    if settings.split == "stratified":
        return validation, others[_balanced_order(train.labels[others], random)]
    if settings.labeled_imbalance:
        raise UserError("data.split=proportional and data.labeled_imbalance both set the labels' shares. Choose one.")
    others = others[proportional_order(train.labels[others], random)]
    is_later_of_class = _rank_in_class(train.labels[others]) > 0
    return validation, others[np.argsort(is_later_of_class, kind="stable")]  # so that a rare class gets a label too


def _shaped_pool(train: Collection, unlabeled: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Returns those of the `unlabeled` images that data.num_unlabeled and data.unlabeled_imbalance keep."""
    count = None if settings.num_unlabeled == "all" else settings.num_unlabeled
    if settings.unlabeled_imbalance:
        return unlabeled[_long_tail(train, unlabeled, settings.unlabeled_imbalance, count, "unlabeled")]
    if count is not None and count > len(unlabeled):
        raise UserError(f"data.num_unlabeled={count} is more than the {len(unlabeled):,} that {train.origin} has left.")
    return unlabeled[:count]


def _long_tail(train: Collection, candidates: np.ndarray, ratio: float, count: int | None, kind: str) -> np.ndarray:
    """Returns a mask of `count` candidates, or of as many as possible, whose classes shrink exponentially.

    Class k of K gets floor(n * ratio ** (-k / (K - 1))) images, as in USB (Wang et al., 2022), where n makes the sum
    `count`. Every class gets at least one. A ratio of -100, like one of 0.01, makes the last class the largest.
    """
    ratio = ratio if ratio > 0 else -1 / ratio
    shares = ratio ** -np.linspace(0, 1, len(train.classes))
    labels = train.labels[candidates]
    available = np.bincount(labels, minlength=len(shares))
    rank = _rank_in_class(labels)
    needed_n = np.where(rank == 0, 0, (rank + 1) / shares[labels]).round(6)  # the least n at which each is taken
    if not available.all():
        raise UserError(
            f"data.{kind}_imbalance needs {kind} images of every class, and {train.origin} has none left of "
            f"{train.classes[available.argmin()]!r}. Lower data.num_labeled or data.num_validation."
        )
    if count is None:
        return needed_n <= (available / shares).round(6).min()
    most = np.count_nonzero(needed_n < ((available + 1) / shares).round(6).min())
    if count > most:
        raise UserError(f"Under data.{kind}_imbalance, {train.origin} has {most:,} images at most for data.num_{kind}.")
    return np.isin(np.arange(len(labels)), np.argsort(needed_n, kind="stable")[:count])


def _count(amount: int | str, sizes: np.ndarray) -> int:
    """Returns a number of images. A percentage takes whole shards of these `sizes`, rounded down but at least one."""
    if isinstance(amount, int):
        return amount
    return int(sizes[: max(1, int(fractions.Fraction(amount.removesuffix("%")) * len(sizes) / 100))].sum())


def refuse_unlabeled_class(train: Collection, labeled: np.ndarray, advice: str) -> None:
    counts = np.bincount(train.labels[labeled], minlength=len(train.classes))
    missing = [train.classes[label] for label in np.flatnonzero(counts == 0)]
    if missing:
        raise UserError(
            f"The {len(labeled):,} labeled images of {train.origin} leave out {len(missing)} of its {len(counts)} "
            f"classes, such as {missing[0]!r}. {advice}"
        )


def proportional_order(labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Returns a random order in which every beginning has the classes in their overall proportions."""
    share_of_class = (_rank_in_class(labels, random.permutation(len(labels))) + 0.5) / np.bincount(labels)[labels]
    return np.lexsort((random.permutation(len(labels)), share_of_class))


def _balanced_order(labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Returns a random order that takes from each class in turn, for as long as the class lasts."""
    tie_breaker = random.permutation(len(labels))
    return np.lexsort((tie_breaker, _rank_in_class(labels, random.permutation(len(labels)))))


def _rank_in_class(labels: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Returns each image's rank among those of its class, by `keys` or else by position."""
    by_class = np.lexsort((np.arange(len(labels)) if keys is None else keys, labels))
    rank = np.empty(len(labels), np.int64)
    rank[by_class] = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return rank


def _refuse_sorted(train: Collection) -> None:
    if np.count_nonzero(np.diff(train.labels)) < len(np.unique(train.labels)):
        raise UserError(
            f"data.split=ordered takes the first images, and {train.origin} is sorted by class. "
            "Set data.split=stratified."
        )
