"""The Python interface. Everything that the package does not export from its top level is private."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from coaching_jax import experiment
from coaching_jax.configs.default import as_config
from coaching_jax.configuration import config_of_record, load_settings
from coaching_jax.data.images import as_input
from coaching_jax.paths import PathLike
from coaching_jax.settings import Settings
from coaching_jax.training.evaluation import batch_size_per_device
from coaching_jax.training.stored_model import StoredModel, load_model


def get_config(name: PathLike) -> ConfigDict:
    """The config of `PRESET[:METHOD]`, `FILE.py` or `config.json`, to change and to pass to `train`."""
    return as_config(load_settings(os.fspath(name)))


def train(config: ConfigDict | Mapping[str, Any], workdir: PathLike) -> dict[str, Any]:
    """Starts, resumes or finishes the run in `workdir`, and returns what its results.json holds.

    Raises ValueError for a mistake in the config or the data, and ArithmeticError if training diverges.
    """
    return experiment.train(Settings.from_dict(config_of_record(ConfigDict(config).to_dict())), workdir)


def load(model: PathLike) -> "Classifier":
    """The model of a run directory, `RUN:teacher` or `hf:REPO`."""
    return Classifier(load_model(os.fspath(model)))


class Classifier:
    """A trained model, as `load` returns it.

    Images are paths, or uint8 arrays of shape (height, width) or (height, width, 1 or 3), of any size.
    """

    def __init__(self, model: StoredModel) -> None:
        network, weights = model.network()
        self._classes, self._framing, self._weights = model.classes, model.framing, jax.device_put(weights)
        self._probabilities = jax.jit(lambda weights, x: jax.nn.softmax(network.predict(weights, x / 255)))

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, in the order of `predict_proba`'s columns."""
        return self._classes

    def predict(self, images: Iterable[PathLike | np.ndarray]) -> list[str]:
        """The name of each image's most likely class."""
        return [self.classes[label] for label in self.predict_proba(images).argmax(axis=1)]

    def predict_proba(self, images: Iterable[PathLike | np.ndarray]) -> np.ndarray:
        """One row of class probabilities for each image."""
        is_one_array = isinstance(images, np.ndarray) and images.shape[2:] in ((), (1,), (3,)) and images.ndim > 1
        listed: list[Any] = [images] if is_one_array or isinstance(images, str | os.PathLike) else list(images)
        size = batch_size_per_device(self._framing.size)
        rows = [np.empty((0, len(self.classes)), np.float32)]
        for start in range(0, len(listed), size):
            batch = np.stack([as_input(image, self._framing) for image in listed[start : start + size]])
            # Padding to a power of two keeps the number of compilations small.
            padded = np.resize(batch, (1 << (len(batch) - 1).bit_length(), *batch.shape[1:]))
            rows.append(np.asarray(self._probabilities(self._weights, padded))[: len(batch)])
        return np.concatenate(rows)
