"""The config that a Python caller changes."""

from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from coaching_jax.configs.default import as_config
from coaching_jax.experiment.configuration import override
from coaching_jax.training.settings import Settings


def editable(settings: Settings) -> ConfigDict:
    """Locked, so that a mistyped key is an error."""
    config = as_config(settings)
    config.method = _MethodKeys(config.method.to_dict(), type_safe=False).lock()
    return config


class _MethodKeys(ConfigDict):
    """Setting `name` puts that method's keys in place of the last one's."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "name" or not self.is_locked:
            return super().__setitem__(key, value)
        current = flatten_dict({"method": self.to_dict()}, sep=".")
        chosen = override(current, {"method.name": value}).to_dict()["method"]
        with self.unlocked():
            for old in list(self):
                del self[old]
            self.update(chosen)
