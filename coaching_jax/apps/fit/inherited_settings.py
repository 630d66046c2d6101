"""The settings that a fit takes over from the one that `--from` names: those that its user chose, and no defaults."""

from collections.abc import Mapping
from typing import Any

from flax.traverse_util import flatten_dict

from coaching_jax.apps.fit.parent import Parent
from coaching_jax.apps.fit.recipe import fit_settings, reason_to_refuse
from coaching_jax.experiment.configuration import settings_of_record

_CHOOSE_THE_MODEL = ("student.init", "student.freeze", "method.name", "data.image_size")


def with_inherited(overrides: Mapping[str, Any], parent: Parent) -> dict[str, Any]:
    """Returns `overrides` on top of the parent's own, without those that another recipe or method cannot take."""
    record = parent.record
    stored = settings_of_record(record, f"{parent.path}/config.json").to_flat_dict()
    typed = record["fit"]["typed"] if "typed" in record["fit"] else _probably_typed(record, stored)
    inherited = {key: stored[key] for key in ("student.init", *typed)}  # even if the default backbone has changed
    if overrides.get("method.name", stored["method.name"]) != stored["method.name"]:
        inherited = {key: value for key, value in inherited.items() if not key.startswith("method.")}
    both = inherited | dict(overrides)
    return {key: value for key, value in both.items() if key in overrides or not reason_to_refuse(key, both)}


def _probably_typed(record: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    """Earlier releases did not record which keys were typed. Version 3 had today's defaults, and 1 and 2 had others."""
    defaults = fit_settings({key: stored[key] for key in _CHOOSE_THE_MODEL}).to_flat_dict()
    has_todays_defaults = record["fit"].get("format_version", 1) >= 3
    candidates = flatten_dict(record, sep=".") if has_todays_defaults else ("student.arch", "seed")
    return [*_CHOOSE_THE_MODEL, *(key for key in candidates if key in stored and stored[key] != defaults[key])]
