"""Public weights from the Hugging Face hub, in transformers' or timm's layout, without PyTorch."""

import dataclasses
import hashlib

from coaching_jax.models.hub.convnets import read_convnet
from coaching_jax.models.hub.files import PublicModel, find_file
from coaching_jax.models.hub.transformers import read_dinov2, read_siglip
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json

_READERS = {"dinov2": read_dinov2, "siglip": read_siglip}


def load_public_model(repo: str) -> PublicModel:
    """Reads `repo`, which is a name on the hub or a local folder with a model's files."""
    config = read_json(find_file(repo, "config.json"))
    read = _READERS.get(config.get("model_type", ""), read_convnet)
    try:
        model = read(repo, config)
    except KeyError as missing:
        raise UserError(f"hf:{repo} is not laid out as transformers or timm do: it lacks {missing}.") from None
    with find_file(repo, "model.safetensors").open("rb") as file:
        return dataclasses.replace(model, sha256=hashlib.file_digest(file, "sha256").hexdigest())
