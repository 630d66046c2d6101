"""The functions of the Python interface, and the classifier that they return."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict
from scipy.special import softmax

from coaching_jax.data.formats import Data
from coaching_jax.data.images import as_input
from coaching_jax.data.settings import GIVEN_IN_PYTHON, Columns
from coaching_jax.experiment.choices import with_names
from coaching_jax.experiment.configuration import editable, load_settings, request_of_program, stored_settings
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models.network import Outputs
from coaching_jax.support import import_paths, process
from coaching_jax.support.json_files import read_json
from coaching_jax.support.paths import PathLike
from coaching_jax.training.loading import load_model
from coaching_jax.training.run_directory import RunDirectory


def get_config(name: PathLike, *, trust_code: bool = False) -> ConfigDict:
    """Returns a config to change and to pass to `train`.

    Args:
        name: `PRESET[:METHOD]`, `FILE.py` or a JSON file, such as a run's config.json.
        trust_code: whether to import the `module:Name`s in a file that a run or a study stored.

    Returns:
        Every key with its value. It is locked, so a mistyped key raises AttributeError. Setting `method.name` puts
        that method's keys in place of the last one's.

    Raises:
        ValueError: if there is no such preset, method or file, or a value is not allowed.
    """
    with _library_call(trust_code):
        return editable(load_settings(os.fspath(name)))


def train(
    config: ConfigDict | Mapping[str, Any],
    workdir: PathLike,
    data: Data | None = None,
    *,
    trust_code: bool = False,
    start_from: PathLike | None = None,
) -> dict[str, Any]:
    """Starts, resumes or finishes the run in `workdir`.

    Args:
        config: as `get_config` gives it, or a nested dict with some of its keys. `student.arch`, `teacher.arch`,
            `method.name` and `data.name` may be your own objects, or their import paths.
        workdir: a local directory or a `gs://` path.
        data: arrays in place of `data.name` and `data.path`: a pair of `images` and `labels`, or a dict of those and
            perhaps `unlabeled`, `validation_images`, `validation_labels`, `test_images`, `test_labels` and `classes`.
            Images have the shape (count, height, width[, channels]), and are uint8 or floats. Labels have the shape
            (count,), with -1 for an unlabeled image. The other `data.` keys still apply. Give it again to resume.
            A Hugging Face `Dataset` or `DatasetDict` serves too.
        trust_code: whether to import code that only a stored run or model names, such as that of `teacher.init`.
        start_from: `RUN[@STEP]`, to go on from that checkpoint of another run. Every key in `config` replaces that
            run's, so give only those to change, as in {"steps": 6000}.

    Returns:
        What results.json holds: the `step` of the delivered student, and its `validation` and `test` scores.

    Raises:
        ValueError: for a mistake in the config or the data.
        ArithmeticError: if training diverges.
        KeyboardInterrupt: after a signal, once the state is saved.
    """
    with _library_call(trust_code):
        from coaching_jax.experiment.train import train, train_from

        in_place = {} if data is None else {"data.name": GIVEN_IN_PYTHON, "data.path": ""}
        if start_from is not None:
            changes = with_names(flatten_dict(ConfigDict(config).to_dict(), sep=".")) | in_place
            return train_from(os.fspath(start_from), "", changes, workdir, data)
        request = request_of_program(ConfigDict(config).to_dict(), in_place)
        return train(request.resuming(stored_settings(workdir)), workdir, data=data)


def fit(
    labeled: Data | None = None,
    unlabeled: Data | None = None,
    *,
    test: Data | None = None,
    workdir: PathLike | None = None,
    config: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    classes: PathLike | Sequence[str] | Mapping[str, str] | None = None,
    quality: str | None = None,
    siglip: str | None = None,
    start_from: PathLike | None = None,
) -> "Classifier":
    """`coaching fit`: makes a classifier from your images. Each is a path, or uint8 of shape (height, width[, 1 or 3]).

    Args:
        labeled: the path of a data set, a Hugging Face one, or a pair of images and labels. -1 and None are no label.
        unlabeled: a folder, or images.
        test: as `labeled`. Without it, the verdict comes from cross-validation.
        workdir: where the fit is kept. Without one, only the cached features are kept.
        config: keys to change, as in {"data.image_size": 168}.
        trust_code: whether to import code that only a stored model names, such as that of `student.init`.
        classes: class names, a dict of names and descriptions, or a CSV file of those. With them, labels are optional.
        quality: "fast", or "best" to add SigLIP and the classes' names. None is "fast", and "best" with `classes`.
        siglip: `hf:FOLDER` for a copy of SigLIP on this machine, or `hf:REPO` for another of its kind.
        start_from: an earlier fit's `workdir`. Its labels, pool, test images, classes and settings are taken, and the
            other arguments are added to them. Arrays that it learned from must be given again.

    Returns:
        The classifier. The verdict is in its `results`.

    Raises:
        ValueError: for a mistake in the arguments or the labels.
        OSError: for a file that cannot be read or written.
    """
    with _library_call(trust_code), tempfile.TemporaryDirectory() as temporary:
        from coaching_jax.apps.fit import fitting, listing
        from coaching_jax.data.listing import Images

        overrides = flatten_dict(dict(config or {}), sep=".")
        arguments = listing.FitArguments(
            images=Images(labeled, unlabeled, test, Columns.of_overrides(overrides)),
            classes=classes,
            quality=quality,
            siglip=siglip,
            start_from=start_from,
            workdir=temporary if workdir is None else workdir,
            overrides=overrides,
        )
        fitting.fit(arguments, listing.list_inputs(arguments))
        return load(arguments.workdir, trust_code=trust_code)


def distill(
    model: PathLike,
    unlabeled: Data | None = None,
    *,
    labeled: Data | None = None,
    test: Data | None = None,
    workdir: PathLike,
    minutes: float | None = None,
    config: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> "Classifier":
    """`coaching distill`: trains a small network to imitate `model`. Images are given as to `fit`.

    Args:
        model: the teacher, as `load` takes it.
        unlabeled: the images to teach on. This and the next two default to the teacher's own, if it is a fit of files.
        labeled: labeled images to teach on.
        test: labeled images to score the teacher and the student on.
        workdir: where the student is kept, and resumed from.
        minutes: take as many steps as fit into this time.
        config: keys to change, as in {"student.init": "hf:timm/efficientnet_b0.ra_in1k"}.
        trust_code: whether to import code that only a stored model names.

    Returns:
        The student. The verdict is in its `results`.

    Raises:
        ValueError: for a mistake in the arguments or the labels.
        ArithmeticError: if training diverges.
        KeyboardInterrupt: after a signal, once the state is saved.
    """
    with _library_call(trust_code):
        from coaching_jax.apps.distill import distilling, listing
        from coaching_jax.data.listing import Images

        overrides = flatten_dict(dict(config or {}), sep=".")
        images = Images(labeled, unlabeled, test, Columns.of_overrides(overrides))
        arguments = listing.DistillArguments(
            model=os.fspath(model), images=images, workdir=workdir, minutes=minutes, overrides=overrides
        )
        distilling.distill(arguments, *listing.list_images(arguments))
        return load(workdir, trust_code=trust_code)


def suggest(
    unlabeled: PathLike | Sequence[PathLike],
    count: int,
    *,
    labeled: Data | None = None,
    config: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> list[str]:
    """`coaching suggest`: returns the images most worth labeling next.

    Args:
        unlabeled: a folder, or the paths of images.
        count: how many to return. There may be fewer.
        labeled: the labels so far, as `fit` takes them.
        config: keys to change, as for `fit`, whose cached features it shares.
        trust_code: whether to import code that only a stored model names.

    Returns:
        Their absolute paths, the best first. An array is named by its index, as `unlabeled[3]`.

    Raises:
        ValueError: for a mistake in the arguments or the labels.
    """
    with _library_call(trust_code):
        from coaching_jax.apps.suggest import suggest
        from coaching_jax.data.listing import Images, list_table

        overrides = flatten_dict(dict(config or {}), sep=".")
        return suggest(list_table(Images(labeled, unlabeled, None, Columns.of_overrides(overrides))), count, overrides)


def load(model: PathLike, *, trust_code: bool = False) -> "Classifier":
    """Opens a stored model.

    Args:
        model: a fit, `RUN[@STEP|@last|@best][:teacher]`, an exported safetensors file, or `hf:REPO`.
        trust_code: whether to import the model's network, if it names one by `module:Name`. Importing runs that code.

    Raises:
        ValueError: if it is no model, is damaged, or names code that is not trusted.
    """
    with _library_call(trust_code):
        return Classifier(load_model(os.fspath(model)), trust_code)


class Classifier:
    """A trained model, as `fit` or `load` returns it.

    An image is a path, or an array of shape (height, width[, channels]) of any size. Arrays are uint8, or floats for a
    model that learned from floats.
    """

    def __init__(self, model: StoredModel, trust_code: bool = False) -> None:
        model.check_classifies()
        self._model = model
        self._trust_code = trust_code
        self._inference = Inference(model)
        results = None if model.directory is None else RunDirectory(model.directory).results
        self._results = read_json(results) if results and results.exists() else {}

    @property
    def results(self) -> dict[str, Any]:
        """The results.json of the run or the fit that it came from. Empty if there is none."""
        return self._results

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, in the order of `predict_proba`'s columns."""
        return self._model.classes

    def predict(self, images: Iterable[PathLike | np.ndarray]) -> list[str]:
        """Returns the name of each image's most likely class. The argument and the errors are `predict_proba`'s."""
        return [self.classes[label] for label in self.predict_proba(images).argmax(axis=1)]

    def predict_proba(self, images: Iterable[PathLike | np.ndarray]) -> np.ndarray:
        """Returns the probability of each class.

        Args:
            images: several images, or one.

        Returns:
            float32, of shape (images, classes).

        Raises:
            ValueError: for a damaged file, or an array of another type or shape.
        """
        logits = [outputs.logits for outputs in self._outputs(images)]
        return softmax(np.array(logits, np.float32).reshape(-1, len(self.classes)), axis=-1)

    def embed(self, images: Iterable[PathLike | np.ndarray]) -> np.ndarray:
        """Returns the backbone's features, before a fit's projection. Images and errors are as in `predict_proba`.

        Returns:
            float32, of shape (images, features). Fits on the same frozen encoders give the same features.
        """
        embeddings = [outputs.embeddings for outputs in self._outputs(images)]
        return np.array(embeddings, np.float32).reshape(-1, self._model.embedding_width)

    def export(
        self,
        output: PathLike,
        format: str | None = None,
        *,
        quantize: str | None = None,
        images: PathLike | None = None,
    ) -> dict[str, Any]:
        """`coaching export`: writes the model for another runtime, and verifies it there.

        Args:
            output: a new file, or for a SavedModel a new folder.
            format: "safetensors", "savedmodel" or "onnx". None takes it from the suffix of `output`.
            quantize: "int8", for ONNX at a quarter of the size.
            images: a folder to calibrate `quantize` and to compare the export on. None is the model's own images.

        Returns:
            What the command prints, such as the `input`, the `outputs` and their `largest_difference`.

        Raises:
            ValueError: for a mistake in the arguments, an output that exists, or an export that differs from the model.
        """
        with _library_call(self._trust_code):
            from coaching_jax.experiment.export.exporting import export_model

            format = format or Path(output).suffix.lower().removeprefix(".")
            folder = None if images is None else os.fspath(images)
            return export_model(self._model, format, os.fspath(output), quantize, folder)

    def _outputs(self, images: Iterable[PathLike | np.ndarray]) -> Iterator[Outputs]:
        batch: Iterable[Any] = [images] if self._is_single_image(images) else images
        framed = ((None, as_input(image, self._model.framing)) for image in batch)
        return (outputs for _, outputs in self._inference.stream(framed))

    def _is_single_image(self, images: object) -> bool:
        if isinstance(images, np.ndarray):
            return images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (1, 3, self._model.framing.channels))
        return isinstance(images, str | os.PathLike)


@contextlib.contextmanager
def _library_call(trust_code: bool) -> Iterator[None]:
    with import_paths.trusting(trust_code), process.quiet_orbax():
        yield
