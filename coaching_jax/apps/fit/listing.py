"""A fit's arguments, and the images and classes that they name. This imports no JAX, so mistakes show at once."""

import dataclasses
from typing import Any

import numpy as np

from coaching_jax.apps.fit.classes import Classes, read_classes, texts_of
from coaching_jax.apps.fit.inheriting import Lineage, list_with_parent
from coaching_jax.apps.fit.parent import Parent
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
    siglip: str | None = None
    start_from: PathLike | None = None
    workdir: PathLike
    overrides: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Listed:
    images: Images  # as they were given, with the parent's columns unless others were
    table: ImageTable
    quality: str
    siglip: str
    texts: list[str]  # for the text tower, one for each class. Empty if it has nothing to read
    lineage: Lineage | None = None


def list_inputs(arguments: FitArguments) -> Listed:
    if arguments.start_from is not None:
        has_test = arguments.images.test is not None
        return _list_with_parent(arguments, Parent.open(arguments.start_from, arguments.workdir, has_test))
    if arguments.images.labeled is None and arguments.classes is None:
        raise UserError("A fit needs --labeled images, or the names of the --classes, or both.")
    quality = _quality(arguments, default="fast")
    descriptions = _descriptions(arguments)
    table = list_table(arguments.images, arguments.workdir, list(descriptions), needs_two_classes=True)
    return Listed(arguments.images, table, quality, arguments.siglip or SIGLIP, _texts(table, quality, descriptions))


def _list_with_parent(arguments: FitArguments, parent: Parent) -> Listed:
    quality = _quality(arguments, default=parent.quality)
    descriptions = _descriptions(arguments)
    images = arguments.images
    if not any(images.columns):
        images = dataclasses.replace(images, columns=parent.columns)
    table, lineage = list_with_parent(parent, images, arguments.workdir, list(descriptions))
    texts = _texts(table, quality, parent.descriptions | {name: text for name, text in descriptions.items() if text})
    return Listed(images, table, quality, arguments.siglip or parent.siglip or SIGLIP, texts, lineage)


def _quality(arguments: FitArguments, default: str) -> str:
    if arguments.quality not in (None, *QUALITIES):
        raise unknown("quality", str(arguments.quality), QUALITIES)
    needs_best = arguments.classes is not None or arguments.siglip not in (None, SIGLIP)
    if needs_best and arguments.quality == "fast":
        raise UserError("Only --quality=best has SigLIP, which reads the --classes. Leave out one of the two flags.")
    return arguments.quality or ("best" if needs_best else default)


def _descriptions(arguments: FitArguments) -> dict[str, str]:
    return {} if arguments.classes is None else read_classes(arguments.classes)


def _texts(table: ImageTable, quality: str, descriptions: dict[str, str]) -> list[str]:
    texts = texts_of(table.classes, descriptions) if quality == "best" else []
    _check_classes_without_labels(table, texts)
    return texts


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
