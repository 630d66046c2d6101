"""Joins encoders, a projection and a head into one model, and takes such a model apart again."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from coaching_jax.apps.features.encoder import Encoder, encode_side_by_side
from coaching_jax.apps.features.logistic import Linear
from coaching_jax.apps.features.projection import Projection, to_unit_length
from coaching_jax.core.learner import Tree
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.table import ImageTable
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models import parts_of

_PUBLISHED_DECIMALS = 6


def with_head(
    encoders: Sequence[Encoder], projection: Projection, head: Linear, classes: tuple[str, ...]
) -> StoredModel:
    """Returns one model that applies one or two encoders, the projection and the head."""
    model = encoders[0].model if len(encoders) == 1 else _side_by_side(encoders[0].model, encoders[1].model)
    weights = {kind: {**tree, "backbone": {"inner": tree.get("backbone", {})}} for kind, tree in model.weights.items()}
    weights["constants"]["backbone"] |= {"centre": projection.centre, "axes": projection.axes}
    weights["params"]["head"] = head._asdict()
    return StoredModel(model.origin, f"{model.arch}_pca{len(head.kernel)}", classes, model.framing, weights)


def without_head(model: StoredModel) -> list[StoredModel]:
    """Returns the encoders that `with_head` joined, so that their cache can be used. Any other model has none."""
    archs = parts_of(model.arch)
    if not archs:
        return []
    constants = model.weights["constants"]
    inner = {kind: tree.get("backbone", {}).get("inner", {}) for kind, tree in model.weights.items()}
    width = len(constants["backbone"]["centre"])

    def encoder(arch: str, trees: Tree, width: int, mean: np.ndarray, std: np.ndarray) -> StoredModel:
        weights: Tree = {"constants": {}} | {kind: {"backbone": tree} for kind, tree in trees.items() if tree}
        weights["constants"] |= {"pixel_mean": mean, "pixel_std": std}
        head = {"kernel": np.zeros((width, 0), np.float32), "bias": np.zeros(0, np.float32)}
        weights["params"] = weights.get("params", {}) | {"head": head}
        return StoredModel(model.origin, arch, (), model.framing, weights)

    if len(archs) == 1:
        return [encoder(archs[0], inner, width, constants["pixel_mean"], constants["pixel_std"])]
    first, second = ({kind: tree.get(name, {}) for kind, tree in inner.items()} for name in ("first", "second"))
    second_width = len(second["params"]["norm"]["scale"])
    std = constants["pixel_std"] / inner["constants"]["scale"]
    mean = constants["pixel_mean"] - inner["constants"]["shift"] * std
    # Rounding recovers the exact published values, on which the encoder's identity depends.
    as_published = [values.astype(float).round(_PUBLISHED_DECIMALS).astype(np.float32) for values in (mean, std)]
    return [
        encoder(archs[0], first, width - second_width, constants["pixel_mean"], constants["pixel_std"]),
        encoder(archs[1], second, second_width, *as_published),
    ]


def head_of(model: StoredModel) -> Linear:
    head = model.weights["params"]["head"]
    return Linear(head["kernel"], head.get("bias", np.zeros(len(model.classes), np.float32)))


def head_inputs(
    model: StoredModel, dtype: str, table: ImageTable, damage: DamageCount
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what any model's head reads, and which rows are undamaged. A fit's features come from the cache."""
    backbones = without_head(model)
    if not backbones:
        return Encoder(model, dtype).encode_unnormalized(table, damage)
    embeddings, whole = encode_side_by_side([Encoder(backbone, dtype) for backbone in backbones], table, damage)
    projection = model.weights["constants"]["backbone"]
    return to_unit_length(embeddings @ projection["axes"] - projection["centre"] @ projection["axes"]), whole


def _side_by_side(first: StoredModel, second: StoredModel) -> StoredModel:
    """The network standardises pixels for `first`. A scale and a shift convert them for `second`."""
    weights = {kind: {**tree, "backbone": {"first": tree.get("backbone", {})}} for kind, tree in first.weights.items()}
    weights["params"]["backbone"]["second"] = second.weights["params"]["backbone"]
    first_constants = first.weights["constants"]
    second_constants = second.weights["constants"]
    weights["constants"]["backbone"] |= {
        "scale": first_constants["pixel_std"] / second_constants["pixel_std"],
        "shift": (first_constants["pixel_mean"] - second_constants["pixel_mean"]) / second_constants["pixel_std"],
    }
    return dataclasses.replace(first, arch=f"{first.arch}_and_{second.arch}", weights=weights)
