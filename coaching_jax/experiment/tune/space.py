"""A search space: checked against the config, and sampled by Optuna."""

from typing import Any

import optuna
from flax.traverse_util import flatten_dict
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from coaching_jax.experiment.configuration import override
from coaching_jax.methods.interface import SearchSpace
from coaching_jax.support import schema
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.training.settings import Settings

# Trials must share these, or their scores could not be compared.
_SHARED = ("seed", "method.name", "data.split_seed", "data.validation", "data.num_validation", "data.test")
_FORMS = 'a list of choices, {"low": A, "high": B} with "log": true or without, or {"factor": F}'
_RANDOM_TRIALS = 8


def resolve(space: SearchSpace, settings: Settings) -> SearchSpace:
    """With each factor turned into a range. A value of 0 cannot be scaled, so its key is left out."""
    config = flatten_dict(settings.to_dict(), sep=".")
    resolved = SearchSpace()
    for key, options in space.items():
        if key not in config:
            raise unknown("key in the search space", key, config)
        if key in _SHARED:
            raise UserError(f"The search space holds {key}, which all trials must share.")
        match options, config[key]:
            case ([_, *_], _):
                resolved[key] = options
            case ({"low": int() | float() as low, "high": int() | float() as high, **rest}, _) if (
                rest in ({}, {"log": False}, {"log": True}) and low < high and (low > 0 or not rest.get("log"))
            ):
                resolved[key] = {"low": low, "high": high, "log": bool(rest.get("log"))}
            case ({"factor": factor, **rest}, int() | float() as value) if not rest:
                factor = schema.convert(f"The factor of {key}", factor, schema.Positive)
                if factor <= 1:
                    raise UserError(f"The factor of {key} must be above 1.")
                low = value / factor
                high = value * factor
                low, high = (max(1, round(low)), round(high)) if isinstance(value, int) else (low, high)
                resolved |= {key: {"low": low, "high": high, "log": True}} if value else {}
            case _:
                raise UserError(
                    f"The search space gives {key} as {options!r}. It must be {_FORMS}, with 0 < A < B for log."
                )
    if not resolved:
        raise UserError("The search space is empty.")
    for key, options in resolved.items():
        for value in options if isinstance(options, list) else (options["low"], options["high"]):
            override(settings.to_dict(), {key: value})  # refuses what the key does not take
    return resolved


def suggest(space: SearchSpace, settings: Settings, trials: list[dict[str, Any]]) -> dict[str, Any]:
    """The values of the next trial. The first has the config's own, so tuning never ends below where it began."""
    config = flatten_dict(settings.to_dict(), sep=".")
    if not trials:
        return {key: config[key] for key in space}
    distributions = {key: _distribution(options, config[key]) for key, options in space.items()}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=(settings.seed + len(trials)) % 2**32)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for trial in trials:
        if trial["state"] != "running" and all(_holds(space[key], value) for key, value in trial["values"].items()):
            # A failure scores 0 here. The sampler would pass over a failed trial, and try the like again.
            known = {"params": trial["values"], "value": trial.get("validation_top1", 0)}
            study.add_trial(optuna.trial.create_trial(distributions=distributions, **known))
    values = study.ask(distributions).params
    return {key: _rounded(values[key], options) for key, options in space.items()}


def _distribution(options: Any, current: Any) -> BaseDistribution:
    if isinstance(options, list):
        return CategoricalDistribution(options)
    return FloatDistribution(**options) if isinstance(current, float) else IntDistribution(**options)


def _holds(options: Any, value: Any) -> bool:
    if isinstance(options, list):
        return value in options
    return not isinstance(value, str) and options["low"] <= value <= options["high"]


def _rounded(value: Any, options: Any) -> Any:
    """To three digits, so that the value can be read and typed."""
    if isinstance(options, list) or not isinstance(value, float):
        return value
    short = float(f"{value:.3g}")
    return short if _holds(options, short) else value
