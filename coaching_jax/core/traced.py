"""Traced hyperparameters: settings that enter the compiled step as arguments, and not as constants.

Runs that differ only in these share one compilation. A field becomes one by its annotation: `weight: Traced[float]`.
A value of 0 stays a constant, so that the step can leave out the term that it switches off.
"""

from collections.abc import Iterable
from typing import Any

import jax

from coaching_jax.support.schema import traced_fields


class WithTracedFields:
    """Makes a frozen dataclass a JAX pytree. Its `Traced` fields are the leaves, and the other fields are static."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        jax.tree_util.register_pytree_with_keys(cls, _flatten, _unflatten)


def is_on(weight: float | jax.Array) -> bool:
    """Use this in place of `if weight:`. Inside the step, a weight is either a traced array or the number 0."""
    return isinstance(weight, jax.Array) or weight != 0


def _flatten(settings: Any) -> tuple[list[Any], Any]:
    kind: type = type(settings)
    names = tuple(name for name in traced_fields(kind) if not _is_constant_zero(getattr(settings, name)))
    leaves = [(jax.tree_util.GetAttrKey(name), getattr(settings, name)) for name in names]
    return leaves, (_with_fields(settings, dict.fromkeys(names)), names)


def _unflatten(static: Any, leaves: Iterable[Any]) -> Any:
    settings, names = static
    return _with_fields(settings, dict(zip(names, leaves, strict=True)))


def _is_constant_zero(value: Any) -> bool:
    """Only Python's 0 is static. A NumPy 0 stays traced, and so switches a term off without a new compilation."""
    return type(value) in (int, float) and value == 0


def _with_fields(settings: Any, values: dict[str, Any]) -> Any:
    """Unlike `dataclasses.replace`, this skips `__post_init__`, whose checks cannot read a traced value."""
    changed = object.__new__(type(settings))
    vars(changed).update(vars(settings), **values)
    return changed
