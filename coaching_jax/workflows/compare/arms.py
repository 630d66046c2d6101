"""What --methods lists, and the controls that go with it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from coaching_jax.configuration import config_file, load_settings, override
from coaching_jax.errors import UserError, unknown
from coaching_jax.settings import Settings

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
        return re.sub(r"[^\w.=+-]|^\.", "_", self.name.removesuffix(f"+{_FINETUNE}"))


def read_arms(config: str, methods: str, overrides: Mapping[str, Any]) -> list[Arm]:
    """Each is METHOD or FILE, then any number of +KEY=VALUE, then perhaps +finetune."""
    arms = [_read_arm(config, name.strip(), overrides) for name in methods.split(",")]
    known = {f"method.{field.name}" for arm in arms for field in dataclasses.fields(arm.settings.method)}
    if strangers := [key for key in overrides if key.startswith("method.") and key not in known]:
        raise unknown("key for these methods", strangers[0], sorted(known))
    places = [(arm.folder.casefold(), arm.finetuned) for arm in arms]
    for arm, place in zip(arms, places, strict=True):
        if places.count(place) > 1:
            raise UserError(f"--methods holds {arm.name} twice, or another name that would share its folder.")
    seeds = {"seed": arms[0].settings.seed, "data.split_seed": arms[0].settings.data.split_seed}
    return _with_controls([dataclasses.replace(a, settings=override(a.settings.to_dict(), seeds)) for a in arms])


def files_in(methods: str) -> list[str]:
    return [file for name in methods.split(",") if (file := config_file(_PLUS.split(name.strip())[0]))]


def _read_arm(config: str, name: str, overrides: Mapping[str, Any]) -> Arm:
    start, *changes = _PLUS.split(name)
    if finetuned := changes[-1:] == [_FINETUNE]:
        changes.pop()
    if not start or not all("=" in change for change in changes):
        raise UserError(f"{name!r} in --methods must be METHOD or FILE, then any +KEY=VALUE, then perhaps +finetune.")
    own = dict(change.split("=", 1) for change in changes)
    if seeds := [key for key in own if key in ("seed", "data.split_seed")]:
        raise UserError(f"Arms are paired by their seeds. Set {seeds[0]} for all of them, with --config.{seeds[0]}.")
    settings = load_settings(start) if config_file(start) else _of_method(config, start)
    has = {f"method.{field.name}" for field in dataclasses.fields(settings.method)}
    shared = {key: value for key, value in overrides.items() if key in has or not key.startswith("method.")}
    return Arm(name, override(settings.to_dict(), shared | own), finetuned)


def _of_method(config: str, method: str) -> Settings:
    source = config_file(config) or config.partition(":")[0]
    if config_file(config) and (settings := load_settings(config)).method_name == method:
        return settings
    if source.endswith(".json") or (settings := load_settings(f"{source}:{method}")).method_name != method:
        raise UserError(f"{config} has no settings for {method}. Give that arm a config file of its own in --methods.")
    return settings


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
