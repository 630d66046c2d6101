"""Reads ResNets in the layout of transformers or timm, and MobileNetV3-Small and EfficientNet-B0 in timm's."""

import re
from collections.abc import Callable
from typing import Any

from coaching_jax.models.hub.files import PublicModel, Tensors, as_weights, find_file, read_tensors
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json

_TIMM_ARCHS = {
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "mobilenetv3_small_100": "mobilenetv3_small",
    "efficientnet_b0": "efficientnet_b0",
}
_TRANSFORMERS_ARCHS = {("basic", 2, 2, 2, 2): "resnet18", ("bottleneck", 3, 4, 6, 3): "resnet50"}
_NUM_FEATURES = {"resnet18": 512, "resnet50": 2048, "mobilenetv3_small": 1024, "efficientnet_b0": 1280}
# PyTorch's name for each array of one axis, and its path in our weights.
_VECTORS = {
    "weight": "params/{}/scale",
    "bias": "params/{}/bias",
    "running_mean": "batch_stats/{}/mean",
    "running_var": "batch_stats/{}/var",
}
_DENSE_LAYERS = ("squeeze", "excite", "hidden", "head")  # timm stores most of these as 1x1 convolutions

# timm's names for the layers of the inverted residual networks, and ours.
_SQUEEZE_EXCITE = {"se.conv_reduce": "squeeze", "se.conv_expand": "excite"}
_FIRST_BLOCK = {"conv_dw": "depthwise", "bn1": "depthwise", "conv_pw": "project", "bn2": "project"}
_LATER_BLOCK = _FIRST_BLOCK | {"conv_pw": "expand", "bn1": "expand", "bn2": "depthwise"}
_LATER_BLOCK |= {"conv_pwl": "project", "bn3": "project"}
_LAST_LAYERS = {
    "mobilenetv3_small": {"blocks.5.0.conv": "last", "blocks.5.0.bn1": "last", "conv_head": "hidden"},
    "efficientnet_b0": {"conv_head": "last", "bn2": "last"},
}


def read_convnet(repo: str, config: dict[str, Any]) -> PublicModel:
    is_transformers = config.get("model_type") == "resnet" and not config.get("downsample_in_bottleneck")
    if is_transformers:
        arch = _TRANSFORMERS_ARCHS.get((config["layer_type"], *config["depths"]))
    else:
        arch = _TIMM_ARCHS.get(config.get("architecture", ""))
    if arch is None:
        raise UserError(
            f"hf:{repo} is not a ResNet-18, a ResNet-50, a DINOv2, a SigLIP, or timm's MobileNetV3-Small or "
            "EfficientNet-B0, and only those can be read."
        )
    arrays = _convert(repo, arch)
    if is_transformers:
        inputs = read_json(find_file(repo, "preprocessor_config.json"))
        size = inputs["size"] if isinstance(inputs["size"], int) else inputs["size"]["shortest_edge"]
        weights = as_weights(arrays, _NUM_FEATURES[arch], inputs["image_mean"], inputs["image_std"])
    else:
        inputs = config["pretrained_cfg"]
        size = inputs["input_size"][-1]
        weights = as_weights(arrays, _NUM_FEATURES[arch], inputs["mean"], inputs["std"])
    return PublicModel(arch, size, inputs.get("crop_pct", 0.875), weights)


def _convert(repo: str, arch: str) -> Tensors:
    """Returns the repository's arrays under our names, with their axes in Flax's order."""
    tensors = read_tensors(repo)
    our_layer: Callable[[str], str | None] = _resnet_layer
    if arch in _LAST_LAYERS:
        our_layer = _inverted_residual_layers(arch, tensors).get
    arrays = {}
    for name, array in tensors.items():
        their_layer, _, kind = name.rpartition(".")
        layer = our_layer(their_layer)
        if layer is None:
            raise UserError(f"hf:{repo} has a layer that {arch} does not: {their_layer}.")
        path = layer if layer == "head" else f"backbone/{layer}"
        if array.ndim > 1 and layer.endswith(_DENSE_LAYERS):
            arrays[f"params/{path}/kernel"] = array.reshape(len(array), -1).T
        elif array.ndim > 1:
            arrays[f"params/{path}/kernel"] = array.transpose(2, 3, 1, 0)
        elif kind in _VECTORS:
            arrays[_VECTORS[kind].format(path)] = array
    return arrays


def _resnet_layer(theirs: str) -> str | None:
    """Returns our name for a ResNet's layer. We count stages from 0, as transformers does, and layers from 1."""
    is_norm = re.search(r"(normalization|bn\d|downsample\.1)$", theirs)
    if theirs in ("fc", "classifier.1"):
        return "head"
    if theirs in ("conv1", "bn1") or theirs.startswith("resnet.embedder."):
        return "stem_norm" if is_norm else "stem"
    if match := re.fullmatch(r"resnet\.encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)\.\w+", theirs):
        block = f"stage{match[1]}_block{match[2]}"
        number = match[3] and int(match[3]) + 1
    elif match := re.fullmatch(r"layer(\d)\.(\d+)\.(?:(?:conv|bn)(\d)|downsample\.\d)", theirs):
        block = f"stage{int(match[1]) - 1}_block{match[2]}"
        number = match[3]
    else:
        return None
    if number is None:
        return f"{block}/shortcut_norm" if is_norm else f"{block}/shortcut"
    return f"{block}/norm{number}" if is_norm else f"{block}/conv{number}"


def _inverted_residual_layers(arch: str, tensors: Tensors) -> dict[str, str]:
    """Maps timm's names to ours. timm numbers the blocks within each stage, and we number them through."""
    layers = {"conv_stem": "stem", "bn1": "stem", "classifier": "head", **_LAST_LAYERS[arch]}
    matches = (re.fullmatch(r"blocks\.(\d+)\.(\d+)\.conv_dw\.weight", name) for name in tensors)
    blocks = sorted((int(match[1]), int(match[2])) for match in matches if match)
    for index, (stage, block) in enumerate(blocks):
        names = _LATER_BLOCK if index else _FIRST_BLOCK
        for theirs, ours in (names | _SQUEEZE_EXCITE).items():
            layers[f"blocks.{stage}.{block}.{theirs}"] = f"block{index}/{ours}"
    return layers
