"""Where a config comes from: a preset, a Python file, a JSON file or a stored run, with overrides on top."""

import logging
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from coaching_jax.configs import PRESETS, config_file, preset_methods, preset_values
from coaching_jax.configs.default import as_config
from coaching_jax.experiment.choices import as_last_chosen, code_names, with_method, with_names
from coaching_jax.experiment.request import RequestedSettings
from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import check_trusted, is_import_path, is_trusted
from coaching_jax.support.json_files import check_format, read_json
from coaching_jax.support.paths import PathLike, local_copy
from coaching_jax.training.run_directory import FORMAT_VERSION, RECORD_KEYS, RunDirectory
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)


def load_settings(source: str, overrides: Mapping[str, Any] | None = None) -> Settings:
    return load_request(source, overrides).settings


def load_request(source: str, overrides: Mapping[str, Any] | None = None) -> RequestedSettings:
    """`source` is PRESET[:METHOD], FILE.py[:ARGUMENT] or FILE.json. `overrides` has dotted keys."""
    overrides = overrides or {}
    file = config_file(source)
    if file is None:
        preset, _, method = source.partition(":")
        config = _from_preset(preset, method or "coaching", overrides.get("method.name"))
        return RequestedSettings(override(config, overrides), frozenset(overrides))
    if not epath.Path(file).exists():
        raise UserError(f"The config file {file} does not exist.")
    if file.endswith(".json"):
        config = as_last_chosen(_from_json(file))
        return RequestedSettings(override(config, overrides), frozenset({*config, *overrides}))
    argument = source[len(file) + 1 :]
    return request_of_program(_from_python(file, argument), overrides)


def load_changes(source: str, overrides: Mapping[str, Any], stored: Settings) -> dict[str, Any]:
    """Returns the keys that a command sets on top of a stored run's. The run's own preset sets none."""
    if not source:
        return dict(overrides)
    file = config_file(source)
    if file and file.endswith(".json"):
        return as_last_chosen(_from_json(file)) | dict(overrides)
    request = load_request(source, overrides)
    return dict(overrides) if not file and request.could_have_started(stored) else request.settings.to_flat_dict()


def request_of_program(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> RequestedSettings:
    """Takes a config that a program made. A key that still has its preset's value does not count as typed."""
    given = as_last_chosen(with_names(_config_in(config)))
    settings = override(given, overrides)
    if settings.preset in PRESETS:
        method = settings.method_name if settings.method_name in preset_methods(settings.preset) else "coaching"
        preset = _from_preset(settings.preset, method)
        given = {key: value for key, value in given.items() if value != preset.get(key)}
    return RequestedSettings(settings, frozenset({*given, *overrides}))


def stored_settings(directory: PathLike) -> Settings | None:
    """Returns the settings of the run in `directory`, if one was started there."""
    run = RunDirectory.at(directory)
    return settings_of_record(run.read_record(), run.config) if run.config.exists() else None


def settings_of_record(record: Mapping[str, Any], origin: object) -> Settings:
    """Returns the settings in a file that we stored. Code that they name is imported only if the caller trusts it."""
    return Settings.from_dict(_trusted(_config_in(record), origin))


def override(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    flat = _flat(config)
    changes = with_names(overrides)
    if "method.name" in changes:
        flat = with_method(flat, str(changes["method.name"]))
    return Settings.from_dict(flat | changes)


def editable(settings: Settings) -> ConfigDict:
    """Returns the config for a Python caller to change. It is locked, so that a mistyped key is an error."""
    config = as_config(settings)
    config.method = _MethodKeys(config.method.to_dict(), type_safe=False).lock()
    return config


class _MethodKeys(ConfigDict):
    """Setting `name` puts that method's keys in place of the last one's."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "name" or not self.is_locked:
            return super().__setitem__(key, value)
        chosen = override({"method": self.to_dict()}, {"method.name": value}).to_dict()["method"]
        with self.unlocked():
            for old in list(self):
                del self[old]
            self.update(chosen)


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    return flatten_dict(dict(config), sep=".")


def _config_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config in a run's config.json, or in a file like it, with dotted keys."""
    config = _flat({key: value for key, value in record.items() if key not in (*RECORD_KEYS, "fit", "parent", "code")})
    # Commit bc9cc46 stored a distillation as Coaching, and so stored distillation's one key with every Coaching.
    if "teacher" in record.get("fit", {}):
        config["method.name"] = "distillation"
    elif config.get("method.name") == "coaching" and config.get("method.feature_weight") == 0:
        del config["method.feature_weight"]
    return config


def _trusted(config: dict[str, Any], origin: object) -> dict[str, Any]:
    """Refuses a stored config that names untrusted code. An untrusted writer is left out, since nothing needs it."""
    for name in code_names(config):
        check_trusted(name, origin)
    return {key: value for key, value in config.items() if key != "metric_writer" or is_trusted(str(value))}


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
    return preset_values(preset, wanted) | {"preset": preset}


def _from_json(file: str) -> dict[str, Any]:
    record = read_json(file)
    check_format(record, FORMAT_VERSION, file)
    config = _config_in(record)
    if "format_version" not in record:  # the caller wrote it, and not a run or a study
        return config
    trusted = _trusted(config, file)
    if config.get("metric_writer") and "metric_writer" not in trusted:
        logger.warning("Leaving out the metric_writer that %s names, which needs --trust-code.", file)
    return trusted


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
