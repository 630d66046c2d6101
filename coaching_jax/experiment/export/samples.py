"""Chooses the images that calibrate an export's quantization, and those that compare it with the model."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from coaching_jax.data.collection import Collection
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.listing import list_own_images
from coaching_jax.data.opening import open_roles
from coaching_jax.data.roles import open_pool
from coaching_jax.data.settings import Framing
from coaching_jax.data.table import Role
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError
from coaching_jax.training.run_directory import RunDirectory

_CALIBRATION_IMAGES = 128
_COMPARISON_IMAGES = 16  # enough to see that a translation is right
_QUANTIZED_COMPARISON_IMAGES = 400  # enough to see a loss of a point or two


class Samples(NamedTuple):
    """Images at the model's size, with values from 0 to 255."""

    calibration: np.ndarray
    comparison: np.ndarray
    labels: np.ndarray | None  # of the comparison images, if they are test images
    description: str  # follows their count in the report, as in "16 test images"


def samples_for(model: StoredModel, folder: str | None, quantize: bool) -> Samples:
    """Takes the images from `folder`, or else from the model's own data. Without quantization, made-up ones will do."""
    if folder:
        return _sample(model.framing, open_pool(folder), None, quantize)
    try:
        pool, test = _own_images(model, quantize)
    except (UserError, OSError) as reason:
        if quantize:
            advice = "--quantize is calibrated on your images. Name a folder of them as --images."
            raise UserError(f"{advice} {reason}") from reason
        images = _made_up_images(model.framing)
        return Samples(images[:0], images, None, "made-up images")
    return _sample(model.framing, pool, test, quantize)


def as_inputs(pixels: np.ndarray, framing: Framing) -> np.ndarray:
    """Converts samples to what an export takes: uint8, or floats in the user's own units."""
    if framing.levels is None:
        return pixels.astype(np.uint8)
    black, white = framing.levels
    return (black + pixels * ((white - black) / 255)).astype(np.float32)


def _sample(framing: Framing, pool: Collection, test: Collection | None, quantize: bool) -> Samples:
    """Calibrates on up to half of the pool. Compares on the test images, or else on the rest of the pool."""
    rows = np.random.RandomState(0).permutation(len(pool))
    num_calibration = min(_CALIBRATION_IMAGES, (len(rows) + 1) // 2) if quantize else 0
    calibration = pool.decoded(framing, rows[:num_calibration], DamageCount(pool.origin, num_calibration + 1))

    if test is not None:
        rows = np.random.RandomState(0).permutation(len(test))
    elif len(rows) > 1:
        rows = rows[num_calibration:]
    rows = rows[: _QUANTIZED_COMPARISON_IMAGES if quantize else _COMPARISON_IMAGES]
    source = pool if test is None else test
    comparison = source.decoded(framing, rows, DamageCount(source.origin, len(rows) + 1))

    if not len(comparison) or (quantize and not len(calibration)):
        raise UserError(f"Too few images of {pool.origin} could be read.")
    if test is None:
        return Samples(calibration.pixels, comparison.pixels, None, "of your images")
    return Samples(calibration.pixels, comparison.pixels, comparison.labels, "test images")


def _own_images(model: StoredModel, quantize: bool) -> tuple[Collection, Collection | None]:
    """Returns the model's training and test images. A run's data may be large, so it is opened only to quantize."""
    if model.directory is None:
        raise UserError(f"{model.origin} names none.")
    run = RunDirectory(model.directory)
    record = run.read_record()
    if "fit" not in record:
        if not quantize:
            raise UserError("A run's data is not needed.")
        return open_roles(settings_of_record(record, run.config).data, record=record).labeled[0], None
    table = list_own_images(str(run.path)).with_classes(model.classes)
    pool = table.rows(Role.LABELED, Role.UNLABELED)
    test = table.rows(Role.TEST)
    if not len(pool):
        raise UserError(f"{model.origin} was made from arrays.")
    return table.take(pool), table.take(test) if len(test) else None


def _made_up_images(framing: Framing) -> np.ndarray:
    """Returns smooth random images. A network may give the same answer for all white noise."""
    coarse = np.random.RandomState(0).randint(0, 256, (_COMPARISON_IMAGES, framing.channels, 5, 5), np.uint8)
    size = (framing.size, framing.size)
    planes = [[Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC) for plane in image] for image in coarse]
    return np.moveaxis(np.array(planes), 1, -1)
