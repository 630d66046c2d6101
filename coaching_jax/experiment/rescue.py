"""The command that takes up a run that has diverged or collapsed, with safer settings."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from coaching_jax.configs import PRESETS, preset_methods, preset_values
from coaching_jax.support import import_paths
from coaching_jax.support.errors import Collapsed, Diverged
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

_RATE_DIVISOR = 4
_FAR_TOO_LOW = 0.01  # of the preset's rate
_CLIP_NORM = 5
_BACKOFF = "method.uda_backoff"


def rescue_text(
    error: Diverged, settings: Settings, run: RunDirectory, command: Sequence[str], of: RunDirectory
) -> str:
    """Returns what to add to the message of an error in `run`. `command` trained `of`, which is or holds that run."""
    step = error.sound_step
    if error.run == str(run.path):
        changes = _safer(error, settings)
    elif error.run == str(run.path / "teacher"):
        step = 0
        changes = {"teacher.lr": _safer_rate(error, settings, "teacher.lr")}
    else:  # the fine-tuning after a round
        step = settings.steps
        changes = {"finetune.lr": _safer_rate(error, settings, "finetune.lr")}
    words = ["coaching", *command, f"--from={run.path}@{step}", *_flags(changes), f"--workdir={of.path}_rescued"]
    if import_paths.given_modules():
        words.append("--trust-code")
    return f" For example, to {f'go on from step {step}' if step else 'start again'}:\n  {shlex.join(words)}"


def _safer(error: Diverged, settings: Settings) -> dict[str, Any]:
    if isinstance(error, Collapsed) and _BACKOFF in error.args[0]:  # the method has named the cause
        return {_BACKOFF: "true"}
    roles = ["student", "teacher"] if settings.method.teacher == "learns" else ["student"]
    rates = [f"{role}.lr" for role in roles]
    if settings.start_lr and error.sound_step < settings.method_steps.start:
        rates.append("start_lr")
    changes = {key: _safer_rate(error, settings, key) for key in rates}
    if not isinstance(error, Collapsed):
        changes |= {f"{role}.clip_norm": _CLIP_NORM for role in roles if not settings.networks[role].clip_norm}
    return changes


def _safer_rate(error: Diverged, settings: Settings, key: str) -> Any:
    """Returns a lower rate, or the preset's in place of one that is far from it."""
    rate = settings.to_flat_dict()[key]
    has_preset = settings.preset in PRESETS and settings.method_name in preset_methods(settings.preset)
    usual = (preset_values(settings.preset, settings.method_name) if has_preset else Settings().to_flat_dict())[key]
    never_learned = isinstance(error, Collapsed) and not error.sound_step and settings.student.init == "none"
    if never_learned and rate < _FAR_TOO_LOW * usual:
        return usual
    return float(f"{min(rate / _RATE_DIVISOR, usual or rate):.3g}")


def _flags(changes: Mapping[str, Any]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in changes.items()]
