"""Where the weights and the optimizer's state live: whole on every device, or a part on each.

Under `fsdp` the compiler gathers a layer's weights where it needs them, and scatters their gradients.
"""

from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from coaching_jax.methods.interface import State
from coaching_jax.training.mesh import replicated, split_on

Sharding = Literal["replicated", "fsdp"]


def state_shardings(state: State, mesh: Mesh, sharding: Sharding) -> State:
    """A method's memory is always whole, since any device may read any row of its tables."""
    everywhere = jax.tree.map(lambda _: replicated(mesh), state)
    return everywhere.replace(**weight_shardings(state.learners, mesh, sharding))


def weight_shardings(weights: Any, mesh: Mesh, sharding: Sharding) -> Any:
    """Kernels are split along their longest axis that the devices divide. Vectors are too small to be worth it."""

    def of_array(array: Any) -> NamedSharding:
        divisible = [axis for axis, size in enumerate(array.shape) if size % mesh.size == 0]
        if sharding == "replicated" or array.ndim < 2 or not divisible:
            return replicated(mesh)
        return split_on(mesh, max(divisible, key=lambda axis: array.shape[axis]))

    return jax.tree.map(of_array, weights)


def scatter(whole: Any, shardings: Any) -> Any:
    """From arrays that every process has whole, on its host."""

    def place(array: Any, sharding: NamedSharding) -> jax.Array:
        array = np.asarray(array)
        return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

    return jax.tree.map(place, whole, shardings)


def gather(tree: Any) -> Any:
    """Whole copies on every host, so every process must call it. One array at a time is whole on a device."""

    def readable(array: Any) -> Any:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            return multihost_utils.process_allgather(array, tiled=True)
        return array

    return jax.tree.map(np.array, jax.device_get(jax.tree.map(readable, tree)))
