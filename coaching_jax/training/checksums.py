"""Checksums that do not depend on how an array is split among devices, so that no host needs all of it.

An array's checksum is the sum of its elements' bits, each times an odd multiplier for its position, modulo 2**64. A
change to one element always changes the sum, and each host can add up its own shards. The formula is part of the
checkpoint format.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def checksums(arrays: Mapping[str, Any]) -> np.ndarray:
    """Returns a uint64 for each array, in the order of their names. Every host must call this."""
    names = sorted(arrays)
    own = np.array([_sum_on_this_host(name, arrays[name]) for name in names], np.uint64)
    of_each_host = multihost_utils.process_allgather(own.view(np.uint32)).view(np.uint64)  # JAX has 32 bits
    is_split = [isinstance(arrays[name], jax.Array) for name in names]
    return np.where(is_split, of_each_host.sum(axis=0), own)


def _sum_on_this_host(name: str, array: Any) -> int:
    """`array` is a NumPy array that every host has, or a JAX array that is split among the devices."""
    multipliers = [
        _odd_numbers(f"{name} {array.dtype} {array.shape} {axis}", length)
        for axis, length in enumerate(array.shape or (1,))
    ]
    if not isinstance(array, jax.Array):
        return _weighted_sum(np.atleast_1d(array), multipliers)
    total = 0
    for shard in array.addressable_shards:
        of_shard = [numbers[part] for numbers, part in zip(multipliers, shard.index, strict=True)]
        total += _weighted_sum(np.asarray(shard.data), of_shard)
    return total % 2**64


def _weighted_sum(block: np.ndarray, multipliers: list[np.ndarray]) -> int:
    """A position's multiplier is the product of one number for each axis."""
    sums = block.view(f"u{block.itemsize}") + np.uint64(1)  # so that zeros count too
    for numbers in reversed(multipliers):
        sums = sums @ numbers
    return int(sums)


def _odd_numbers(seed: str, count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_256(seed.encode()).digest(8 * count), "<u8") | np.uint64(1)
