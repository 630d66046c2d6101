"""Rates and weights enter the compiled step as arguments, so that runs which differ only in them share a compilation.

The dials are the settings named `lr`, `*_lr`, `weight_decay` or `*_weight`. One at 0 is none: it drops its term.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from coaching_jax.methods.interface import Method, State

T = TypeVar("T")
_NAMES = re.compile(r"lr|.*_lr|weight_decay|.*_weight")


def read(method: Method, state: State) -> list[float]:
    values: list[float] = []

    def note(value: float) -> float:
        values.append(value)
        return value

    _map(method, state, note)
    return values


def turned(method: Method, state: State, values: Iterator[Any]) -> tuple[Method, State]:
    """With `values` on the dials, in the order of `read`."""
    return _map(method, state, lambda _: next(values))


def with_settings_of(template: State, state: State) -> State:
    """`state`'s arrays, under `template`'s dials."""
    learners = {
        role: getattr(state, role).replace(settings=learner.settings, first_stage=learner.first_stage)
        for role, learner in template.learners.items()
    }
    return state.replace(**learners)


def _map(method: Method, state: State, change: Callable[[float], Any]) -> tuple[Method, State]:
    method = _map_fields(method, change)
    learners = {
        role: learner.replace(
            settings=_map_fields(learner.settings, change), first_stage=_map_fields(learner.first_stage, change)
        )
        for role, learner in state.learners.items()
    }
    return method, state.replace(**learners)


def _map_fields(settings: T, change: Callable[[float], Any]) -> T:
    if not type(settings).__module__.startswith("coaching_jax."):  # the user's own method may branch on any field
        return settings
    changes = {}
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        value = getattr(settings, field.name)
        if isinstance(value, Method):
            changes[field.name] = _map_fields(value, change)
        elif _NAMES.fullmatch(field.name) and value:
            changes[field.name] = change(value)
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]
