"""Where a config comes from: a preset, a Python file, a JSON file or a stored run, with overrides on top."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from coaching_jax.configs import PRESETS, config_file, preset_methods, preset_module
from coaching_jax.experiment.choices import as_last_chosen, with_method, with_names
from coaching_jax.experiment.request import Request
from coaching_jax.models import without_suffixes
from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import check_trusted, is_import_path
from coaching_jax.support.json_files import check_format, read_json
from coaching_jax.support.paths import PathLike, local_copy
from coaching_jax.training.run_directory import FORMAT_VERSION, RECORD_KEYS, RunDirectory
from coaching_jax.training.settings import Settings


def load_settings(source: str, overrides: Mapping[str, Any] | None = None) -> Settings:
    return load_request(source, overrides).settings


def load_request(source: str, overrides: Mapping[str, Any] | None = None) -> Request:
    """`source` is PRESET[:METHOD], FILE.py[:ARGUMENT] or FILE.json. `overrides` has dotted keys."""
    overrides = overrides or {}
    file = config_file(source)
    if file is None:
        preset, _, method = source.partition(":")
        config = _from_preset(preset, method or "coaching", overrides.get("method.name"))
        return Request(override(config, overrides), frozenset(overrides))
    if not epath.Path(file).exists():
        raise UserError(f"The config file {file} does not exist.")
    if file.endswith(".json"):
        config = as_last_chosen(_from_json(file))
        return Request(override(config, overrides), frozenset({*config, *overrides}))
    argument = source[len(file) + 1 :]
    return request_of_program(_from_python(file, argument), overrides)


def request_of_program(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Request:
    """For a config that a program made. What it left as its preset has it does not count as typed."""
    given = as_last_chosen(with_names(_flat(_without_record(config))))
    settings = override(given, overrides)
    if settings.preset in PRESETS:
        method = settings.method_name if settings.method_name in preset_methods(settings.preset) else "coaching"
        preset = _from_preset(settings.preset, method)
        given = {key: value for key, value in given.items() if value != preset.get(key)}
    return Request(settings, frozenset({*given, *overrides}))


def stored_settings(directory: PathLike) -> Settings | None:
    """Those of the run in `directory`, if one was started there."""
    run = RunDirectory.at(directory)
    return settings_of_record(run.read_record(), run.config) if run.config.exists() else None


def settings_of_record(record: Mapping[str, Any], origin: object) -> Settings:
    """The settings in a file that we stored. The code that they name is imported only with the caller's leave."""
    config = _flat(_without_record(record))
    _check_trusted(config, origin)
    return Settings.from_dict(config)


def override(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    flat = _flat(config)
    changes = with_names(overrides)
    if "method.name" in changes:
        flat = with_method(flat, str(changes["method.name"]))
    return Settings.from_dict(flat | changes)


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    return flatten_dict(dict(config), sep=".")


def _without_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """The config in a run's config.json."""
    return {key: value for key, value in record.items() if key not in (*RECORD_KEYS, "fit")}


def _check_trusted(config: Mapping[str, Any], origin: object) -> None:
    for key in ("student.arch", "teacher.arch"):
        check_trusted(without_suffixes(str(config.get(key, ""))), origin)
    for key in ("method.name", "data.name"):
        check_trusted(str(config.get(key, "")), origin)


def _from_preset(preset: str, method: str, chosen: str | None = None) -> dict[str, Any]:
    """`chosen` takes the place of `method`. A method of the user's own starts from the settings of one of ours."""
    methods = preset_methods(preset)
    wanted = chosen or method
    if is_import_path(wanted):
        ours = "coaching" if is_import_path(method) else method
        return with_method(_from_preset(preset, ours), wanted)
    if wanted not in methods:
        Settings.of_method(wanted)  # refuses a mistyped name
        raise UserError(f"The preset {preset} has no settings for {wanted}. It has them for: {', '.join(methods)}.")
    return _flat(preset_module(preset).get_config(wanted).to_dict()) | {"preset": preset}


def _from_json(file: str) -> dict[str, Any]:
    record = read_json(file)
    check_format(record, FORMAT_VERSION, file)
    config = _flat(_without_record(record))
    if "format_version" in record:  # a run or a study wrote it, and not the caller
        _check_trusted(config, file)
    return config


def _from_python(file: str, argument: str) -> dict[str, Any]:
    # Under its own name, the classes that the file defines can be imported again.
    module = None if Path(file).stem in sys.modules else Path(file).stem
    try:
        with local_copy(file) as local:
            get_config = runpy.run_path(str(local), run_name=module).get("get_config")
        if get_config is None:
            raise UserError("it defines no get_config().")
        return ConfigDict(get_config(argument) if argument else get_config()).to_dict()
    except Exception as error:  # the user's own code
        raise UserError(f"The config file {file} failed: {error}") from error
