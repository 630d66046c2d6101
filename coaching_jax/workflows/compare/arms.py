"""What --methods lists, and the controls that go with it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from coaching_jax.configuration import config_file, load_request, override, stored_settings
from coaching_jax.errors import UserError, unknown
from coaching_jax.paths import PathLike
from coaching_jax.request import Request
from coaching_jax.settings import Settings
from coaching_jax.training.run_directory import RunDirectory

_FINETUNE = "finetune"
_PLUS = re.compile(r"\+(?=[a-z])")  # not that of 1e+5


@dataclasses.dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings
    finetuned: bool = False
    control: str = ""  # the name of the arm with the feedback off

    @property
    def folder(self) -> str:
        """Shared with the arm that differs only in fine-tuning."""
        return _folder(self.name)


def read_arms(config: str, methods: str, overrides: Mapping[str, Any], workdir: PathLike | None = None) -> list[Arm]:
    """Each is METHOD or FILE, then any number of +KEY=VALUE, then perhaps +finetune.

    An arm that was started in `workdir` keeps the defaults that it was started with.
    """
    names = [name.strip() for name in methods.split(",")]
    requests = [_read_request(config, name, overrides) for name in names]
    known = {key for request in requests for key in _method_keys(request.settings)}
    if strangers := [key for key in overrides if key.startswith("method.") and key not in known]:
        raise unknown("key for these methods", strangers[0], sorted(known))
    places = [(_folder(name).casefold(), _is_finetuned(name)) for name in names]
    for name, place in zip(names, places, strict=True):
        if places.count(place) > 1:
            raise UserError(f"--methods holds {name} twice, or another name that would share its folder.")

    first = requests[0].settings
    seeds = {"seed": first.seed, "data.split_seed": first.data.split_seed}
    arms = []
    for name, request in zip(names, requests, strict=True):
        paired = request.with_typed(override(request.settings.to_dict(), seeds), seeds)
        stored = None
        if workdir is not None:
            stored = stored_settings(RunDirectory.at(workdir).path / _folder(name) / f"seed_{first.seed}")
        arms.append(Arm(name, paired.resuming(stored), _is_finetuned(name)))
    return _with_controls(arms)


def files_in(methods: str) -> list[str]:
    return [file for name in methods.split(",") if (file := config_file(_PLUS.split(name.strip())[0]))]


def _folder(name: str) -> str:
    return re.sub(r"[^\w.=+-]|^\.", "_", name.removesuffix(f"+{_FINETUNE}"))


def _is_finetuned(name: str) -> bool:
    return name.endswith(f"+{_FINETUNE}")


def _method_keys(settings: Settings) -> set[str]:
    return {f"method.{field.name}" for field in dataclasses.fields(settings.method)}


def _read_request(config: str, name: str, overrides: Mapping[str, Any]) -> Request:
    start, *changes = _PLUS.split(name.removesuffix(f"+{_FINETUNE}"))
    if not start or not all("=" in change for change in changes):
        raise UserError(f"{name!r} in --methods must be METHOD or FILE, then any +KEY=VALUE, then perhaps +finetune.")
    own = dict(change.split("=", 1) for change in changes)
    if seeds := [key for key in own if key in ("seed", "data.split_seed")]:
        raise UserError(f"Arms are paired by their seeds. Set {seeds[0]} for all of them, with --config.{seeds[0]}.")
    request = load_request(start) if config_file(start) else _of_method(config, start)
    has = _method_keys(request.settings)
    shared = {key: value for key, value in overrides.items() if key in has or not key.startswith("method.")}
    return request.with_typed(override(request.settings.to_dict(), shared | own), shared | own)


def _of_method(config: str, method: str) -> Request:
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
    """A control follows the first arm that needs it, unless it is one of the arms already."""
    result: list[Arm] = []
    for arm in arms:
        if (method := arm.settings.method.control()) is None:
            result.append(arm)
            continue
        name = arm.name.removesuffix(f"+{_FINETUNE}") + "+control" + f"+{_FINETUNE}" * arm.finetuned
        control = Arm(name, dataclasses.replace(arm.settings, method=method), arm.finetuned)
        same = [a for a in (*arms, *result) if (a.settings, a.finetuned) == (control.settings, control.finetuned)]
        result += [dataclasses.replace(arm, control=(same or [control])[0].name), *[control] * (not same)]
    return result
