"""Opens what a user names as a MODEL: a run, its teacher, a fit, an exported file, or public weights."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from coaching_jax.core.learner import Tree
from coaching_jax.data.collection import numbered
from coaching_jax.data.settings import Framing
from coaching_jax.inference.stored_model import DamagedModel, StoredModel
from coaching_jax.models import without_suffixes
from coaching_jax.models.hub import load_public_model
from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import check_trusted
from coaching_jax.support.paths import absolute
from coaching_jax.support.trees import merged
from coaching_jax.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

TEACHER = ":teacher"
_HUB = "hf:"


def load_model(name: str) -> StoredModel:
    """`name` is a run for the student that it delivers, RUN:teacher for its latest teacher, a file, or hf:REPO."""
    model = _open(name)
    check_trusted(without_suffixes(model.arch), name)
    return model


def absolute_model(name: str) -> str:
    """The name of a model, such that it means the same from any directory."""
    if name.startswith(_HUB):
        folder = absolute(name.removeprefix(_HUB))
        return _HUB + folder if Path(folder).is_dir() else name
    path = name.removesuffix(TEACHER)
    return absolute(path) + name[len(path) :]


def hub_repo(name: str) -> str:
    """The repository or the absolute folder that hf:REPO or hf:FOLDER names."""
    return absolute_model(name).removeprefix(_HUB)


def public_checksums(models: Iterable[StoredModel]) -> dict[str, str]:
    """The checksums to record for models from the hub, where a name can come to mean other weights."""
    return {model.origin: f"sha256:{model.sha256}" for model in models if model.sha256}


def _open(name: str) -> StoredModel:
    if name.startswith(_HUB):
        return _from_hub(name)
    run = RunDirectory.at(name.removesuffix(TEACHER))
    role = "teacher" if name.endswith(TEACHER) else "student"
    if run.path.is_file():
        return StoredModel.read(name, run.path)
    record = run.read_record()
    if "fit" in record:
        return _from_fit(name, run, record, role)
    if record["student"]["arch"] == "none":  # a fit of format 1 has such runs inside it
        raise UserError(f"{run.path} holds heads without their backbone. The whole model is {run.path.parent}.")
    return _from_checkpoint(name, run, record, role)


def _from_hub(name: str) -> StoredModel:
    public = load_public_model(hub_repo(name))
    classes = numbered(len(public.weights["params"]["head"]["bias"]))
    framing = Framing(public.image_size, public.eval_crop)
    return StoredModel(name, public.arch, classes, framing, public.weights, sha256=public.sha256)


def _from_fit(name: str, run: RunDirectory, record: dict[str, Any], role: str) -> StoredModel:
    if not run.results.exists():
        raise UserError(f"The fit in {run.path} has not finished. Run the same command again.")
    if role == "teacher":
        raise UserError(f"A fit keeps no teacher that can be used alone. Its student is {run.path}.")
    try:
        return dataclasses.replace(StoredModel.read(name, run.model), dtype=record["dtype"], directory=run.path)
    except (DamagedModel, FileNotFoundError) as error:
        raise UserError(
            f"The model of this fit is damaged. {error}\nTo make it again, run the same `coaching fit` with a new "
            "--workdir. Features that are cached will be used again."
        ) from error


def _from_checkpoint(name: str, run: RunDirectory, record: dict[str, Any], role: str) -> StoredModel:
    from coaching_jax.training import checkpoints  # Orbax is slow to import, and no other kind of model needs it

    checkpoint = checkpoints.read_newest(run.checkpoints)
    if checkpoint is None:
        raise UserError(f"{run.path} has no checkpoint yet.")
    if checkpoint.step < record["steps"]:
        logger.warning("Using %s as it stood at step %d of %d.", run.path, checkpoint.step, record["steps"])
    if role == "student":
        weights = checkpoint.tree["delivered"]["weights"]
    elif "teacher" in checkpoint.tree["state"]:
        weights = _weights_of(checkpoint.tree["state"]["teacher"])
    else:
        raise UserError(f"{run.path} has no teacher: its method is {record['method']['name']}.")

    data = record["data"]
    split = record["split"]
    size = record[role].get("image_size") or data["eval_size"] or data["image_size"]
    is_whole = data.get("framing") == "whole"
    framing = Framing.of_stored(
        size, data["eval_crop"], split["channels"], split.get("levels"), is_whole, split.get("depth")
    )
    return StoredModel(name, record[role]["arch"], tuple(split["classes"]), framing, weights, record["dtype"], run.path)


def _weights_of(learner: Tree) -> Tree:
    params = merged(learner.get("average", learner["params"]), learner.get("frozen", {}))
    return {"params": params, "constants": learner["constants"], "batch_stats": learner.get("batch_stats", {})}
