"""A trained model with everything needed to use it, and its file format.

The file is a safetensors file. Its tensors are the weights, and its metadata holds the rest.
"""

import dataclasses
import hashlib
import json
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from coaching_jax.core.learner import Tree
from coaching_jax.data.settings import Framing
from coaching_jax.inference.novelty import ReferenceFeatures
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import check_format
from coaching_jax.support.paths import PathLike, local_copy
from coaching_jax.support.trees import checksum, fill

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # version 1 has no reference features and fewer options for the framing, and is read the same way
_METADATA_KEY = "coaching_jax"
_REFERENCE_KEY = "familiar"


class DamagedModel(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class StoredModel:
    origin: str  # names the model in messages
    arch: str
    classes: tuple[str, ...]
    framing: Framing
    weights: Tree
    dtype: str = "auto"
    directory: epath.Path | None = None  # the run or the fit that it came from
    sha256: str = ""  # the checksum of the weights file, for a model from the hub
    reference_features: ReferenceFeatures | None = None  # only the model of a fit has them

    @classmethod
    def read(cls, origin: str, path: PathLike) -> "StoredModel":
        """Reads a file that `encode` wrote, and verifies its checksum."""
        try:
            with local_copy(path) as local, safetensors.safe_open(local, "numpy") as file:
                metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY) or "{}")
                arrays = {name: file.get_tensor(name) for name in file.keys()} if metadata else {}  # noqa: SIM118
        except (safetensors.SafetensorError, ValueError) as error:
            raise DamagedModel(f"{path} is not a whole safetensors file ({error}).") from error
        if not metadata:
            advice = "For public weights, give their folder as hf:DIR."
            raise UserError(f"{path} was not written by `coaching export`. {advice}")
        check_format(metadata, FORMAT_VERSION, path)
        if metadata.pop("sha256", None) != _digest(metadata, arrays):
            raise DamagedModel(f"{path} is damaged: its checksum does not match.")
        framing = Framing.of_stored(**metadata["framing"])
        weights = unflatten_dict(arrays, sep="/")
        reference = ReferenceFeatures(**weights.pop(_REFERENCE_KEY)) if _REFERENCE_KEY in weights else None
        return cls(origin, metadata["arch"], tuple(metadata["classes"]), framing, weights, reference_features=reference)

    def encode(self) -> bytes:
        """Returns the content of the model's file."""
        tree = dict(self.weights)
        if self.reference_features:
            tree[_REFERENCE_KEY] = dataclasses.asdict(self.reference_features)
        arrays = {name: np.ascontiguousarray(array) for name, array in flatten_dict(tree, sep="/").items()}
        metadata = {
            "format_version": FORMAT_VERSION,
            "arch": self.arch,
            "classes": self.classes,
            "framing": self.framing.to_stored(),
            "resizing": self.framing.in_words(),
        }
        metadata["sha256"] = _digest(metadata, arrays)
        return safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(metadata)})

    @property
    def width(self) -> int:
        """The number of features that the head reads."""
        return len(self.weights["params"]["head"]["kernel"])

    @property
    def embedding_width(self) -> int:
        """The number of features before any projection."""
        centre = self.weights["constants"].get("backbone", {}).get("centre")
        return self.width if centre is None else len(centre)

    def knows(self, classes: list[str]) -> bool:
        return set(classes) <= set(self.classes)

    def check_classifies(self) -> None:
        if not self.classes:
            raise UserError(f"{self.origin} is a backbone with no classes. `coaching fit` gives it some.")

    def with_logits_scaled(self, scale: float) -> "StoredModel":
        params = self.weights["params"]
        head = {name: np.float32(scale) * array for name, array in params["head"].items()}
        return dataclasses.replace(self, weights=self.weights | {"params": params | {"head": head}})

    def network(self, dtype: Any = jnp.float32) -> tuple[Network, Tree]:
        """Returns the network and its weights, after checking that their shapes agree."""
        network = Network(make_backbone(self.arch, dtype), len(self.classes))
        if not self.classes:  # a bare backbone has a head with no columns, which the network leaves out
            return network, self.weights
        shapes = initial_weights.eval_shape(network, jax.random.key(0), self.framing.size, self.framing.channels)
        return network, fill(shapes, self.weights, self.origin)

    def input_type(self) -> type[np.generic]:
        return np.uint8 if self.framing.levels is None else np.float32


def warm_start(fresh: Tree, model: StoredModel, classes: list[str]) -> Tree:
    """Returns `model`'s weights in place of `fresh` ones. The head stays fresh unless `model` has all `classes`."""
    if model.knows(classes):
        column_of = {name: column for column, name in enumerate(model.classes)}
        columns = [column_of[name] for name in classes]
        head = jax.tree.map(lambda array: array[..., columns], model.weights["params"]["head"])
    else:
        head = fresh["params"]["head"]
    params = {**model.weights["params"], "head": head}
    return fill(fresh, {**model.weights, "params": params}, model.origin)


def warn_of_other_classes(model: StoredModel, classes: list[str]) -> None:
    """Says what `warm_start` does with the head of a model whose classes are not these."""
    if not model.knows(classes):
        if model.classes:
            logger.warning("%s was trained on other classes, so its last layer starts afresh.", model.origin)
    elif len(classes) < len(model.classes):  # perhaps by accident: digits and ImageNet's classes are both numbered
        some = ", ".join(classes[:3])
        logger.warning("Keeping the last layer of %s for its classes named %s, ...", model.origin, some)


def _digest(metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(json.dumps(metadata).encode() + checksum(arrays).tobytes()).hexdigest()
