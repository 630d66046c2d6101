"""What `coaching tune` may try for each key, in the form that a user's --space file has."""

from typing import Any

SearchSpace = dict[str, list[Any] | dict[str, Any]]  # a list holds choices


def between(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high}


def scaled(factor: float) -> dict[str, Any]:
    """From the config's own value divided by `factor`, to that value times `factor`."""
    return {"factor": factor}


def optimizer_of(role: str) -> SearchSpace:
    return {f"{role}.lr": scaled(4), f"{role}.weight_decay": scaled(5)}
