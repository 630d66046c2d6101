"""Settings as a user asked for them. In a directory that holds a run, only what the user typed can conflict."""

import dataclasses
import logging
from collections.abc import Iterable

from coaching_jax.configs import PRESETS, preset_methods, preset_values
from coaching_jax.training.settings import FREE_KEYS, Settings

logger = logging.getLogger(__name__)

_IDENTITY = ("method.name", "data.name")  # a run that differs in these is another run, whoever set them


@dataclasses.dataclass(frozen=True)
class RequestedSettings:
    settings: Settings
    typed: frozenset[str]  # the other keys hold defaults, which may change from release to release

    def with_typed(self, settings: Settings, keys: Iterable[str]) -> "RequestedSettings":
        return RequestedSettings(settings, self.typed.union(keys))

    def resuming(self, stored: Settings | None) -> Settings:
        """Returns the settings for a directory that was started with `stored`. Defaults yield to the stored values."""
        if stored is None or not self.could_have_started(stored):
            return self.settings
        now = self.settings.to_flat_dict()
        kept = {
            key: value
            for key, value in stored.to_flat_dict().items()
            if key not in self.typed and key not in FREE_KEYS and value != now[key]
        }
        if kept:
            values = ", ".join(f"{key}={value}" for key, value in kept.items())
            logger.warning("Keeping the settings that this directory was started with: %s.", values)
        return Settings.from_dict(now | kept)

    def could_have_started(self, stored: Settings) -> bool:
        before = stored.to_flat_dict()
        now = self.settings.to_flat_dict()
        if any(before[key] != now[key] for key in _IDENTITY):
            return False
        if stored.preset:
            return stored.preset == self.settings.preset
        # Not every stored run names its preset, and presets change. Such a run is of the one that it is nearest to.
        distances = {
            preset: self._distance(stored, preset) for preset in PRESETS if stored.method_name in preset_methods(preset)
        }
        return self.settings.preset not in distances or distances[self.settings.preset] == min(distances.values())

    def _distance(self, stored: Settings, preset: str) -> int:
        """Counts the keys in which the stored run differs from the preset, among those that the user did not type."""
        values = preset_values(preset, stored.method_name)
        return sum(value != values[key] for key, value in stored.to_flat_dict().items() if key not in self.typed)
