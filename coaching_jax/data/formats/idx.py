"""IDX files, plain or gzipped, as MNIST, Fashion-MNIST and EMNIST are published."""

import functools
import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from coaching_jax.data.collection import Arrays, LazyArray, numbered
from coaching_jax.data.formats import binary
from coaching_jax.data.labels import refuse_cast_minus_one
from coaching_jax.data.location import Location
from coaching_jax.data.parts import TEST, DataSet, ReadOptions
from coaching_jax.support.errors import UserError

_NAME = re.compile(r"(?P<prefix>[^.].*)-(?P<kind>images|labels)[-.]idx\d-ubyte(\.gz)?")
_UNSIGNED_BYTES = b"\0\0\x08"


def matches(location: Location) -> bool:
    return not location.is_remote and any(_NAME.fullmatch(name) for name in location.names)


def read(location: Location, options: ReadOptions) -> DataSet:
    files: dict[str, dict[str, Path]] = {}
    for name in sorted(location.names):  # a plain file comes before its .gz
        match = _NAME.fullmatch(name)
        if match and (location.path / name).is_file():
            files.setdefault(match["prefix"], {}).setdefault(match["kind"], location.path / name)
    readers = {}
    for prefix, pair in files.items():
        part = prefix.replace("t10k", TEST)
        readers[part] = functools.partial(_read_part, location.path / prefix, pair, options)
    return DataSet.of(location.url, readers)


def _read_part(prefix: Path, files: dict[str, Path], options: ReadOptions) -> Arrays:
    if len(files) < 2:
        raise UserError(f"{prefix}-{'labels-idx1' if 'images' in files else 'images-idx3'}-ubyte[.gz] is missing.")
    pixels = _open_array(files["images"], 3, options)
    labels = _open_array(files["labels"], 1, options).values
    refuse_cast_minus_one(labels, str(files["labels"]), options.known_classes)
    classes = numbered(int(labels.max()) + 1)
    return binary.as_arrays(files["images"], (*pixels.shape, 1), lambda: pixels.load()[..., None], labels, classes)


def _open_array(file: Path, axes: int, options: ReadOptions) -> LazyArray:
    """Reads the header: a mark of the type, and then four bytes for the length of each axis."""
    open_file = gzip.open if file.suffix == ".gz" else open
    with binary.reading(file), open_file(file, "rb") as opened:
        if opened.read(4) != _UNSIGNED_BYTES + bytes([axes]):
            raise ValueError(f"it is not an IDX file of bytes with {axes} axes")
        shape = struct.unpack(f">{axes}I", opened.read(4 * axes))
    size = math.prod(shape)
    options.check_size(size, file)

    def load() -> np.ndarray:
        with binary.reading(file), open_file(file, "rb") as opened:
            opened.seek(4 + 4 * axes)
            content = opened.read(size + 1)
            if not size or len(content) != size:
                raise ValueError(f"it does not hold the {size:,} values that its header promises")
        return np.frombuffer(content, np.uint8).reshape(shape)

    return LazyArray(shape, np.dtype(np.uint8), load)
