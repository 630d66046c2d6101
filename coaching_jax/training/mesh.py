"""The devices, and where arrays live on them.

Each device holds a part of every batch. The weights and the optimizer's state are whole on every device, or under
`fsdp` split among them. The compiler then gathers a layer's weights where it needs them, and scatters their gradients.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from coaching_jax.methods.interface import State
from coaching_jax.support.errors import UserError

Sharding = Literal["replicated", "fsdp"]


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """The mesh has one axis, in the order of the processes, so that each one's share of a batch is contiguous."""
    ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(ordered), ("batch",), axis_types=(AxisType.Auto,))


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def compute_dtype(name: str, mesh: Mesh) -> str:
    if name == "auto":
        return "float32" if platform_of(mesh) == "cpu" else "bfloat16"
    return name


def check_divides(batch_sizes: Mapping[str, int], devices: int) -> None:
    for key, size in batch_sizes.items():
        if size % devices:
            nearest = max(1, round(size / devices)) * devices
            raise UserError(f"{key}={size} cannot be split evenly over {devices} devices. Try {nearest}.")


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def split_on(mesh: Mesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "batch"))


def state_shardings(state: State, mesh: Mesh, sharding: Sharding) -> State:
    """A method's memory is always whole, since any device may read any row of its tables."""
    everywhere = jax.tree.map(lambda _: replicated(mesh), state)
    return everywhere.replace(**weight_shardings(state.learners, mesh, sharding))


def weight_shardings(weights: Any, mesh: Mesh, sharding: Sharding) -> Any:
    return jax.tree.map(lambda array: Layout(mesh, sharding).of(array.shape), weights)


class Layout(NamedTuple):
    """How weights are laid out on the devices."""

    mesh: Mesh
    sharding: Sharding

    def of(self, shape: Sequence[int]) -> NamedSharding:
        """Kernels are split along their longest axis that the devices divide. Vectors are too small to be worth it."""
        divisible = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if self.sharding == "replicated" or len(shape) < 2 or not divisible:
            return replicated(self.mesh)
        return split_on(self.mesh, max(divisible, key=lambda axis: shape[axis]))


def to_devices(tree: Any, sharding: NamedSharding) -> Any:
    """Makes global arrays from this process's part of them."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda array: jax.make_array_from_process_local_data(sharding, np.asarray(array)), tree)


def scatter(whole: Any, shardings: Any) -> Any:
    """Makes global arrays from arrays that every process has whole, on its host, or that are global already."""

    def place(array: Any, sharding: NamedSharding) -> jax.Array:
        if _is_split(array):
            return jax.device_put(array, sharding)
        array = np.asarray(array)
        return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

    return jax.tree.map(place, whole, shardings)


def gather(tree: Any) -> Any:
    """Gives every host whole copies, so every process must call it. One array at a time is whole on a device."""

    def readable(array: Any) -> Any:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            return multihost_utils.process_allgather(array, tiled=True)
        return array

    return jax.tree.map(np.array, jax.device_get(jax.tree.map(readable, tree)))


def snapshot(tree: Any) -> Any:
    """Returns copies that outlive a donation. Split arrays stay on their devices, and the others go to the host."""
    arrays, structure = jax.tree.flatten(tree)
    whole = iter(gather([array for array in arrays if not _is_split(array)]))
    return jax.tree.unflatten(structure, [jnp.copy(array) if _is_split(array) else next(whole) for array in arrays])


def _is_split(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_replicated
