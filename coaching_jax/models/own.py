"""Wraps a user's own Flax module as a backbone."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from coaching_jax.models.network import Backbone
from coaching_jax.support import import_paths
from coaching_jax.support.errors import UserError

_KEPT_COLLECTIONS = {"params", "batch_stats", "constants"}


class OwnBackbone(Backbone):
    module: nn.Module

    @nn.nowrap
    def with_dtype(self, dtype: Any) -> "OwnBackbone":
        """Also sets the module's own `dtype` field, if it has one."""
        module = self.module.clone(dtype=dtype) if "dtype" in _fields(self.module) else self.module
        return self.clone(dtype=dtype, module=module)

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        def run(module: nn.Module, images: jax.Array) -> Any:
            return call_network(module, images, train)

        with nn.intercept_methods(_without_momentum):
            features = (nn.remat(run) if self.remat else run)(self.module, images)
        self._check(features, images)
        return features

    @nn.nowrap
    def _check(self, features: Any, images: jax.Array) -> None:
        name = getattr(self.module, "import_path", type(self.module).__name__)
        shape = getattr(features, "shape", None)
        if shape is None or len(shape) != 2 or shape[0] != images.shape[0]:
            found = type(features).__name__ if shape is None else f"the shape {shape}"
            raise UserError(
                f"A network gives one vector of features for each image, and {name} gave {found} for images of shape "
                f"{images.shape}. Average or flatten its last maps."
            )
        others = sorted(self.variables.keys() - _KEPT_COLLECTIONS - {"intermediates"})
        if others:
            raise UserError(f"{name} has variables in {others[0]!r}. Only params, batch_stats and constants are kept.")


def own_backbone(name: str, dtype: Any, remat: bool) -> OwnBackbone:
    """Imports `name`, which names a Flax module, or a class or function that builds one."""
    found, arguments = import_paths.resolve(name)
    if _builds_nnx(found):
        from coaching_jax.models.own_nnx import FromNNX

        return OwnBackbone(FromNNX(name, found, tuple(arguments.items())), remat=remat).with_dtype(dtype)
    try:
        module = found if isinstance(found, nn.Module) else found(**arguments)
    except Exception as error:  # the user's own code
        raise UserError(f"{name} could not be built: {error}. Give its fields defaults.") from error
    if not isinstance(module, nn.Module):
        raise UserError(
            f"{name} must be a flax.linen.Module, or build an nnx.Module from `rngs`. "
            f"It gives a {type(module).__name__}."
        )
    return OwnBackbone(module, remat=remat).with_dtype(dtype)


def name_of_network(network: Any) -> str:
    """Returns the import path of a class, a function or a module. A module's includes its non-default fields."""
    if _builds_nnx(network) or not isinstance(network, nn.Module):
        return import_paths.name_of(network)
    changed = {
        name: getattr(network, name)
        for name, field in _fields(network).items()
        if getattr(network, name) != field.default
    }
    return import_paths.name_of(type(network), changed)


def call_network(module: Any, images: jax.Array, train: bool) -> Any:
    """Calls a Linen or an NNX module, with `train` if it takes that."""
    parameters = inspect.signature(module.__call__).parameters
    if "train" in parameters:
        return module(images, train=train)
    return module(images, train) if len(parameters) > 1 else module(images)


def _builds_nnx(found: Any) -> bool:
    """Whether this builds an `nnx.Module`. Building one to see would use a device before the hosts have joined."""
    nnx = sys.modules.get("flax.nnx")  # only the user's code imports it: under some versions of JAX, that fails
    if nnx is None:
        return False
    if isinstance(found, nnx.Module):
        raise UserError("The run builds an nnx.Module from its seed. Give the class, or a function that takes `rngs`.")
    if isinstance(found, type):
        return issubclass(found, nnx.Module)
    return inspect.isfunction(found) and "rngs" in inspect.signature(found).parameters


def _fields(module: nn.Module) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(module) if field.name not in ("parent", "name")}


def _without_momentum(
    call: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any], context: Any
) -> Any:
    """Turns off BatchNorm's own moving average. On top of the learner's, it would lag by thousands of steps."""
    if isinstance(context.module, nn.BatchNorm):
        object.__setattr__(context.module, "momentum", 0.0)  # this is Flax's copy, used for this call only
    return call(*arguments, **options)
