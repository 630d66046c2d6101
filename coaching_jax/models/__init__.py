"""The networks, by the names that `student.arch` and `teacher.arch` take.

To add one, subclass `Backbone`, as small.py does, and add a line to `_ARCHITECTURES`. Give every Flax module an
explicit name, because those names are the keys of stored weights.
"""

import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from coaching_jax.models.inverted_residual import EfficientNet, MobileNetV3
from coaching_jax.models.network import Backbone, Network, initial_weights
from coaching_jax.models.own import own_backbone
from coaching_jax.models.projection import NoBackbone, Projected, SideBySide
from coaching_jax.models.quicknet import QuickNet
from coaching_jax.models.resnets import PoolingResNet, ResNet, WideResNet
from coaching_jax.models.small import MLP, ConvNet
from coaching_jax.models.transformer import DINOv2, SigLIP
from coaching_jax.support.errors import unknown
from coaching_jax.support.import_paths import is_import_path

_MIRRORED = "_mirrored"
_NUMBER = r"([1-9]\d*)"
_SIGLIP = rf"siglip_{_NUMBER}_{_NUMBER}"
# An example name, for error messages: the pattern of such names, and the class that takes the pattern's numbers.
_ARCHITECTURES: dict[str, tuple[str, Callable[..., Backbone]]] = {
    "wrn28_2": (rf"wrn{_NUMBER}_{_NUMBER}", WideResNet),
    "resnet18": (r"resnet(18)", ResNet),
    "resnet50": (r"resnet(50)", ResNet),
    "mobilenetv3_small": ("mobilenetv3_small", MobileNetV3),
    "efficientnet_b0": ("efficientnet_b0", EfficientNet),
    "poolnet64": (rf"poolnet{_NUMBER}", PoolingResNet),
    "quicknet64": (rf"quicknet{_NUMBER}", QuickNet),
    "cnn16": (rf"cnn{_NUMBER}", ConvNet),
    "mlp128": (rf"mlp{_NUMBER}", MLP),
    "dinov2_12_384": (rf"dinov2_{_NUMBER}_{_NUMBER}", DINOv2),
    "siglip_12_768": (_SIGLIP, SigLIP),
    "none": ("none", NoBackbone),
}


def make_backbone(arch: str, dtype: Any = jnp.float32, remat: bool = False) -> Backbone:
    """Builds the backbone that `arch` names. A suffix `_pcaN`, `_and_siglip_D_W` or `_mirrored` wraps another."""
    if match := re.fullmatch(rf"(.+)_pca{_NUMBER}", arch):
        return Projected(make_backbone(match[1], dtype, remat), int(match[2]), dtype=dtype)
    if match := re.fullmatch(rf"(.+)_and_({_SIGLIP})", arch):
        return SideBySide(make_backbone(match[1], dtype, remat), make_backbone(match[2], dtype, remat), dtype=dtype)
    if arch.endswith(_MIRRORED):
        return make_backbone(arch.removesuffix(_MIRRORED), dtype, remat).clone(mirrored=True)
    if is_import_path(arch):
        return own_backbone(arch, dtype, remat)
    for pattern, backbone in _ARCHITECTURES.values():
        if match := re.fullmatch(pattern, arch):
            return backbone(*map(int, match.groups()), dtype=dtype, remat=remat)
    raise unknown("architecture", arch, _ARCHITECTURES)


def parts_of(arch: str) -> list[str]:
    """Returns the one or two backbones that a fit's `arch` names, or an empty list for any other `arch`."""
    projected = re.fullmatch(rf"(.+?)(?:_and_(siglip_\d+_\d+))?_pca{_NUMBER}", arch)
    return [part for part in projected.group(1, 2) if part] if projected else []


def without_suffixes(arch: str) -> str:
    """Returns the innermost backbone's name, which `make_backbone` looks up or imports."""
    return re.sub(rf"(?<=.)(_pca{_NUMBER}|_and_{_SIGLIP}|{_MIRRORED})+\Z", "", arch)


__all__ = ["Network", "initial_weights", "make_backbone", "parts_of", "without_suffixes"]
