"""The presets. Each file lists its METHODS, and has `get_config(method)`."""

import importlib
from types import ModuleType
from typing import Any

from coaching_jax.support.errors import unknown

PRESETS = (
    "digits",
    "digits_feedback",
    "fashion_mnist",
    "cifar10",
    "cifar10_mpl",
    "cifar10_fast",
    "cifar10_gpu",
    "cifar100",
    "svhn",
    "stl10",
    "imagenet10",
    "imagenet_openimages",
)


def check_preset(preset: str) -> None:
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)


def preset_module(preset: str) -> ModuleType:
    check_preset(preset)
    return importlib.import_module(f"coaching_jax.configs.{preset}")


def preset_methods(preset: str) -> tuple[str, ...]:
    return preset_module(preset).METHODS


def preset_values(preset: str, method: str) -> dict[str, Any]:
    """Returns the preset's config for that method, with dotted keys."""
    from flax.traverse_util import flatten_dict  # it imports JAX, which listing the presets does not need

    return flatten_dict(preset_module(preset).get_config(method).to_dict(), sep=".")


def config_file(source: str) -> str | None:
    """The file that `source` names, or None for a preset."""
    for name in (source, source.rpartition(":")[0]):
        if name.endswith((".py", ".json")):
            return name
    return None
