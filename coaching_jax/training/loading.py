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
from coaching_jax.support.model_names import ModelName
from coaching_jax.support.paths import absolute
from coaching_jax.support.trees import merged
from coaching_jax.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

_HUB = "hf:"
_WEIGHT_FIELDS = ("params", "average", "frozen", "constants", "batch_stats")  # of a Learner


def load_model(name: str) -> StoredModel:
    """`name` is RUN[@STEP|@last|@best][:teacher], a file, or hf:REPO. A bare RUN is the student that it delivers."""
    model = _open(name)
    check_trusted(without_suffixes(model.arch), name)
    return model


def absolute_model(name: str) -> str:
    """The name of a model, such that it means the same from any directory."""
    if name.startswith(_HUB):
        folder = absolute(name.removeprefix(_HUB))
        return _HUB + folder if Path(folder).is_dir() else name
    parsed = ModelName.parse(name)
    return absolute(parsed.path) + parsed.suffix


def hub_repo(name: str) -> str:
    """The repository or the absolute folder that hf:REPO or hf:FOLDER names."""
    return absolute_model(name).removeprefix(_HUB)


def public_checksums(models: Iterable[StoredModel]) -> dict[str, str]:
    """The checksums to record for models from the hub, where a name can come to mean other weights."""
    return {model.origin: f"sha256:{model.sha256}" for model in models if model.sha256}


def _open(name: str) -> StoredModel:
    if name.startswith(_HUB):
        return _from_hub(name)
    path, step, role = ModelName.parse(name)
    run = RunDirectory.at(path)
    record = {} if run.path.is_file() else run.read_record()
    if step and (not record or "fit" in record):
        raise UserError(f"{run.path} holds one finished model, and only a run has steps. Leave out @{step}.")
    if not record:
        return StoredModel.read(name, run.path)
    if "fit" in record:
        return _from_fit(name, run, record, role)
    if record["student"]["arch"] == "none":  # a fit of format 1 has such runs inside it
        raise UserError(f"{run.path} holds heads without their backbone. The whole model is {run.path.parent}.")
    return _from_checkpoint(name, run, record, step, role)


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


def _from_checkpoint(name: str, run: RunDirectory, record: dict[str, Any], step: str, role: str) -> StoredModel:
    weights = _read_weights(run, record, step, role)
    data = record["data"]
    split = record["split"]
    size = record[role].get("image_size") or data["eval_size"] or data["image_size"]
    is_whole = data.get("framing") == "whole"
    framing = Framing.of_stored(
        size, data["eval_crop"], split["channels"], split.get("levels"), is_whole, split.get("depth")
    )
    return StoredModel(name, record[role]["arch"], tuple(split["classes"]), framing, weights, record["dtype"], run.path)


def _read_weights(run: RunDirectory, record: dict[str, Any], step: str, role: str) -> Tree:
    """Reads one network, and leaves the rest of the checkpoint unread."""
    from coaching_jax.training import checkpoints  # Orbax is slow to import, and no other kind of model needs it

    if role == "student" and step == "best":
        return checkpoints.read_best(run.checkpoints)["weights"]
    is_selected = role == "student" and not step and record["select"] == "best"
    parts = ["delivered/"] if is_selected else [f"state/{role}/{field}/" for field in _WEIGHT_FIELDS]
    checkpoint = checkpoints.read(run.checkpoints, step or "last", only=("state/step", *parts))
    if step in ("", "last") and checkpoint.step < record["steps"]:
        logger.warning("Using %s as it stood at step %d of %d.", run.path, checkpoint.step, record["steps"])
    if is_selected:
        return checkpoint.tree["delivered"]["weights"]
    if role not in checkpoint.tree["state"]:
        raise UserError(f"{run.path} has no teacher: its method is {record['method']['name']}.")
    learner = checkpoint.tree["state"][role]
    return stored_weights(learner, "average" if "average" in learner else "params")


def stored_weights(learner: Tree, field: str = "params") -> Tree:
    """Returns the Flax variables of a learner in a checkpoint, with its "params" or their "average"."""
    params = merged(learner[field], learner.get("frozen", {}))
    return {"params": params, "constants": learner["constants"], "batch_stats": learner.get("batch_stats", {})}
