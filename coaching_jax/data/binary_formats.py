"""The files in which the classic small data sets are published: IDX, CIFAR-10's binary version and SVHN's .mat.

Each reader gives a part ("train" or "test") in the order of its files, or None if the folder has no such part.
"""

import contextlib
import gzip
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coaching_jax.data.collection import Arrays, numbered
from coaching_jax.support.errors import UserError

_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR_RECORD = 1 + 3 * 32 * 32
_IDX_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(folder: Path, part: str) -> Arrays | None:
    prefix = "train" if part == "train" else "t10k"
    image_file, label_file = (_find(folder, f"{prefix}-{kind}[-.]idx?-ubyte") for kind in ("images", "labels"))
    if not image_file and not label_file:
        return None
    if not image_file or not label_file:
        raise UserError(f"{folder / prefix}-{'labels-idx1' if image_file else 'images-idx3'}-ubyte[.gz] is missing.")
    pixels = _idx_array(image_file, axes=3)
    labels = _idx_array(label_file, axes=1)
    return _arrays(image_file, pixels[..., None], labels, numbered(int(labels.max()) + 1))


def read_cifar(folder: Path, part: str) -> Arrays | None:
    names = [f"data_batch_{number}.bin" for number in range(1, 6)] if part == "train" else ["test_batch.bin"]
    files = [folder / name for name in names]
    if not any(file.exists() for file in files):
        return None
    batches = []
    for file in files:
        with _reading(file):
            content = np.fromfile(file, np.uint8)
            if not len(content) or len(content) % _CIFAR_RECORD or len(content) < max(f.stat().st_size for f in files):
                raise ValueError(f"it is cut short at {len(content):,} bytes")
            batches.append(content.reshape(-1, _CIFAR_RECORD))
    records = np.concatenate(batches)
    return _arrays(folder, records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0], _CIFAR_CLASSES)


def read_svhn(folder: Path, part: str) -> Arrays | None:
    file = folder / f"{part}_32x32.mat"
    if not file.exists():
        return None
    import scipy.io

    with _reading(file):
        content = scipy.io.loadmat(file)
        pixels = content["X"].transpose(3, 0, 1, 2)
        labels = content["y"].ravel()
    return _arrays(file, pixels, np.where(labels == 10, 0, labels), numbered(10))  # SVHN labels the digit 0 as 10


def _find(folder: Path, pattern: str) -> Path | None:
    return next((file for suffix in ("", ".gz") for file in folder.glob(pattern + suffix) if file.is_file()), None)


def _idx_array(file: Path, axes: int) -> np.ndarray:
    with _reading(file):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if content[:4] != _IDX_UNSIGNED_BYTES + bytes([axes]):
            raise ValueError(f"it is not an IDX file of bytes with {axes} axes")
        shape = np.frombuffer(content, ">u4", count=axes, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * axes)
        if not len(values) or len(values) != math.prod(shape):
            raise ValueError(f"its header promises {math.prod(shape):,} values and it holds {len(values):,}")
        return values.reshape(shape)


def _arrays(origin: Path, pixels: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> Arrays:
    if len(pixels) != len(labels):
        raise UserError(f"{origin} has {len(pixels):,} images for {len(labels):,} labels.")
    outside = labels[(labels < 0) | (labels >= len(classes))]
    if len(outside):
        raise UserError(f"{origin} has the label {outside[0]}, outside its {len(classes)} classes.")
    pixels = np.ascontiguousarray(pixels, np.uint8)
    return Arrays(origin=str(origin), classes=classes, labels=labels.astype(np.int32), pixels=pixels)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing.") from error
    except Exception as error:  # gzip, zlib and SciPy each have their own kinds
        raise UserError(f"{file} is damaged or truncated: {error}. Download it again.") from error
