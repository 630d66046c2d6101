"""Long-tailed and proportional splits, and the balanced score that goes with them."""

import numpy as np
import pytest

from coaching_jax.data.collection import Arrays, LazyArray, numbered
from coaching_jax.data.opening import open_source
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.splits import split
from coaching_jax.inference.scores import score
from coaching_jax.support.errors import UserError

# CIFAR-10-LT at a ratio of 100, with 500 labels and 4,000 unlabeled images in the largest class.
LABELED = [500, 299, 179, 107, 64, 38, 23, 13, 8, 5]
UNLABELED = [4000, 2397, 1437, 861, 516, 309, 185, 111, 66, 40]


def counts(sizes, **keys):
    """Returns each class's labeled, unlabeled and validation images."""
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    train = Arrays(classes=numbered(len(sizes)), labels=labels, array=LazyArray.of(np.empty((len(labels), 0, 0, 1))))
    parts = split(train, DataSettings(**keys))
    assert set(parts.labeled) <= set(parts.pool) and set(parts.pool).isdisjoint(parts.validation)
    chosen = (parts.labeled, np.setdiff1d(parts.pool, parts.labeled), parts.validation)
    return [np.bincount(labels[indices], minlength=len(sizes)).tolist() for indices in chosen]


@pytest.mark.parametrize("kind", ["stratified", "ordered"])
@pytest.mark.parametrize(
    ("ratio", "expected"), [(100, UNLABELED), (-100, UNLABELED[::-1]), (0.01, UNLABELED[::-1]), (1, [4000] * 10)]
)
def test_the_usual_long_tailed_splits(kind, ratio, expected):
    keys = {"num_labeled": sum(LABELED), "labeled_imbalance": 100, "num_unlabeled": sum(expected)}
    labeled, unlabeled, validation = counts(
        [5000] * 10, **keys, unlabeled_imbalance=ratio, num_validation=1000, split=kind
    )
    assert (labeled, unlabeled, sum(validation)) == (LABELED, expected, 1000)


def test_without_a_count_the_tail_is_as_large_as_the_data_allows():
    assert counts([100, 100, 30], labeled_imbalance=4)[0] == [100, 50, 25]
    assert counts([100, 100, 30], num_labeled=30, unlabeled_imbalance=2.25)[1] == [45, 30, 20]
    with pytest.raises(UserError, match="has 175 images at most"):
        counts([100, 100, 30], labeled_imbalance=4, num_labeled=200)
    with pytest.raises(UserError, match="none left"):
        counts([100, 100, 30], unlabeled_imbalance=4)


def test_a_percentage_of_labels_can_keep_the_proportions():
    assert counts([600, 300, 100], num_labeled="10%", split="proportional")[0] == [60, 30, 10]
    assert counts([998, 2], num_labeled="1%", split="proportional")[0] == [9, 1]


def test_images_that_are_left_out_are_counted_and_never_drawn():
    keys = {"name": "digits", "image_size": 8, "num_labeled": 40, "num_validation": 97, "unlabeled_imbalance": 10}
    source = open_source(DataSettings(**keys))
    summary = source.summary
    assert len(source.resident) == 40 + summary.unlabeled == 1200 - summary.skipped["left out of the pool"] < 700
    assert source.pool_shares is None  # the validation images are no sample of this pool
    with pytest.raises(UserError, match="cannot shape a pool"):
        open_source(DataSettings(**keys), given=(np.arange(64).reshape(4, 4, 4), [0, 1, 1, -1]))


def test_the_balanced_score_is_the_mean_recall_of_the_classes_that_were_scored():
    result = score(np.eye(3)[[0, 0, 0, 0]], np.array([0, 0, 0, 1]), ("a", "b", "c"))
    assert (result["top1"], result["balanced_top1"]) == (0.75, 0.5)
