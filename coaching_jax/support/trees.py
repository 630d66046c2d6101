"""Flattens, merges and checks the pytrees of arrays that are stored."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from coaching_jax.support.errors import UserError


def by_name(tree: Any) -> dict[str, Any]:
    """Returns the leaves by their paths, such as `params/head/kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Returns the union of two nested dicts that share no leaf."""
    return first | {name: merged(first[name], tree) if name in first else tree for name, tree in second.items()}


def part_of(tree: Any, like: Any) -> Any:
    """Returns the part of the nested dict `tree` that has the keys of `like`."""
    return {name: part_of(tree[name], inner) for name, inner in like.items()} if isinstance(like, dict) else tree


def checksum(arrays: dict[str, Any], fetch: Callable[[Any], np.ndarray] = np.asarray) -> np.ndarray:
    """Returns a SHA-256. `fetch` brings the arrays to the host, one at a time."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(np.ascontiguousarray(fetch(arrays[name])).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def fill(template: Any, stored: Any, origin: str) -> Any:
    """Returns `stored` in the structure of `template`. Unlike Orbax, it refuses any other dtype or shape."""
    wanted = by_name(template)
    found = by_name(stored)
    for name in sorted(wanted.keys() | found.keys()):
        needs = _type_and_shape(wanted.get(name))
        has = _type_and_shape(found.get(name))
        if needs != has:
            raise UserError(f"{origin} does not fit this network and image size: {name} needs {needs} and has {has}.")
    return jax.tree.unflatten(jax.tree.structure(template), [found[name] for name in wanted])


def _type_and_shape(array: Any) -> str:
    return "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
