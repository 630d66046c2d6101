"""Refuses a path that does not exist at once, where the command itself would first wait seconds for JAX."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from coaching_jax.configs import PRESETS, config_file
from coaching_jax.support.errors import UserError, unknown

_MODEL_ARGUMENTS = ("model", "run", "runs")
_MODEL_KEYS = ("student.init", "teacher.init")
_PATH_ARGUMENTS = ("labeled", "unlabeled", "test", "paths", "path", "space")
_PATH_KEYS = ("data.path", "data.unlabeled", "data.validation", "data.test")


def refuse_mistyped(arguments: argparse.Namespace) -> None:
    _refuse_mistyped_config(getattr(arguments, "config", None) or "")
    for path in _given(arguments, _PATH_ARGUMENTS, _PATH_KEYS):
        if _is_missing(path):
            raise UserError(f"{Path(path).expanduser().absolute()} does not exist.")
    for model in _given(arguments, _MODEL_ARGUMENTS, _MODEL_KEYS):
        path = model.removesuffix(":teacher")
        if _is_missing(path):
            raise UserError(
                f"{Path(path).expanduser().absolute()} is not a run directory or a model: it does not exist."
            )


def _refuse_mistyped_config(config: str) -> None:
    file = config_file(config)
    preset = config.partition(":")[0]
    if file and _is_missing(file):
        raise UserError(f"The config file {file} does not exist.")
    if config and not file and preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)


def _given(arguments: argparse.Namespace, names: tuple[str, ...], keys: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        value = getattr(arguments, name, None)
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            yield from value
    # A run that has started may no longer need what its keys name, and `config` only prints them.
    workdir = getattr(arguments, "workdir", "")
    if arguments.command != "config" and (not workdir or _is_missing(workdir)):
        is_for_own_source = ":" in arguments.overrides.get("data.name", "")  # which makes of the path what it likes
        yield from (
            value
            for key, value in arguments.overrides.items()
            if key in keys and value != "none" and not (key == "data.path" and is_for_own_source)
        )


def _is_missing(path: str) -> bool:
    is_local = bool(path) and "://" not in path and not path.startswith(("hf:", "tfds:"))
    return is_local and not Path(path).expanduser().exists()
