"""The images that a fit was made from, as its directory names them. This imports no JAX."""

import dataclasses
from pathlib import Path
from typing import Any

from etils import epath

from coaching_jax.apps.fit.listing import Images, list_table
from coaching_jax.data.label_formats import Columns
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json
from coaching_jax.support.paths import absolute


def list_own_images(fit: str) -> ImageTable:
    return list_table(with_own_images(Images(), fit), quietly=True)


def with_own_images(images: Images, model: str) -> Images:
    """Each kind that `images` leaves out is the fit's own. Any other model has none, and nor has a fit of arrays."""
    file = epath.Path(absolute(model)) / "config.json"
    record = read_json(file) if not model.startswith("hf:") and file.parent.is_dir() and file.exists() else {}
    if "fit" not in record:
        return images
    data = record["data"]
    own = {"labeled": record["fit"].get("labeled"), "unlabeled": data["unlabeled"], "test": data["test"]}
    taken: dict[str, Any] = {
        name: path for name, path in own.items() if getattr(images, name) is None and path not in (None, "", "none")
    }
    for name, path in taken.items():
        if not Path(path).exists():
            raise UserError(f"{model} was made with --{name}={path}, which is gone. Say where those images are now.")
    if not any(images.columns) and taken.keys() & {"labeled", "test"}:
        taken["columns"] = Columns(data.get("path_column", ""), data.get("label_column", ""))
    return dataclasses.replace(images, **taken)
