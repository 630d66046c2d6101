"""SVHN's cropped digits, as MATLAB files: `train_32x32.mat`, `test_32x32.mat` and `extra_32x32.mat`."""

import functools
import math
from pathlib import Path

import numpy as np

from coaching_jax.data.collection import Arrays, numbered
from coaching_jax.data.formats import binary
from coaching_jax.data.location import Location
from coaching_jax.data.parts import DataSet, ReadOptions

_SUFFIX = "_32x32.mat"


def matches(location: Location) -> bool:
    return not location.is_remote and any(name.endswith(_SUFFIX) for name in location.names)


def read(location: Location, options: ReadOptions) -> DataSet:
    files = {name.removesuffix(_SUFFIX): location.path / name for name in location.names if name.endswith(_SUFFIX)}
    readers = {part: functools.partial(_read_part, files[part], options) for part in sorted(files)}
    return DataSet.of(location.url, readers)


def _read_part(file: Path, options: ReadOptions) -> Arrays:
    import scipy.io

    with binary.reading(file):
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(file)}
        height, width, channels, count = shapes["X"]
        options.check_size(math.prod(shapes["X"]), file)
        stored = scipy.io.loadmat(file, variable_names=["y"])["y"].ravel()

    def load() -> np.ndarray:
        return scipy.io.loadmat(file, variable_names=["X"])["X"].transpose(3, 0, 1, 2)

    labels = np.where(stored == 10, 0, stored)  # the digit 0 is stored as 10
    return binary.as_arrays(file, (count, height, width, channels), load, labels, numbered(10))
