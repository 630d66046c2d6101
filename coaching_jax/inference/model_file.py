"""A model as one safetensors file: its weights, and in the metadata all else that using it takes."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from coaching_jax.core.learner import Tree
from coaching_jax.data.settings import Framing
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import check_format
from coaching_jax.support.paths import PathLike, local_copy
from coaching_jax.support.trees import checksum

FORMAT_VERSION = 1
_KEY = "coaching_jax"


def encode_model(arch: str, classes: tuple[str, ...], framing: Framing, weights: Tree) -> bytes:
    arrays = {name: np.ascontiguousarray(array) for name, array in flatten_dict(weights, sep="/").items()}
    framed = {name: value for name, value in dataclasses.asdict(framing).items() if value is not None}
    about = {"format_version": FORMAT_VERSION, "arch": arch, "classes": classes, "framing": framed}
    about["resizing"] = framing.in_words()
    return safetensors.numpy.save(arrays, {_KEY: json.dumps({**about, "sha256": _digest(about, arrays)})})


def read_model(path: PathLike) -> tuple[str, tuple[str, ...], Framing, Tree]:
    """What `encode_model` took."""
    try:
        with local_copy(path) as local, safetensors.safe_open(local, "numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
            about = json.loads(text) if text else None
            arrays = {name: file.get_tensor(name) for name in file.keys()} if about else {}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}).") from error
    if not about:
        raise UserError(
            f"{path} was not written by `coaching export`. For public weights, give their folder as hf:DIR."
        )
    check_format(about, FORMAT_VERSION, path)
    if about.pop("sha256", None) != _digest(about, arrays):
        raise UserError(f"{path} is damaged: its checksum does not match.")
    framing = Framing.of_stored(**about["framing"])
    return about["arch"], tuple(about["classes"]), framing, unflatten_dict(arrays, sep="/")


def _digest(about: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(json.dumps(about).encode() + checksum(arrays).tobytes()).hexdigest()
