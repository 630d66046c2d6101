"""A trained network with all that using it takes, and the two uses: to predict, and to start another network."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coaching_jax.data.collection import numbered
from coaching_jax.data.settings import Framing
from coaching_jax.errors import UserError
from coaching_jax.learner import Tree
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.models.hub import load_public_model
from coaching_jax.paths import absolute
from coaching_jax.training import checkpoints
from coaching_jax.training.model_file import encode_model, read_model
from coaching_jax.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

TEACHER, _HUB = ":teacher", "hf:"


@dataclasses.dataclass(frozen=True)
class StoredModel:
    origin: str
    arch: str
    classes: tuple[str, ...]
    framing: Framing
    weights: Tree
    dtype: str = "auto"
    run: RunDirectory | None = None
    sha256: str = ""  # of the file of weights, for a model from the hub

    def knows(self, classes: list[str]) -> bool:
        return set(classes) <= set(self.classes)

    def check_classifies(self) -> None:
        if not self.classes:
            raise UserError(f"{self.origin} is a backbone with no classes. `coaching fit` gives it some.")

    @property
    def width(self) -> int:
        """Of the features that the head reads."""
        return len(self.weights["params"]["head"]["kernel"])

    def logits(self, features: np.ndarray) -> np.ndarray:
        head = self.weights["params"]["head"]
        return features @ head["kernel"] + head["bias"]

    def encode(self) -> bytes:
        """As a safetensors file."""
        return encode_model(self.arch, self.classes, self.framing, self.weights)

    def network(self, dtype: Any = jnp.float32) -> tuple[Network, Tree]:
        """The network and its weights, once they are known to fit each other and the framing."""
        network = Network(make_backbone(self.arch, dtype), len(self.classes))
        if not self.classes:  # Flax cannot make a head with no columns
            return network, self.weights
        shapes = initial_weights.eval_shape(network, jax.random.key(0), self.framing.size, self.framing.channels)
        return network, checkpoints.fill(shapes, self.weights, self.origin)


def public_checksums(models: Iterable[StoredModel]) -> dict[str, str]:
    """For a run's record: a name on the hub can come to mean other weights."""
    return {model.origin: f"sha256:{model.sha256}" for model in models if model.sha256}


def absolute_model(model: str) -> str:
    """The name of a model, such that it means the same from any directory."""
    if model.startswith(_HUB):
        repo = model.removeprefix(_HUB)
        return _HUB + absolute(repo) if Path(absolute(repo)).is_dir() else model
    path = model.removesuffix(TEACHER)
    return absolute(path) + model[len(path) :]


def load_model(model: str) -> StoredModel:
    """`model` is a run for the student that it delivers, RUN:teacher for its latest teacher, a file, or hf:REPO."""
    if model.startswith(_HUB):
        public = load_public_model(absolute_model(model).removeprefix(_HUB))
        classes = numbered(len(public.weights["params"]["head"]["bias"]))
        framing = Framing(public.image_size, public.eval_crop)
        return StoredModel(model, public.arch, classes, framing, public.weights, sha256=public.sha256)
    run, role = RunDirectory.at(model.removesuffix(TEACHER)), "teacher" if model.endswith(TEACHER) else "student"
    if run.path.is_file():
        return StoredModel(model, *read_model(run.path))
    record = run.read_record()
    if "fit" in record:
        return _load_fit(model, run, record, role)
    if record["student"]["arch"] == "none":
        raise UserError(f"{run.path} holds heads without their backbone. The whole model is {run.path.parent}.")
    return load_checkpointed(run, role)


def _load_fit(model: str, run: RunDirectory, record: dict[str, Any], role: str) -> StoredModel:
    if not run.results.exists():
        raise UserError(f"The fit in {run.path} has not finished. Run the same command again.")
    if role == "teacher":
        raise UserError(f"A fit keeps no teacher that can be used alone. Its student is {run.path}.")
    return StoredModel(model, *read_model(run.model), record["dtype"], run)


def load_checkpointed(run: RunDirectory, role: str = "student") -> StoredModel:
    model, record = str(run.path) + TEACHER * (role == "teacher"), run.read_record()
    checkpoint = checkpoints.read_newest(run.checkpoints)
    if checkpoint is None:
        raise UserError(f"{run.path} has no checkpoint yet.")
    if checkpoint.step < record["steps"]:
        logger.warning("Using %s as it stood at step %d of %d.", run.path, checkpoint.step, record["steps"])
    if role == "student":
        weights = checkpoint.tree["delivered"]["weights"]
    elif teacher := checkpoint.tree["state"].get("teacher"):
        params = teacher.get("average", teacher["params"]) | teacher.get("frozen", {})
        weights = {"params": params, "constants": teacher["constants"], "batch_stats": teacher.get("batch_stats", {})}
    else:
        raise UserError(f"{run.path} has no teacher: its method is {record['method']['name']}.")
    data, split = record["data"], record["split"]
    framing = Framing(data["eval_size"] or data["image_size"], data["eval_crop"], split["channels"])
    return StoredModel(model, record[role]["arch"], tuple(split["classes"]), framing, weights, record["dtype"], run)


def warm_start(fresh: Tree, model: StoredModel, classes: list[str]) -> Tree:
    """`model`'s weights in place of `fresh` ones. The head stays fresh unless `model` knows all of `classes`."""
    column = {name: index for index, name in enumerate(model.classes)}
    if model.knows(classes):
        if len(classes) < len(model.classes):  # numbers name ImageNet's classes, but digits too
            logger.warning(
                "Keeping the last layer of %s for its classes named %s, ...", model.origin, ", ".join(classes[:3])
            )
        columns = [column[name] for name in classes]
        head = jax.tree.map(lambda array: array[..., columns], model.weights["params"]["head"])
    else:
        if model.classes:
            logger.warning("%s was trained on other classes, so its last layer starts afresh.", model.origin)
        head = fresh["params"]["head"]
    return checkpoints.fill(fresh, {**model.weights, "params": {**model.weights["params"], "head": head}}, model.origin)
