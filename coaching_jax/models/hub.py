"""Public weights from the Hugging Face hub, in transformers' or timm's layout, without PyTorch."""

import contextlib
import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from coaching_jax.models import dinov2
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json

# The defaults of `fit` and of the presets, as they were tested.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
}
_TRANSFORMERS_ARCHS = {("basic", 2, 2, 2, 2): "resnet18", ("bottleneck", 3, 4, 6, 3): "resnet50"}
_RESNET_WIDTHS = {"resnet18": 512, "resnet50": 2048}
# The ends of PyTorch's names, for BatchNorm.
_NORM = {
    "weight": "params/{}/scale",
    "bias": "params/{}/bias",
    "running_mean": "batch_stats/{}/mean",
    "running_var": "batch_stats/{}/var",
}
_DINOV2_LAYERS = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "output": "attention.output.dense",
    "expand": "mlp.fc1",
    "contract": "mlp.fc2",
}


@dataclasses.dataclass(frozen=True)
class PublicModel:
    arch: str
    image_size: int
    eval_crop: float
    weights: Any
    sha256: str = ""


def load_public_model(repo: str) -> PublicModel:
    """`repo` is a name on the hub, or a local folder with its files."""
    config = read_json(_file(repo, "config.json"))
    try:
        model = _dinov2(repo, config) if config.get("model_type") == "dinov2" else _resnet(repo, config)
    except KeyError as missing:
        raise UserError(f"hf:{repo} is not laid out as transformers or timm do: it lacks {missing}.") from None
    with _file(repo, "model.safetensors").open("rb") as file:
        return dataclasses.replace(model, sha256=hashlib.file_digest(file, "sha256").hexdigest())


def _resnet(repo: str, config: dict[str, Any]) -> PublicModel:
    arch = config.get("architecture", "")  # timm's
    if config.get("model_type") == "resnet" and not config.get("downsample_in_bottleneck"):
        arch = _TRANSFORMERS_ARCHS.get((config["layer_type"], *config["depths"]), "")
        inputs = read_json(_file(repo, "preprocessor_config.json"))
        size = inputs["size"] if isinstance(inputs["size"], int) else inputs["size"]["shortest_edge"]
        mean = inputs["image_mean"]
        std = inputs["image_std"]
    elif arch in _TRANSFORMERS_ARCHS.values():
        inputs = config["pretrained_cfg"]
        size = inputs["input_size"][-1]
        mean = inputs["mean"]
        std = inputs["std"]
    if arch not in _TRANSFORMERS_ARCHS.values():
        raise UserError(f"hf:{repo} is not a ResNet-18, a ResNet-50 or a DINOv2, and only those can be read.")
    arrays: dict[str, np.ndarray] = {}
    for name, array in _tensors(repo).items():
        module, _, kind = name.rpartition(".")
        ours = _our_module(module, repo)
        if ours == "head":
            arrays[f"params/head/{'kernel' if kind == 'weight' else kind}"] = array.T
        elif array.ndim == 4:
            arrays[f"params/{ours}/kernel"] = array.transpose(2, 3, 1, 0)
        elif kind in _NORM:
            arrays[_NORM[kind].format(ours)] = array
    if "params/head/bias" not in arrays:  # a backbone alone
        arrays |= _no_classes(_RESNET_WIDTHS[arch])
    return PublicModel(arch, size, inputs.get("crop_pct", 0.875), _weights(arrays, mean, std))


def _dinov2(repo: str, config: dict[str, Any]) -> PublicModel:
    depth = config["num_hidden_layers"]
    width = config["hidden_size"]
    expected = {"patch_size": dinov2.PATCH, "image_size": dinov2.PATCH * dinov2.STORED_GRID, "use_swiglu_ffn": False}
    for key, value in {**expected, "num_attention_heads": width // dinov2.HEAD_SIZE}.items():
        if config[key] != value:
            raise UserError(f"hf:{repo} has {key}={config[key]}, and only {value} can be read.")
    inputs = read_json(_file(repo, "preprocessor_config.json"))
    theirs = _tensors(repo)
    positions = theirs["embeddings.position_embeddings"][0]
    patches = "embeddings.patch_embeddings.projection"
    ours = {
        "class_token": theirs["embeddings.cls_token"].ravel() + positions[0],
        "positions": positions[1:].reshape(dinov2.STORED_GRID, dinov2.STORED_GRID, width),
        "patches/kernel": theirs[f"{patches}.weight"].transpose(2, 3, 1, 0).reshape(-1, width),
        "patches/bias": theirs[f"{patches}.bias"],
        "norm/scale": theirs["layernorm.weight"],
        "norm/bias": theirs["layernorm.bias"],
    }
    for index in range(depth):
        block = f"block{index}"
        layer = f"encoder.layer.{index}"
        for name, module in _DINOV2_LAYERS.items():
            ours[f"{block}/{name}/kernel"] = theirs[f"{layer}.{module}.weight"].T
            ours[f"{block}/{name}/bias"] = theirs[f"{layer}.{module}.bias"]
        for number in (1, 2):
            ours[f"{block}/norm{number}/scale"] = theirs[f"{layer}.norm{number}.weight"]
            ours[f"{block}/norm{number}/bias"] = theirs[f"{layer}.norm{number}.bias"]
            ours[f"{block}/scale{number}"] = theirs[f"{layer}.layer_scale{number}.lambda1"]
    arrays = {f"params/backbone/{name}": array for name, array in ours.items()}
    weights = _weights(arrays | _no_classes(2 * width), inputs["image_mean"], inputs["image_std"])
    return PublicModel(f"dinov2_{depth}_{width}", 224, 0.875, weights)


def _no_classes(width: int) -> dict[str, np.ndarray]:
    """A head with no columns."""
    return {"params/head/kernel": np.zeros((width, 0)), "params/head/bias": np.zeros(0)}


def _weights(arrays: dict[str, np.ndarray], mean: list[float], std: list[float]) -> Any:
    arrays = {**arrays, "constants/pixel_mean": np.array(mean), "constants/pixel_std": np.array(std)}
    return unflatten_dict({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}, sep="/")


def _tensors(repo: str) -> dict[str, np.ndarray]:
    import safetensors.numpy

    file = _file(repo, "model.safetensors")
    try:
        return safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged ({error}). Download it again.") from error


def _our_module(theirs: str, repo: str) -> str:
    is_norm = bool(re.search(r"(normalization|bn\d|downsample\.1)$", theirs))
    if theirs in ("fc", "classifier.1"):
        return "head"
    if theirs in ("conv1", "bn1") or theirs.startswith("resnet.embedder."):
        return "backbone/stem_norm" if is_norm else "backbone/stem"
    of_transformers = re.fullmatch(
        r"resnet\.encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)\.\w+", theirs
    )
    of_timm = re.fullmatch(r"layer(\d)\.(\d+)\.(?:(?:conv|bn)(\d)|downsample\.\d)", theirs)
    if of_transformers:
        stage, block, layer = of_transformers.groups()
        layer = layer and int(layer) + 1  # we count layers from 1, as timm does
    elif of_timm:
        stage, block, layer = of_timm.groups()
        stage = int(stage) - 1  # and stages from 0, as transformers does
    else:
        raise UserError(f"hf:{repo} has a layer that a plain ResNet does not: {theirs}.")
    place = f"backbone/stage{stage}_block{block}"
    if not layer:
        return f"{place}/shortcut_norm" if is_norm else f"{place}/shortcut"
    return f"{place}/norm{layer}" if is_norm else f"{place}/conv{layer}"


def _file(repo: str, name: str) -> Path:
    if Path(repo).is_dir():
        return Path(repo, name)
    from huggingface_hub import errors, hf_hub_download

    try:
        if repo in REVISIONS:
            with contextlib.suppress(errors.HfHubHTTPError):  # some mirrors serve the main branch alone
                return Path(hf_hub_download(repo, name, revision=REVISIONS[repo]))
        return Path(hf_hub_download(repo, name))
    except Exception as error:
        refusals = errors.HFValidationError | errors.RepositoryNotFoundError | errors.RemoteEntryNotFoundError
        raise (UserError if isinstance(error, refusals) else ConnectionError)(  # an outage is worth another try
            f"Could not get {name} of hf:{repo}: {str(error).strip().partition(chr(10))[0]} "
            "To use a copy on this machine, put config.json, preprocessor_config.json and model.safetensors in a "
            "folder, and give it as hf:/path/to/folder."
        ) from error
