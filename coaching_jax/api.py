"""The Python interface. Everything that the package does not export from its top level is private."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from coaching_jax import experiment
from coaching_jax.configs.default import as_config
from coaching_jax.configuration import config_of_record, load_settings, request_of_program, stored_settings
from coaching_jax.data.images import as_input
from coaching_jax.json_files import read_json
from coaching_jax.paths import PathLike
from coaching_jax.training.inference import Inference
from coaching_jax.training.stored_model import StoredModel, load_model


def get_config(name: PathLike) -> ConfigDict:
    """The config of `PRESET[:METHOD]`, `FILE.py` or `config.json`, to change and to pass to `train`."""
    return as_config(load_settings(os.fspath(name)))


def train(config: ConfigDict | Mapping[str, Any], workdir: PathLike) -> dict[str, Any]:
    """Starts, resumes or finishes the run in `workdir`, and returns what its results.json holds.

    Raises ValueError for a mistake in the config or the data, and ArithmeticError if training diverges.
    """
    request = request_of_program(config_of_record(ConfigDict(config).to_dict()), {})
    return experiment.train(request.resuming(stored_settings(workdir)), workdir)


def fit(
    labeled: PathLike | tuple[Sequence[Any], Sequence[Any]],
    unlabeled: PathLike | Sequence[Any] | None = None,
    *,
    test: PathLike | tuple[Sequence[Any], Sequence[Any]] | None = None,
    workdir: PathLike | None = None,
    config: Mapping[str, Any] | None = None,
) -> "Classifier":
    """`coaching fit`. The verdict is in the classifier's `results`.

    `labeled` and `test` are class folders, a CSV file, or a pair of images and their labels. `unlabeled` is a folder
    or images. An image is a path or a uint8 array. `config` holds keys to change, as in {"data.image_size": 168}.
    Without a `workdir`, only the features are kept. Raises ValueError for a mistake, or OSError for a file.
    """
    from coaching_jax.workflows.fit import fitting

    with tempfile.TemporaryDirectory() as temporary:
        directory = temporary if workdir is None else workdir
        fitting.fit(labeled, unlabeled, test, directory, flatten_dict(dict(config or {}), sep="."))
        return load(directory)


def load(model: PathLike) -> "Classifier":
    """The model of a run directory, `RUN:teacher`, an exported safetensors file or `hf:REPO`."""
    return Classifier(load_model(os.fspath(model)))


class Classifier:
    """A trained model, as `fit` or `load` returns it.

    Images are paths, or uint8 arrays of shape (height, width) or (height, width, 1 or 3), of any size.
    """

    def __init__(self, model: StoredModel) -> None:
        self._classes, self._framing, self._inference = model.classes, model.framing, Inference.of_probabilities(model)
        self._results = read_json(model.run.results) if model.run and model.run.results.exists() else {}

    @property
    def results(self) -> dict[str, Any]:
        """The results.json of the run or the fit that it came from. Empty if there is none."""
        return self._results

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
        each: Iterable[Any] = [images] if is_one_array or isinstance(images, str | os.PathLike) else images
        rows = [row for _, row in self._inference((None, as_input(image, self._framing)) for image in each)]
        return np.array(rows, np.float32).reshape(-1, len(self.classes))
