"""The keys that choose code, such as `method.name` and `student.arch`. Configs here have dotted keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from coaching_jax.augment.random_augment import entries_of
from coaching_jax.methods import METHODS, method_named, name_of_method
from coaching_jax.methods.interface import Method
from coaching_jax.models import without_suffixes
from coaching_jax.models.own import name_of_network
from coaching_jax.support.import_paths import name_of, name_of_object
from coaching_jax.training.tracker import is_writer

_SECTION = "method."
_NETWORK_KEYS = ("student.arch", "teacher.arch")
_FUNCTION_KEYS = ("data.name", "student.optimizer", "teacher.optimizer", "student.schedule", "teacher.schedule")


def code_names(config: Mapping[str, Any]) -> list[str]:
    """Returns each name that building the settings or opening the data would import, if it is an import path."""
    networks = [without_suffixes(str(config.get(key, ""))) for key in _NETWORK_KEYS]
    others = [str(config.get(key, "")) for key in ("method.name", *_FUNCTION_KEYS)]
    return [*networks, *others, *entries_of(str(config.get("augment.ops", "")))]


def with_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each object that a Python caller put into the config by its import path."""
    named = dict(config)
    for key in _NETWORK_KEYS:
        if callable(named.get(key)):
            named[key] = name_of_network(named[key])
    writer = named.get("metric_writer")
    if is_writer(writer):
        named["metric_writer"] = name_of_object(writer)
    for key in (*_FUNCTION_KEYS, "metric_writer", "augment.ops"):
        if callable(named.get(key)):
            named[key] = name_of(named[key])
    if isinstance(named.get("augment.ops"), list | tuple):
        named["augment.ops"] = ",".join(name_of(op) if callable(op) else str(op) for op in named["augment.ops"])
    for key in ("method", "method.name"):
        if isinstance(named.get(key), Method | type):
            chosen = _keys_of(named.pop(key))
            named |= chosen
    return named


def with_method(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Switches the config to another method. Keys that both methods have keep their values, unless at a default."""
    old_name = str(config.get("method.name", "coaching"))
    if name == old_name:
        return dict(config)
    old = _defaults(method_named(old_name))
    new = _defaults(method_named(name))
    kept = {key: value for key, value in config.items() if key not in old or (key in new and value != old[key])}
    return kept | {"method.name": name}


def as_last_chosen(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the former method's keys from a whole config in which someone has since changed `method.name`."""
    name = str(config.get("method.name", "coaching"))
    own = _defaults(method_named(name))
    left_over = {key for key in config if key.startswith(_SECTION)} - {"method.name", *own}
    if not left_over:
        return dict(config)
    by_size = sorted(METHODS, key=lambda other: len(_defaults(METHODS[other])), reverse=True)
    made_for = next(other for other in by_size if _defaults(METHODS[other]).keys() <= config.keys())
    return with_method({**config, "method.name": made_for}, name)


def _defaults(method: type[Method]) -> dict[str, Any]:
    return {_SECTION + field.name: field.default for field in dataclasses.fields(method)}


def _keys_of(method: Method | type) -> dict[str, Any]:
    if isinstance(method, type):
        return {"method.name": name_of_method(method)}
    values = {_SECTION + name: value for name, value in dataclasses.asdict(method).items()}
    return {"method.name": name_of_method(type(method)), **values}
