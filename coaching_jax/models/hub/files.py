"""A model's files, from the hub or from a folder."""

import contextlib
from pathlib import Path

import numpy as np

from coaching_jax.support.errors import UserError

# The defaults of `fit` and of the presets, as they were tested.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "timm/mobilenetv3_small_100.lamb_in1k": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
}


def read_tensors(repo: str, prefix: str = "") -> dict[str, np.ndarray]:
    """Those whose names start with `prefix`, by the rest of their names."""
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
            # Some mirrors serve the main branch alone. Their plain refusal, like being offline, raises the second.
            with contextlib.suppress(errors.HfHubHTTPError, errors.LocalEntryNotFoundError):
                return Path(hf_hub_download(repo, name, revision=REVISIONS[repo]))
        return Path(hf_hub_download(repo, name))
    except Exception as error:
        refusals = errors.HFValidationError | errors.RepositoryNotFoundError | errors.RemoteEntryNotFoundError
        raise (UserError if isinstance(error, refusals) else ConnectionError)(  # an outage is worth another try
            f"Could not get {name} of hf:{repo}: {str(error).strip().partition(chr(10))[0]} "
            "To use a copy on this machine, put its JSON files and model.safetensors in a "
            "folder, and give it as hf:/path/to/folder."
        ) from error
