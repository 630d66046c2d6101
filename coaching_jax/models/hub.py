"""Public ImageNet weights from the Hugging Face hub, in transformers' or timm's layout, without PyTorch."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from coaching_jax.errors import UserError
from coaching_jax.json_files import read_json

_TRANSFORMERS_ARCHS = {("basic", 2, 2, 2, 2): "resnet18", ("bottleneck", 3, 4, 6, 3): "resnet50"}
# The ends of PyTorch's names, for BatchNorm.
_NORM = {"weight": "params/{}/scale", "bias": "params/{}/bias", "running_mean": "batch_stats/{}/mean"}
_NORM["running_var"] = "batch_stats/{}/var"


@dataclasses.dataclass(frozen=True)
class PublicModel:
    arch: str
    image_size: int
    eval_crop: float
    weights: Any


def load_public_model(repo: str) -> PublicModel:
    """`repo` is a name on the hub, or a local folder with its files."""
    from safetensors.numpy import load_file

    config = read_json(_file(repo, "config.json"))
    if config.get("model_type") == "resnet" and not config.get("downsample_in_bottleneck"):
        arch = _TRANSFORMERS_ARCHS.get((config["layer_type"], *config["depths"]), "")
        inputs = read_json(_file(repo, "preprocessor_config.json"))
        size = inputs["size"] if isinstance(inputs["size"], int) else inputs["size"]["shortest_edge"]
        mean, std = inputs["image_mean"], inputs["image_std"]
    elif (arch := config.get("architecture", "")) in _TRANSFORMERS_ARCHS.values():
        inputs = config["pretrained_cfg"]
        size, mean, std = inputs["input_size"][-1], inputs["mean"], inputs["std"]
    if arch not in _TRANSFORMERS_ARCHS.values():
        raise UserError(
            f"hf:{repo} is not a ResNet-18 or ResNet-50 of transformers or timm, and only those can be read."
        )
    arrays = {"constants/pixel_mean": np.array(mean), "constants/pixel_std": np.array(std)}
    for name, array in load_file(_file(repo, "model.safetensors")).items():
        module, _, kind = name.rpartition(".")
        ours = _our_module(module, repo)
        if ours == "head":
            arrays[f"params/head/{'kernel' if kind == 'weight' else kind}"] = array.T
        elif array.ndim == 4:
            arrays[f"params/{ours}/kernel"] = array.transpose(2, 3, 1, 0)
        elif kind in _NORM:
            arrays[_NORM[kind].format(ours)] = array
    weights = unflatten_dict({name: array.astype(np.float32) for name, array in arrays.items()}, sep="/")
    return PublicModel(arch, size, inputs.get("crop_pct", 0.875), weights)


def _our_module(theirs: str, repo: str) -> str:
    is_norm = bool(re.search(r"(normalization|bn\d|downsample\.1)$", theirs))
    if theirs in ("fc", "classifier.1"):
        return "head"
    if theirs in ("conv1", "bn1") or theirs.startswith("resnet.embedder."):
        return "backbone/stem_norm" if is_norm else "backbone/stem"
    if match := re.fullmatch(r"resnet\.encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)\.\w+", theirs):
        stage, layer = int(match[1]), match[3] and int(match[3]) + 1  # transformers counts both from 0
    elif match := re.fullmatch(r"layer(\d)\.(\d+)\.(?:(?:conv|bn)(\d)|downsample\.\d)", theirs):
        stage, layer = int(match[1]) - 1, match[3]
    else:
        raise UserError(f"hf:{repo} has a layer that a plain ResNet does not: {theirs}.")
    part = f"{'norm' if is_norm else 'conv'}{layer}" if layer else "shortcut_norm" if is_norm else "shortcut"
    return f"backbone/stage{stage}_block{match[2]}/{part}"


def _file(repo: str, name: str) -> Path:
    if Path(repo).is_dir():
        return Path(repo, name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # a bad name, the network, or the hub's refusal
        raise UserError(
            f"Could not get {name} of hf:{repo}: {str(error).strip().partition(chr(10))[0]} "
            "To use a copy on this machine, give its folder: hf:/path/to/folder."
        ) from error
