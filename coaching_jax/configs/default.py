"""What every preset starts from."""

from ml_collections import ConfigDict

from coaching_jax.settings import Settings


def get_config(method: str = "coaching") -> ConfigDict:
    return as_config(Settings.of_method(method))


def as_config(settings: Settings) -> ConfigDict:
    """Locked, so that a mistyped key is an error. Types are checked when the config is used."""
    return ConfigDict(settings.to_dict(), type_safe=False).lock()


def set_both(config: ConfigDict, **values: object) -> None:
    config.student.update(values)
    config.teacher.update(values)
