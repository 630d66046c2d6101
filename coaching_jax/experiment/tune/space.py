"""Checks a search space against the config, and samples from it with Optuna."""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from coaching_jax.experiment.configuration import override
from coaching_jax.methods.interface import SearchSpace
from coaching_jax.support import schema
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.training.settings import Settings

# Trials must share these, or their scores could not be compared.
_SHARED_KEYS = ("seed", "method.name", "data.split_seed", "data.validation", "data.num_validation", "data.test")
_FORMS = 'a list of choices, {"low": A, "high": B} perhaps with "log": true (then 0 < A < B), or {"factor": F}'
_RANDOM_TRIALS = 8


def resolve(space: SearchSpace, settings: Settings) -> SearchSpace:
    """Returns the checked space, with each factor turned into a range. A key whose value is 0 has no such range."""
    config = settings.to_flat_dict()
    resolved = SearchSpace()
    for key, options in space.items():
        if key not in config:
            raise unknown("key in the search space", key, config)
        if key in _SHARED_KEYS:
            raise UserError(f"The search space holds {key}, which all trials must share.")
        match options, config[key]:
            case [_, *_], _:
                resolved[key] = options
            case {"low": low, "high": high, **rest}, _ if _is_range(low, high, rest):
                resolved[key] = {"low": low, "high": high, "log": bool(rest.get("log"))}
            case {"factor": factor, **rest}, int() | float() as value if not rest:
                around = _range_around(value, factor, key)
                if value:
                    resolved[key] = around
            case _:
                raise UserError(f"The search space gives {key} as {options!r}. It must be {_FORMS}.")
    if not resolved:
        raise UserError("The search space is empty.")
    for key, options in resolved.items():
        for value in options if isinstance(options, list) else (options["low"], options["high"]):
            override(settings.to_dict(), {key: value})  # refuses what the key does not take
    return resolved


def _is_range(low: Any, high: Any, rest: dict[Any, Any]) -> bool:
    if not isinstance(low, int | float) or not isinstance(high, int | float):
        return False
    return low < high and (rest in ({}, {"log": False}) or (rest == {"log": True} and low > 0))


def _range_around(value: float, factor: Any, key: str) -> dict[str, Any]:
    factor = schema.convert(f"The factor of {key}", factor, schema.Positive)
    if factor <= 1:
        raise UserError(f"The factor of {key} must be above 1.")
    if isinstance(value, int):
        return {"low": max(1, round(value / factor)), "high": round(value * factor), "log": True}
    return {"low": value / factor, "high": value * factor, "log": True}


def suggest(space: SearchSpace, settings: Settings, trials: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the next trial's values. The first trial has the config's own, so the best is never worse than those."""
    config = settings.to_flat_dict()
    if not trials:
        return {key: config[key] for key in space}
    distributions = {key: _distribution(options, config[key]) for key, options in space.items()}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=(settings.seed + len(trials)) % 2**32)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for trial in trials:
        if trial["state"] != "running" and all(_contains(space[key], value) for key, value in trial["values"].items()):
            # A failure scores 0. The sampler would ignore a trial marked as failed, and try similar values again.
            known = {"params": trial["values"], "value": trial.get("validation_top1", 0)}
            study.add_trial(optuna.trial.create_trial(distributions=distributions, **known))
    values = study.ask(distributions).params
    return {key: _rounded(values[key], options) for key, options in space.items()}


def _distribution(options: Any, current: Any) -> BaseDistribution:
    if isinstance(options, list):
        return CategoricalDistribution(options)
    return FloatDistribution(**options) if isinstance(current, float) else IntDistribution(**options)


def _contains(options: Any, value: Any) -> bool:
    if isinstance(options, list):
        return value in options
    return not isinstance(value, str) and options["low"] <= value <= options["high"]


def _rounded(value: Any, options: Any) -> Any:
    """Rounds to three significant digits, so that the value can be read and typed."""
    if isinstance(options, list) or not isinstance(value, float):
        return value
    short = float(f"{value:.3g}")
    return short if _contains(options, short) else value
