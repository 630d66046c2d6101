"""Parses --methods into the arms of a comparison, and adds a control for each arm that uses the feedback."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from coaching_jax.configs import config_file
from coaching_jax.experiment.configuration import load_request, override, stored_settings
from coaching_jax.experiment.request import RequestedSettings
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.import_paths import is_import_path
from coaching_jax.support.paths import PathLike
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

_FINETUNE = "+finetune"
_CONTROL = "+control"
_PLUS = re.compile(r"\+(?=[a-z])")  # not the plus in 1e+5
_SEED_KEYS = ("seed", "data.split_seed")


@dataclasses.dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings
    finetuned: bool = False
    control: str = ""  # the name of the arm with the feedback off

    @property
    def folder(self) -> str:
        """The arm's folder, which it shares with an arm that differs only in fine-tuning."""
        return _folder(self.name)

    def trains_as(self, other: "Arm") -> bool:
        return self.settings == other.settings and self.finetuned == other.finetuned


def read_arms(config: str, methods: str, overrides: Mapping[str, Any], workdir: PathLike | None = None) -> list[Arm]:
    """Parses `methods`. Each entry is METHOD or FILE, then any number of +KEY=VALUE, then perhaps +finetune.

    An arm that was started in `workdir` keeps the defaults that it was started with.
    """
    names = _names_in(methods)
    requests = [_read_request(config, name, overrides) for name in names]
    _refuse_unknown_method_keys(overrides, requests)
    _refuse_shared_folder(names)

    first = requests[0].settings
    seeds = {"seed": first.seed, "data.split_seed": first.data.split_seed}
    arms = []
    for name, request in zip(names, requests, strict=True):
        paired = request.with_typed(override(request.settings.to_dict(), seeds), seeds)
        stored = None
        if workdir is not None:
            stored = stored_settings(RunDirectory.at(workdir).path / _folder(name) / f"seed_{first.seed}")
        arms.append(Arm(name, paired.resuming(stored), finetuned=name.endswith(_FINETUNE)))
    return _with_controls(arms)


def files_in(methods: str) -> list[str]:
    """Returns the config files that `methods` names."""
    files = [config_file(_PLUS.split(name)[0]) for name in _names_in(methods)]
    return [file for file in files if file]


def _names_in(methods: str) -> list[str]:
    return [name.strip() for name in methods.split(",")]


def _folder(name: str) -> str:
    return re.sub(r"[^\w.=+-]|^\.", "_", name.removesuffix(_FINETUNE))


def _method_keys(settings: Settings) -> set[str]:
    return {f"method.{field.name}" for field in dataclasses.fields(settings.method)}


def _refuse_unknown_method_keys(overrides: Mapping[str, Any], requests: list[RequestedSettings]) -> None:
    known = {key for request in requests for key in _method_keys(request.settings)}
    for key in overrides:
        if key.startswith("method.") and key not in known:
            raise unknown("key for these methods", key, sorted(known))


def _refuse_shared_folder(names: list[str]) -> None:
    taken = set()
    for name in names:
        run = (_folder(name).casefold(), name.endswith(_FINETUNE))
        if run in taken:
            raise UserError(f"--methods holds {name} twice, or another name that would share its folder.")
        taken.add(run)


def _read_request(config: str, name: str, overrides: Mapping[str, Any]) -> RequestedSettings:
    start, *changes = _PLUS.split(name.removesuffix(_FINETUNE))
    if not start or not all("=" in change for change in changes):
        raise UserError(f"{name!r} in --methods must be METHOD or FILE, then any +KEY=VALUE, then perhaps +finetune.")
    own = dict(change.split("=", 1) for change in changes)
    for key in _SEED_KEYS:
        if key in own:
            raise UserError(f"Arms are paired by their seeds. Set {key} for all of them, with --config.{key}.")

    request = load_request(start) if config_file(start) else _load_method(config, start)
    method_keys = _method_keys(request.settings)
    shared = {key: value for key, value in overrides.items() if key in method_keys or not key.startswith("method.")}
    typed = shared | own
    return request.with_typed(override(request.settings.to_dict(), typed), typed)


def _load_method(config: str, method: str) -> RequestedSettings:
    if is_import_path(method):  # no preset has settings for a user's own method
        return load_request(config, {"method.name": method})
    file = config_file(config)
    if file:
        request = load_request(config)
        if request.settings.method_name == method:
            return request
    source = file or config.partition(":")[0]
    if not source.endswith(".json"):
        request = load_request(f"{source}:{method}")
        if request.settings.method_name == method:
            return request
    raise UserError(f"{config} has no settings for {method}. Give that arm a config file of its own in --methods.")


def _with_controls(arms: list[Arm]) -> list[Arm]:
    """Inserts each control after the first arm that needs it, unless it is one of the arms already."""
    result: list[Arm] = []
    for arm in arms:
        control = _control_of(arm)
        if control is None:
            result.append(arm)
            continue
        existing = next((other for other in (*arms, *result) if other.trains_as(control)), None)
        result.append(dataclasses.replace(arm, control=(existing or control).name))
        if existing is None:
            result.append(control)
    return result


def _control_of(arm: Arm) -> Arm | None:
    method = arm.settings.method.control()
    if method is None:
        return None
    name = arm.name.removesuffix(_FINETUNE) + _CONTROL + (_FINETUNE if arm.finetuned else "")
    return Arm(name, dataclasses.replace(arm.settings, method=method), arm.finetuned)
