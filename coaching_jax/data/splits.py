"""Divides the training images into validation, labeled and unlabeled ones (Appendix C.1)."""

import dataclasses

import numpy as np

from coaching_jax.data.collection import Collection
from coaching_jax.data.settings import DataSettings
from coaching_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Split:
    """Indices into the training images."""

    validation: np.ndarray
    labeled: np.ndarray
    pool: np.ndarray  # what is drawn as unlabeled: everything but the validation images


def split(train: Collection, settings: DataSettings) -> Split:
    num_validation = 0 if settings.validation else settings.num_validation
    num_labeled = len(train) - num_validation if settings.num_labeled == "all" else settings.num_labeled
    if len(train.classes) < 2:
        raise UserError(f"{train.origin} has only the class {train.classes[0]!r}, and a classifier needs two.")
    if num_labeled < 1 or num_labeled + num_validation > len(train):
        raise UserError(
            f"data.num_labeled={settings.num_labeled} and data.num_validation={num_validation} ask for more images "
            f"than the {len(train):,} in {train.origin}."
        )
    if settings.split == "ordered":
        _refuse_sorted(train)
        validation, pool = np.split(np.arange(len(train)), [num_validation])
        labeled = pool[:num_labeled]
    else:
        random = np.random.RandomState(settings.split_seed)  # the generator whose stream NumPy keeps fixed
        validation, pool = map(np.sort, np.split(proportional_order(train.labels, random), [num_validation]))
        labeled = np.sort(pool[_balanced_order(train.labels[pool], random)[:num_labeled]])
    check_every_class_is_labeled(train, labeled)
    return Split(validation, labeled, pool)


def check_every_class_is_labeled(train: Collection, labeled: np.ndarray) -> None:
    counts = np.bincount(train.labels[labeled], minlength=len(train.classes))
    if missing := [train.classes[label] for label in np.flatnonzero(counts == 0)]:
        raise UserError(
            f"The {len(labeled):,} labeled images of {train.origin} leave out {len(missing)} of its {len(counts)} "
            f"classes, such as {missing[0]!r}. Raise data.num_labeled, or set data.split=stratified."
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
    if np.count_nonzero(np.diff(train.labels)) < len(train.classes):
        raise UserError(
            f"data.split=ordered takes the first images, and {train.origin} is sorted by class. "
            "Set data.split=stratified."
        )
