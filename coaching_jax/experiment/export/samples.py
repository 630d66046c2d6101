"""Images for an export: to calibrate its quantisation, and to compare it with the model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from coaching_jax.data import locate, sources
from coaching_jax.data.collection import Collection, DamageCount, Decoded
from coaching_jax.data.settings import Framing
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError
from coaching_jax.training.run_directory import RunDirectory

_CALIBRATING = 128
_COMPARED = 16  # to see that a translation is right
_COMPARED_WHEN_QUANTISED = 400  # to see a loss of a point or two

ListFit = Callable[[str], ImageTable]  # from a fit's directory to the images that it was made from


class Samples(NamedTuple):
    """Framed, with white at 255."""

    calibrating: np.ndarray
    compared: np.ndarray
    labels: np.ndarray | None  # of those that are compared, if they are test images
    origin: str  # in words, to follow their count


def samples_for(model: StoredModel, folder: str | None, quantises: bool, list_fit: ListFit) -> Samples:
    """From `folder`, or else the model's own. Without quantising, made-up ones will do."""
    try:
        pool, test = (locate.open_unlabeled(folder), None) if folder else _own_images(model, quantises, list_fit)
    except (UserError, OSError) as reason:
        if folder:
            raise
        if quantises:
            raise UserError(
                f"--quantize is calibrated on your images. Name a folder of them as --images. {reason}"
            ) from reason
        made_up = _made_up(model.framing)
        return Samples(made_up[:0], made_up, None, "made-up images")
    count = _COMPARED_WHEN_QUANTISED if quantises else _COMPARED
    rows = np.random.RandomState(0).permutation(len(pool))
    calibrating = rows[: min(_CALIBRATING, (len(rows) + 1) // 2) * quantises]
    others = rows[len(calibrating) :] if len(rows) > 1 else rows
    if test is not None:
        others = np.random.RandomState(0).permutation(len(test))

    def framed(collection: Collection, rows: np.ndarray) -> Decoded:
        return collection.decoded(model.framing, rows, DamageCount(collection.origin, len(rows) + 1))

    compared = framed(pool if test is None else test, others[:count])
    labels = None if test is None else compared.labels
    samples = Samples(
        framed(pool, calibrating).pixels, compared.pixels, labels, "of your images" if test is None else "test images"
    )
    if not len(samples.compared) or (quantises and not len(samples.calibrating)):
        raise UserError(f"Too few images of {pool.origin} could be read.")
    return samples


def _own_images(model: StoredModel, quantises: bool, list_fit: ListFit) -> tuple[Collection, Collection | None]:
    """To learn from, and to test on. A run's data may be large or far away, so it is opened only if it is needed."""
    if model.directory is None:
        raise UserError(f"{model.origin} names none.")
    run = RunDirectory(model.directory)
    record = run.read_record()
    if "fit" not in record:
        if not quantises:
            raise UserError("A run's data is not needed.")
        return sources.open_collections(settings_of_record(record, run.config).data)[0], None
    table = list_fit(str(run.path)).with_classes(model.classes)
    pool, test = table.rows(Role.LABELED, Role.UNLABELED), table.rows(Role.TEST)
    if not len(pool):
        raise UserError(f"{model.origin} was made from arrays.")
    return table.take(pool), table.take(test) if len(test) else None


def _made_up(framing: Framing) -> np.ndarray:
    """Smooth, since a network may answer all noise alike."""
    coarse = np.random.RandomState(0).randint(0, 256, (_COMPARED, framing.channels, 5, 5), np.uint8)
    size = (framing.size, framing.size)
    planes = [[Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC) for plane in image] for image in coarse]
    return np.moveaxis(np.array(planes), 1, -1)
