"""A fit's arguments, and the images and classes that they name. This imports no JAX, so mistakes show at once."""

import dataclasses
from typing import Any

import numpy as np

from coaching_jax.apps.fit.classes import Classes, read_classes, texts_of
from coaching_jax.data.listing import Images, list_table
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.paths import PathLike

QUALITIES = ("fast", "best")
SIGLIP = "hf:google/siglip-base-patch16-224"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitArguments:
    """The arguments of `coaching_jax.fit`."""

    images: Images
    classes: Classes | None = None
    quality: str | None = None
    siglip: str = SIGLIP
    workdir: PathLike
    overrides: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Listed:
    table: ImageTable
    quality: str
    texts: list[str]  # for the text tower, one for each class. Empty if it has nothing to read


def list_inputs(arguments: FitArguments) -> Listed:
    quality = _quality(arguments)
    descriptions = {} if arguments.classes is None else read_classes(arguments.classes)
    table = list_table(arguments.images, arguments.workdir, list(descriptions), needs_two_classes=True)
    texts = texts_of(table.classes, descriptions) if quality == "best" else []
    _check_classes_without_labels(table, texts)
    return Listed(table, quality, texts)


def _quality(arguments: FitArguments) -> str:
    if arguments.images.labeled is None and arguments.classes is None:
        raise UserError("A fit needs --labeled images, or the names of the --classes, or both.")
    if arguments.quality not in (None, *QUALITIES):
        raise unknown("quality", str(arguments.quality), QUALITIES)
    needs_best = arguments.classes is not None or arguments.siglip != SIGLIP
    if needs_best and arguments.quality == "fast":
        raise UserError("Only --quality=best has SigLIP, which reads the --classes. Leave out one of the two flags.")
    return arguments.quality or ("best" if needs_best else "fast")


def _check_classes_without_labels(table: ImageTable, texts: list[str]) -> None:
    lacking = np.setdiff1d(np.arange(len(table.classes)), table.labels[table.rows(Role.LABELED)])
    if len(table.classes) < 2:
        raise UserError("--classes needs two names or more, such as --classes=glass,paper.")
    if len(lacking) and not texts:
        raise UserError(
            f"The class {table.classes[lacking[0]]!r} has no label, and the classes' names do not tell them apart in "
            "words. Give --classes a file with the columns label and description."
        )
    if len(lacking) > len(table.rows(Role.UNLABELED)):
        raise UserError("A class with no label is learned from the --unlabeled images, and there are too few of those.")
