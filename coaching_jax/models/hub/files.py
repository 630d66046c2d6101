"""Finds a public model's files, on the hub or in a local folder, and turns their tensors into Flax variables."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from coaching_jax.support.errors import UserError

Tensors = dict[str, np.ndarray]

# The tested revisions of the models that `fit` and the presets use by default.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
}


@dataclasses.dataclass(frozen=True)
class PublicModel:
    arch: str
    image_size: int
    eval_crop: float
    weights: Any
    sha256: str = ""


def as_weights(arrays: Tensors, num_features: int, mean: list[float], std: list[float]) -> Any:
    """Returns the variables of a `Network`. If `arrays` holds no head, it gets one with no classes."""
    empty_head = {"params/head/kernel": np.zeros((num_features, 0)), "params/head/bias": np.zeros(0)}
    constants = {"constants/pixel_mean": np.array(mean), "constants/pixel_std": np.array(std)}
    return as_tree((arrays if "params/head/bias" in arrays else arrays | empty_head) | constants)


def as_tree(arrays: Tensors) -> Any:
    return unflatten_dict({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}, sep="/")


def read_tensors(repo: str, prefix: str = "") -> Tensors:
    """Returns the tensors whose names start with `prefix`, with that prefix removed."""
    import safetensors

    file = find_file(repo, "model.safetensors")
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            names = [name for name in stored.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): stored.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged ({error}). Download it again.") from error


def find_file(repo: str, name: str) -> Path:
    if Path(repo).is_dir():
        return Path(repo, name)
    from huggingface_hub import errors, hf_hub_download

    try:
        if repo in REVISIONS:
            # Some mirrors serve only the main branch, so fall back on that. Offline, the cache may hold it.
            with contextlib.suppress(errors.HfHubHTTPError, errors.LocalEntryNotFoundError):
                return Path(hf_hub_download(repo, name, revision=REVISIONS[repo]))
        return Path(hf_hub_download(repo, name))
    except Exception as error:
        refusals = errors.HFValidationError | errors.RepositoryNotFoundError | errors.RemoteEntryNotFoundError
        kind = UserError if isinstance(error, refusals) else ConnectionError  # an outage is worth another try
        reason = str(error).strip().partition("\n")[0]
        raise kind(
            f"Could not get {name} of hf:{repo}: {reason} To use a copy on this machine, put its JSON files and "
            "model.safetensors in a folder, and give it as hf:/path/to/folder."
        ) from error
