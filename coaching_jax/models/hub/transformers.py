"""Reads DINOv2 and SigLIP in the layout of transformers."""

import dataclasses
from typing import Any

import numpy as np

from coaching_jax.models.hub.files import PublicModel, Tensors, as_tree, as_weights, find_file, read_tensors
from coaching_jax.models.transformer import HEAD_SIZE, TEXT_TOKENS, DINOv2, SigLIP, SigLIPText
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json

# Our name for each layer, and transformers' name for it.
_FEED_FORWARD = {"expand": "mlp.fc1", "contract": "mlp.fc2"}
_DINOV2_BLOCK = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "output": "attention.output.dense",
    "norm1": "norm1",
    "norm2": "norm2",
    **_FEED_FORWARD,
}
_SIGLIP_BLOCK = {
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
    "output": "self_attn.out_proj",
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    **_FEED_FORWARD,
}
_SIGLIP_POOLING = {"output": "attention.out_proj", "norm": "layernorm", **_FEED_FORWARD}
# transformers' defaults, which a SigLIP's config.json leaves out.
_SIGLIP_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 16,
    "max_position_embeddings": 64,
}


@dataclasses.dataclass(frozen=True)
class TextTower:
    network: SigLIPText
    weights: Any
    embeddings: np.ndarray  # a row for each token of the vocabulary
    logit_scale: float  # multiplies the cosine similarity of an image and a text


def read_dinov2(repo: str, config: dict[str, Any]) -> PublicModel:
    depth = config["num_hidden_layers"]
    width = config["hidden_size"]
    _check_config(repo, config, patch_size=DINOv2.patch, image_size=DINOv2.patch * DINOv2.grid, use_swiglu_ffn=False)
    theirs = read_tensors(repo)
    positions = theirs["embeddings.position_embeddings"][0]
    ours = _convert_layers(theirs, {"patches": "embeddings.patch_embeddings.projection", "norm": "layernorm"})
    ours["class_token"] = theirs["embeddings.cls_token"].ravel() + positions[0]
    ours["positions"] = positions[1:].reshape(DINOv2.grid, DINOv2.grid, width)
    for index in range(depth):
        ours |= _convert_layers(theirs, _DINOV2_BLOCK, f"block{index}/", f"encoder.layer.{index}.")
        for number in (1, 2):
            ours[f"block{index}/scale{number}"] = theirs[f"encoder.layer.{index}.layer_scale{number}.lambda1"]
    return PublicModel(f"dinov2_{depth}_{width}", 224, 0.875, _backbone_weights(repo, ours, 2 * width))


def read_siglip(repo: str, config: dict[str, Any]) -> PublicModel:
    """Reads the image tower."""
    tower = _siglip_config(repo, config["vision_config"])
    depth = tower["num_hidden_layers"]
    width = tower["hidden_size"]
    theirs = read_tensors(repo, "vision_model.")
    ours = _siglip_blocks(theirs, depth)
    ours |= _convert_layers(theirs, {"patches": "embeddings.patch_embedding", "norm": "post_layernorm"})
    ours["positions"] = theirs["embeddings.position_embedding.weight"].reshape(SigLIP.grid, -1, width)

    ours |= _convert_layers(theirs, _SIGLIP_POOLING, "pooling/", "head.")
    ours["pooling/probe"] = theirs["head.probe"].ravel()
    kernels = np.split(theirs["head.attention.in_proj_weight"], 3)
    biases = np.split(theirs["head.attention.in_proj_bias"], 3)
    for name, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
        ours[f"pooling/{name}/kernel"] = kernel.T
        ours[f"pooling/{name}/bias"] = bias
    return PublicModel(f"siglip_{depth}_{width}", tower["image_size"], 1.0, _backbone_weights(repo, ours, width))


def read_text_tower(repo: str) -> TextTower:
    config = read_json(find_file(repo, "config.json"))
    if config.get("model_type") != "siglip":
        raise UserError(f"hf:{repo} is no SigLIP, and only a SigLIP can read the classes' names.")
    depth = _siglip_config(repo, config["text_config"])["num_hidden_layers"]
    theirs = read_tensors(repo, "text_model.")
    ours = _siglip_blocks(theirs, depth) | _convert_layers(theirs, {"norm": "final_layer_norm", "head": "head"})
    ours["positions"] = theirs["embeddings.position_embedding.weight"]
    (log_scale,) = read_tensors(repo, "logit_scale").values()
    return TextTower(
        network=SigLIPText(depth),
        weights={"params": as_tree(ours)},
        embeddings=theirs["embeddings.token_embedding.weight"].astype(np.float32, copy=False),
        logit_scale=float(np.exp(log_scale.item())),
    )


def _siglip_config(repo: str, given: dict[str, Any]) -> dict[str, Any]:
    tower = _SIGLIP_DEFAULTS | given
    _check_config(
        repo,
        tower,
        intermediate_size=4 * tower["hidden_size"],
        hidden_act="gelu_pytorch_tanh",
        patch_size=SigLIP.patch,
        image_size=SigLIP.patch * SigLIP.grid,
        max_position_embeddings=TEXT_TOKENS,
    )
    return tower


def _siglip_blocks(theirs: Tensors, depth: int) -> Tensors:
    ours: Tensors = {}
    for index in range(depth):
        ours |= _convert_layers(theirs, _SIGLIP_BLOCK, f"block{index}/", f"encoder.layers.{index}.")
    return ours


def _check_config(repo: str, config: dict[str, Any], **expected: Any) -> None:
    expected["num_attention_heads"] = config["hidden_size"] // HEAD_SIZE
    for key, value in expected.items():
        if config[key] != value:
            raise UserError(f"hf:{repo} has {key}={config[key]}, and only {value} can be read.")


def _convert_layers(theirs: Tensors, names: dict[str, str], our_prefix: str = "", their_prefix: str = "") -> Tensors:
    """Converts the layers in `names`. Each is a LayerNorm, a linear layer or the patch embedding."""
    ours = {}
    for our_name, their_name in names.items():
        layer = our_prefix + our_name
        weight = theirs[f"{their_prefix}{their_name}.weight"]
        ours[f"{layer}/bias"] = theirs[f"{their_prefix}{their_name}.bias"]
        if weight.ndim == 1:
            ours[f"{layer}/scale"] = weight
        elif weight.ndim == 2:
            ours[f"{layer}/kernel"] = weight.T
        else:
            ours[f"{layer}/kernel"] = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
    return ours


def _backbone_weights(repo: str, ours: Tensors, num_features: int) -> Any:
    inputs = read_json(find_file(repo, "preprocessor_config.json"))
    arrays = {f"params/backbone/{name}": array for name, array in ours.items()}
    return as_weights(arrays, num_features, inputs["image_mean"], inputs["image_std"])
