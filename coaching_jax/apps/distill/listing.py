"""A distillation's arguments, and the images that they name. This imports no JAX, so mistakes are refused at once."""

import dataclasses
from typing import Any

from coaching_jax.data.listing import Images, list_table, with_own_images
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike

_FEWEST_IMAGES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillArguments:
    """The arguments of `coaching_jax.distill`."""

    model: str
    images: Images
    workdir: PathLike
    minutes: float | None = None
    overrides: dict[str, Any]


def list_images(arguments: DistillArguments) -> tuple[Images, ImageTable]:
    """Returns the images that were named, with the teacher's own for each flag that was left out, and their table."""
    if arguments.minutes is not None and not 0 < arguments.minutes < float("inf"):
        raise UserError(f"--minutes must be above 0, not {arguments.minutes}.")
    if arguments.minutes and "steps" in arguments.overrides:
        raise UserError("--minutes chooses the steps. Leave out one of the two.")
    images = with_own_images(arguments.images, arguments.model)
    if images.labeled is None and images.unlabeled is None:
        raise UserError(f"{arguments.model} names no images of its own. Give the images to teach on as --unlabeled.")
    table = list_table(images, arguments.workdir)
    if len(table) < _FEWEST_IMAGES:
        raise UserError(f"A student needs {_FEWEST_IMAGES} images at least, and does well from several hundred.")
    return images, table
