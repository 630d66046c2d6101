"""Runs a user's `nnx.Module` as a Linen module.

Flax's `ToLinen` would store integer keys and boxed arrays, and would draw new weights at every call.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from coaching_jax.models.own import call_network
from coaching_jax.support.errors import UserError
from coaching_jax.support.own_functions import blaming


class FromNNX(nn.Module):
    import_path: str
    build: Callable[..., nnx.Module]  # takes `rngs`
    arguments: tuple[tuple[str, Any], ...]
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> Any:
        with blaming(self.import_path):
            if self.is_initializing():
                self._store(self._new(self.make_rng("params")), "params", "batch_stats", "constants")
            module = self._restored()
            constants = _arrays(module, "constants")
            module.train() if train else module.eval()
            # The learner keeps the moving average of the statistics.
            module.set_attributes(nnx.BatchNorm, momentum=0.0, raise_if_not_found=False)
            features = call_network(module, images, train)
        for path, array in _arrays(module, "constants").items():
            if array is not constants.get(path):
                raise UserError(f"{self.import_path} changes {'.'.join(path)}. Only a BatchStat may change in a call.")
        if train:
            self._store(module, "batch_stats")
        return features

    def _new(self, key: jax.Array) -> nnx.Module:
        signature = inspect.signature(self.build.__init__ if inspect.isclass(self.build) else self.build)
        dtype = {"dtype": self.dtype} if "dtype" in signature.parameters else {}
        module = self.build(rngs=nnx.Rngs(key), **dict(self.arguments) | dtype)
        if not isinstance(module, nnx.Module):
            raise UserError(f"{self.import_path} takes rngs, so it must give a flax.nnx.Module.")
        # Under a trace, Flax takes a bare array for a static attribute.
        for _, layer in list(nnx.iter_modules(module)):
            for name, value in list(vars(layer).items()):
                if isinstance(value, jax.Array):
                    setattr(layer, name, nnx.data(value))
        return module

    def _store(self, module: nnx.Module, *collections: str) -> None:
        for collection in collections:
            for name, tree in unflatten_dict(_arrays(module, collection)).items():
                self.put_variable(collection, name, tree)

    def _restored(self) -> nnx.Module:
        """Builds the module with the stored arrays, and with this call's random keys."""
        graph, shapes = jax.eval_shape(lambda: nnx.split(self._new(jax.random.key(0))))
        stored = flatten_dict(dict(self.variables))

        def filled(path: tuple[Any, ...], leaf: Any) -> Any:
            def array(shape: jax.ShapeDtypeStruct) -> Any:
                if isinstance(leaf, nnx.RngKey):
                    return jax.random.split(self._dropout_key(), shape.shape) if self.has_rng("dropout") else shape
                if isinstance(leaf, nnx.RngCount):
                    return jnp.zeros(shape.shape, shape.dtype)
                return jnp.asarray(stored[_collection(leaf), *map(str, path)])

            return jax.tree.map(array, leaf)

        return nnx.merge(graph, nnx.map_state(filled, shapes))

    def _dropout_key(self) -> jax.Array:
        return jax.random.wrap_key_data(jax.random.key_data(self.make_rng("dropout")))  # NNX needs a typed key


def _collection(leaf: Any) -> str:
    if isinstance(leaf, nnx.Param):
        return "params"
    if isinstance(leaf, nnx.BatchStat):
        return "batch_stats"
    return "" if isinstance(leaf, nnx.RngState | nnx.Intermediate) else "constants"


def _arrays(module: nnx.Module, collection: str) -> dict[tuple[str, ...], Any]:
    """Returns the module's arrays that belong in this Linen collection, by their paths."""
    return {
        tuple(map(str, path)): array
        for path, leaf in nnx.to_flat_state(nnx.state(module))
        if _collection(leaf) == collection
        for array in jax.tree.leaves(leaf)
    }
