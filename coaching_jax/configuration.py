"""Where a config comes from: a preset, a Python file or a JSON file, with overrides on top."""

import importlib
import runpy
from collections.abc import Mapping
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from coaching_jax.configs import PRESETS
from coaching_jax.errors import UserError, unknown
from coaching_jax.json_files import check_format, read_json
from coaching_jax.paths import PathLike, local_copy
from coaching_jax.request import Request
from coaching_jax.settings import Settings
from coaching_jax.training.run_directory import FORMAT_VERSION, RECORD_KEYS, RunDirectory


def load_settings(source: str, overrides: Mapping[str, Any] | None = None) -> Settings:
    return load_request(source, overrides).settings


def load_request(source: str, overrides: Mapping[str, Any] | None = None) -> Request:
    """`source` is PRESET[:METHOD], FILE.py[:ARGUMENT] or FILE.json. `overrides` has dotted keys."""
    overrides = overrides or {}
    file = config_file(source)
    if file is None:
        preset, _, method = source.partition(":")
        config = _from_preset(preset, overrides.get("method.name", method or "coaching"))
        return Request(override(config, overrides), frozenset(overrides))
    if not epath.Path(file).exists():
        raise UserError(f"The config file {file} does not exist.")
    if file.endswith(".json"):
        config = flatten_dict(_from_json(file), sep=".")
        return Request(override(config, overrides), frozenset({*config, *overrides}))
    return request_of_program(_from_python(file, source[len(file) + 1 :]), overrides)


def request_of_program(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Request:
    """For a config that a program made. What it left as its preset has it does not count as typed."""
    settings = override(config, overrides)
    given = flatten_dict(dict(config), sep=".")
    if settings.preset in PRESETS and settings.method_name in preset_methods(settings.preset):
        preset = flatten_dict(_from_preset(settings.preset, settings.method_name), sep=".")
        given = {key: value for key, value in given.items() if value != preset.get(key)}
    return Request(settings, frozenset({*given, *overrides}))


def stored_settings(directory: PathLike) -> Settings | None:
    """Those of the run in `directory`, if one was started there."""
    run = RunDirectory.at(directory)
    return Settings.from_dict(config_of_record(run.read_record())) if run.config.exists() else None


def config_file(source: str) -> str | None:
    """The file that `source` names, or None for a preset."""
    return next((name for name in (source, source.rpartition(":")[0]) if name.endswith((".py", ".json"))), None)


def override(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    flat = flatten_dict(dict(config), sep=".")
    return Settings.from_dict({**flat, **overrides})


def config_of_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """The config in a run's config.json."""
    return {key: value for key, value in record.items() if key not in (*RECORD_KEYS, "fit")}


def preset_methods(preset: str) -> tuple[str, ...]:
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    return importlib.import_module(f"coaching_jax.configs.{preset}").METHODS


def _from_preset(preset: str, method: str) -> dict[str, Any]:
    if method not in (methods := preset_methods(preset)):
        Settings.of_method(method)  # refuses a mistyped name
        raise UserError(f"The preset {preset} has no settings for {method}. It has them for: {', '.join(methods)}.")
    return importlib.import_module(f"coaching_jax.configs.{preset}").get_config(method).to_dict() | {"preset": preset}


def _from_json(source: str) -> dict[str, Any]:
    record = read_json(source)
    check_format(record, FORMAT_VERSION, source)
    return config_of_record(record)


def _from_python(file: str, argument: str) -> dict[str, Any]:
    try:
        with local_copy(file) as local:
            get_config = runpy.run_path(str(local)).get("get_config")
        if get_config is None:
            raise UserError("it defines no get_config().")
        return ConfigDict(get_config(argument) if argument else get_config()).to_dict()
    except Exception as error:  # the user's own code
        raise UserError(f"The config file {file} failed: {error}") from error
