"""The images of a distillation. Like a fit's listing, this imports no JAX."""

import dataclasses
from typing import Any

from coaching_jax.apps.fit import listing
from coaching_jax.apps.fit.own_images import with_own_images
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike

_FEWEST_IMAGES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Asked:
    """As `coaching_jax.distill` takes them."""

    model: str
    images: listing.Images
    workdir: PathLike
    minutes: float | None = None
    overrides: dict[str, Any]


def list_images(asked: Asked) -> tuple[listing.Images, ImageTable]:
    """Those that were named, and for each kind that was not, the teacher's own."""
    if asked.minutes is not None and not 0 < asked.minutes < float("inf"):
        raise UserError(f"--minutes must be above 0, not {asked.minutes}.")
    if asked.minutes and "steps" in asked.overrides:
        raise UserError("--minutes chooses the steps. Leave out one of the two.")
    images = with_own_images(asked.images, asked.model)
    if images.labeled is None and images.unlabeled is None:
        raise UserError(f"{asked.model} names no images of its own. Give the images to teach on as --unlabeled.")
    table = listing.list_table(images, asked.workdir)
    if len(table) < _FEWEST_IMAGES:
        raise UserError(f"A student needs {_FEWEST_IMAGES} images at least, and does well from several hundred.")
    return images, table
