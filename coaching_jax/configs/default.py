"""What every preset starts from."""

from typing import TYPE_CHECKING

from ml_collections import ConfigDict

if TYPE_CHECKING:
    from coaching_jax.training.settings import Settings


def get_config(method: str = "coaching") -> ConfigDict:
    from coaching_jax.training.settings import Settings  # it imports JAX, which listing the presets does not need

    return as_config(Settings.of_method(method))


def as_config(settings: "Settings") -> ConfigDict:
    """Locked, so that a mistyped key is an error. Types are checked when the config is used."""
    return ConfigDict(settings.to_dict(), type_safe=False).lock()


def set_both(config: ConfigDict, **values: object) -> None:
    config.student.update(values)
    config.teacher.update(values)
