"""What the readers of the classic binary files share."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from coaching_jax.data.collection import Arrays, LazyArray
from coaching_jax.data.location import Location
from coaching_jax.support.errors import UserError


def unpacked_folder(location: Location, archive_folder: str) -> Path:
    """Returns the folder of the files, for a user who may have named the one above it."""
    return location.path / archive_folder if archive_folder in location.names else location.path


def read_class_names(file: Path) -> tuple[str, ...]:
    with reading(file):
        return tuple(file.read_text().split())


def checked_labels(origin: Path, labels: np.ndarray, num_images: int, classes: tuple[str, ...]) -> np.ndarray:
    if len(labels) != num_images:
        raise UserError(f"{origin} has {num_images:,} images for {len(labels):,} labels.")
    outside = labels[(labels < 0) | (labels >= len(classes))]
    if len(outside):
        raise UserError(f"{origin} has the label {outside[0]}, outside its {len(classes)} classes.")
    return labels.astype(np.int32)


def as_arrays(
    origin: Path, shape: tuple[int, ...], load: Callable[[], np.ndarray], labels: np.ndarray, classes: tuple[str, ...]
) -> Arrays:
    """`load` gives the pixels, of this `shape`, when they are needed."""

    def load_or_refuse() -> np.ndarray:
        with reading(origin):
            return np.ascontiguousarray(load(), np.uint8)

    array = LazyArray(shape, np.dtype(np.uint8), load_or_refuse)
    return Arrays(classes=classes, labels=checked_labels(origin, labels, shape[0], classes), array=array)


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns any failure to read `file` into an error that names it."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing.") from error
    except Exception as error:  # gzip, zlib and SciPy each have their own kinds
        raise UserError(f"{file} is damaged or truncated: {error}. Download it again.") from error
