"""Random images in place of a data set that need not be on this machine yet."""

from typing import NamedTuple

import numpy as np

from coaching_jax.data.collection import numbered
from coaching_jax.data.in_memory import ResidentSource
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.source import Summary

_BYTES = 2**25  # of the images that are really made


class _Shape(NamedTuple):
    classes: int
    channels: int
    train: int
    test: int


_PRESETS_DATA = {
    "cifar10": _Shape(10, 3, 50_000, 10_000),
    "cifar100": _Shape(100, 3, 50_000, 10_000),
    "svhn_cropped": _Shape(10, 3, 73_257, 26_032),
    "stl10": _Shape(10, 3, 105_000, 8_000),
    "fashion_mnist": _Shape(10, 1, 60_000, 10_000),
    "imagenet2012": _Shape(1000, 3, 1_281_167, 50_000),
}


def made_up_source(settings: DataSettings) -> ResidentSource:
    """Its summary counts the real data set where that is known, and otherwise one of CIFAR-10's size."""
    shape = _PRESETS_DATA.get(settings.name, _PRESETS_DATA["cifar10"]._replace(classes=settings.num_classes))
    validation = _count(settings.num_validation, shape.train)
    pool = max(1, shape.train - validation)
    labeled = min(_count(settings.num_labeled, shape.train), pool)
    summary = Summary(
        classes=list(numbered(shape.classes)),
        channels=shape.channels,
        labeled=labeled,
        unlabeled=pool - labeled,
        validation=validation,
        test=0 if settings.test == "none" else shape.test,
    )
    image = (settings.image_size, settings.image_size, shape.channels)
    rows = np.arange(np.clip(_BYTES // np.prod(image), 1, pool))
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (len(rows), *image), np.uint8)
    labels = random.integers(0, shape.classes, len(rows), np.int32)
    return ResidentSource(summary, pixels, labeled=rows, labels=labels, pool=rows)


def _count(amount: int | str, total: int) -> int:
    if isinstance(amount, int):
        return amount
    return total if amount == "all" else round(total * float(amount.removesuffix("%")) / 100)
