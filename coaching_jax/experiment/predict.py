"""`coaching predict`: writes a CSV row for each image, as soon as it is predicted."""

import collections
import csv
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
from scipy.special import softmax

from coaching_jax.data import folders
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.spreadsheet import as_kept_text, as_path, as_text
from coaching_jax.data.table import ImageTable
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.novelty import novelty_cells
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links
from coaching_jax.training.loading import load_model

logger = logging.getLogger(__name__)


class _SkippingTable(ImageTable):
    def read(self, indices: Sequence[int]) -> list[bytes]:
        """Treats a file that is locked or has been deleted as damaged, so that it does not stop the rest."""
        contents = []
        for index in indices:
            try:
                contents += super().read([index])
            except (FileNotFoundError, PermissionError) as error:
                logger.warning("%s", error)
                contents.append(b"")
        return contents


def predict(model_name: str, paths: Sequence[str], top: int, unknown: bool, review: bool, output: TextIO) -> None:
    """With `review`, the output is a label file whose rows are all still to be reviewed."""
    images = _list_images(paths)
    prepare_process()
    model = load_model(model_name)
    model.check_classifies()
    if unknown and model.reference_features is None:
        raise UserError(
            f"--unknown cannot be used with {model_name}: it needs the sample of training images that a new fit keeps. "
            "A distilled student has none, since its features would miss most out-of-distribution images. "
            "Use its teacher."
        )
    reference = model.reference_features if unknown or review else None
    names = [as_kept_text(name) if review else as_text(name) for name in model.classes]
    top = min(top, len(names))
    damage = DamageCount("the images", len(images), stops=False)
    framed = images.framed(model.framing, np.arange(len(images)), damage)
    writer = csv.writer(output, lineterminator="\n")
    for count, (index, outputs) in enumerate(Inference(model).stream(framed)):
        if count == 0:  # not earlier, so that stdout stays empty if no image can be read
            writer.writerow(_header(top, review, has_novelty=reference is not None))
        probabilities = softmax(outputs.logits, axis=-1)
        cells = [_path_cell(images.name(index), review)]
        for label in np.argsort(-probabilities, kind="stable")[:top]:
            cells += [names[label], f"{probabilities[label]:.4f}"]
        if review:
            cells += ["no", names[probabilities.argmax()]]
        if reference:
            cells += novelty_cells(reference.novelty(outputs.embeddings[None]).item())
        writer.writerow(cells)
    if len(damage.reasons) == len(set(images.paths)):
        raise UserError("No image could be read.")
    if damage.reasons:
        logger.warning("%d of %d images were passed over.", len(damage.reasons), len(images))


def _header(top: int, review: bool, has_novelty: bool) -> list[str]:
    header = ["path", "label", "confidence"]
    for rank in range(2, top + 1):
        header += [f"label_{rank}", f"confidence_{rank}"]
    if review:
        header += ["reviewed", "suggested"]
    return [*header, "novelty", "unknown"] if has_novelty else header


def _path_cell(path: str, review: bool) -> str:
    if review:  # a label file's paths are relative to its folder, and this one may be saved in any
        return past_links(path).encode(errors="backslashreplace").decode()
    return as_path(os.fsencode(path).decode(errors="backslashreplace"))


def _list_images(paths: Sequence[str]) -> ImageTable:
    names: list[str] = []
    skipped = collections.Counter[str]()
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if path.is_dir():
            names += [str(path / inside) for inside in folders.walk_images(path, skipped)]
        else:
            names.append(str(path))
    if skipped:
        logger.info("Skipped: %s.", ", ".join(f"{count:,} ({reason})" for reason, count in skipped.items()))
    if not names:
        raise UserError(f"No images in {', '.join(paths)}.")
    return _SkippingTable.of_paths("the images", names)
