"""Refuses a wrong path, layout or label file at once, before the command spends seconds importing JAX."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from coaching_jax.configs import check_preset, config_file
from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import is_import_path
from coaching_jax.support.suffixes import check_suffix

if TYPE_CHECKING:
    from coaching_jax.data.settings import Columns

_MODEL_ARGUMENTS = ("model", "run", "runs")
_MODEL_KEYS = ("student.init", "teacher.init")
_PATH_ARGUMENTS = ("labeled", "unlabeled", "test", "paths", "path", "images", "space")
_PATH_KEYS = ("data.path", "data.unlabeled", "data.validation", "data.test", "data.split_file")


def check_inputs(arguments: argparse.Namespace) -> None:
    check_output_suffix(arguments)
    config = getattr(arguments, "config", None) or ""
    file = config_file(config)
    if file and _is_missing(file):
        raise UserError(f"The config file {file} does not exist.")
    if config and not file:
        check_preset(config.partition(":")[0])
    for path in _values(arguments, _PATH_ARGUMENTS, _PATH_KEYS):
        if _is_missing(path) and _is_missing(path.rpartition("@")[0] or path):  # PATH@NAME is a part of a data set
            raise UserError(f"{Path(path).expanduser().absolute()} does not exist.")
    models = list(_values(arguments, _MODEL_ARGUMENTS, _MODEL_KEYS))
    if getattr(arguments, "start_from", None) and _is_missing(arguments.workdir):  # a fork resumes without its parent
        models.append(arguments.start_from)
    for model in filter(_is_missing, models):
        _check_model(model)
    if arguments.command not in ("fit", "distill", "data"):  # those list their images before anything else
        _check_layouts(arguments)


def check_output_suffix(arguments: argparse.Namespace) -> None:
    check_suffix(getattr(arguments, "output", None) or "", getattr(arguments, "format", arguments.command))


def columns_of(arguments: argparse.Namespace) -> "Columns":
    """Returns the label file's columns, from the flags or else from the `data.` keys."""
    from coaching_jax.data.settings import Columns

    flags = {name: getattr(arguments, f"{name}_column", "") for name in Columns._fields}
    return Columns(*(flag or arguments.overrides.get(f"data.{name}_column", "") for name, flag in flags.items()))


def _check_model(name: str) -> None:
    from coaching_jax.support.model_names import ModelName

    path = ModelName.parse(name).path
    if _is_missing(path):
        raise UserError(f"{Path(path).expanduser().absolute()} is not a run directory or a model: it does not exist.")


def _check_layouts(arguments: argparse.Namespace) -> None:
    given = {
        "train": _values(arguments, (), ("data.path",)),
        "validation": _values(arguments, (), ("data.validation",)),
        "test": _values(arguments, ("test",), ("data.test",)),
        "unlabeled": _values(arguments, (), ("data.unlabeled",)),
    }
    for part, locations in given.items():
        for location in locations:
            from coaching_jax.data.formats import check_quickly
            from coaching_jax.data.parts import ReadOptions

            check_quickly(location, ReadOptions(columns_of(arguments), given_as=part, expects_parts=part == "train"))


def _values(arguments: argparse.Namespace, names: tuple[str, ...], keys: tuple[str, ...]) -> Iterator[str]:
    """Yields the values of the arguments `names` and of the overridden config `keys`."""
    for name in names:
        value = getattr(arguments, name, None)
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            yield from value
    # A run that has started may no longer need what its keys name, and `config` only prints them.
    workdir = getattr(arguments, "workdir", "")
    if arguments.command != "config" and (not workdir or _is_missing(workdir)):
        is_own_source = is_import_path(arguments.overrides.get("data.name", ""))  # its data.path need not be a file
        for key, value in arguments.overrides.items():
            if key in keys and value not in ("", "none") and not (key == "data.path" and is_own_source):
                yield value


def _is_missing(path: str) -> bool:
    is_local = bool(path) and "://" not in path and not path.startswith(("hf:", "tfds:"))
    return is_local and not Path(path).expanduser().exists()
