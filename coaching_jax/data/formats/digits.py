"""The 1,797 handwritten digits that ship inside scikit-learn (Alpaydin and Kaynak, 1998). `data.name` selects them."""

import functools

import numpy as np

from coaching_jax.data.collection import Arrays, LazyArray, numbered
from coaching_jax.data.parts import TEST, TRAIN, DataSet
from coaching_jax.data.splits import proportional_order

_TEST_IMAGES = 500


def read() -> DataSet:
    return DataSet.of("digits", {part: functools.partial(read_digits, part) for part in (TRAIN, TEST)})


def read_digits(part: str) -> Arrays:
    """The test images are the same for every seed, so no choice made on validation data has seen them."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = proportional_order(digits.target, np.random.RandomState(0))
    chosen = np.sort(order[:_TEST_IMAGES] if part == TEST else order[_TEST_IMAGES:])
    pixels = np.round(digits.images[chosen, :, :, None] * (255 / 16)).astype(np.uint8)
    labels = digits.target[chosen].astype(np.int32)
    return Arrays(origin="digits", classes=numbered(10), labels=labels, array=LazyArray.of(pixels))
