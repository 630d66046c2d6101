"""Devices. Each holds a part of every batch. sharding.py says where the weights are."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from coaching_jax.support.errors import UserError


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """One axis, in the order of the processes, so that each process's share of a batch is one run of rows."""
    ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(ordered), ("batch",), axis_types=(AxisType.Auto,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def split_on(mesh: Mesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "batch"))


def to_devices(tree: Any, sharding: NamedSharding) -> Any:
    """Global arrays from this process's part of them."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda array: jax.make_array_from_process_local_data(sharding, np.asarray(array)), tree)


def check_divides(batch_sizes: Mapping[str, int], devices: int) -> None:
    for key, size in batch_sizes.items():
        if size % devices:
            nearest = max(1, round(size / devices)) * devices
            raise UserError(f"{key}={size} cannot be split evenly over {devices} devices. Try {nearest}.")


def compute_dtype(name: str, mesh: Mesh) -> str:
    if name == "auto":
        return "float32" if mesh.devices.flat[0].platform == "cpu" else "bfloat16"
    return name
