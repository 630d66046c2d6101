"""Computes what the report shows of a run's images: the model's findings, and a batch in its weak and strong views."""

import base64
import dataclasses
import io
from typing import Any

import jax
import numpy as np
from PIL import Image

from coaching_jax.augment.views import AugmentSettings, strong_view, weak_view
from coaching_jax.data.collection import Collection
from coaching_jax.data.evaluation_set import EvaluationSet, evaluation_sets
from coaching_jax.data.images import decode
from coaching_jax.data.opening import open_roles
from coaching_jax.data.roles import Roles
from coaching_jax.data.settings import DataSettings, Framing
from coaching_jax.data.source import Summary
from coaching_jax.data.split_file import choose_split
from coaching_jax.data.splits import Split
from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.experiment.findings import SHOWN, PredictedImages, findings
from coaching_jax.inference import review
from coaching_jax.inference.forward import Inference, Predictions
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError
from coaching_jax.support.model_names import TEACHER
from coaching_jax.training.loading import load_model
from coaching_jax.training.run_directory import RunDirectory

_MAX_PIXELS = 10_000 * 32**2  # to predict on, in each set
_MIN_IMAGES = 500
_NUM_VIEWS = 10
_THUMBNAIL_SIZE = 96


def inspect(run: RunDirectory) -> dict[str, Any]:
    """Returns what a fit stores in findings.json, and the `views`. An ordinary run stores neither."""
    record = run.read_record()
    settings = settings_of_record(record, run.config)
    model = load_model(str(run.path))
    sets = _sets_as_trained(settings.data, record, model.framing)
    if not run.results.exists():  # a look at its test images could still steer the run
        sets.pop("test", None)

    def predicted(name: str, predictions: Predictions, rows: Any = slice(None)) -> PredictedImages:
        indices = predictions.indices[rows]
        return PredictedImages(sets[name].collection, indices, predictions.logits[rows], model.framing)

    scored_on = next(name for name in ("test", "validation", "labeled") if name in sets)
    labeled = _predict(model, sets["labeled"])
    unlabeled = _predict(model, sets["unlabeled"])
    has_teacher = "teacher" in settings.networks
    pseudo_labeled = _predict(load_model(f"{run.path}{TEACHER}"), sets["unlabeled"]) if has_teacher else unlabeled
    outliers = review.farthest_first(unlabeled.features, labeled.features)[:SHOWN]
    found = findings(
        model.classes,
        scored_on=f"{scored_on} images",
        scored=predicted(scored_on, _predict(model, sets[scored_on])),
        labeled=predicted("labeled", labeled),
        predicted_by="teacher" if has_teacher else "model",
        unlabeled=predicted("unlabeled", pseudo_labeled),
        outliers=predicted("unlabeled", unlabeled, outliers),
    )
    as_trained = dataclasses.replace(model.framing, size=settings.data.image_size, crop=1)
    shown = sets["unlabeled"] if len(sets["unlabeled"].indices) else sets["labeled"]
    return found | {"views": _views(shown, as_trained, settings.augment)}


def _predict(model: StoredModel, images: EvaluationSet) -> Predictions:
    """Predicts on all the images, or on an evenly spaced sample of a large set."""
    limit = max(_MIN_IMAGES, _MAX_PIXELS // model.framing.size**2)
    rows = np.linspace(0, len(images.indices) - 1, min(limit, len(images.indices))).astype(int)
    return Inference(model).predict(images.collection, images.indices[rows], images.damage)


def _sets_as_trained(data: DataSettings, record: dict[str, Any], framing: Framing) -> dict[str, EvaluationSet]:
    roles = open_roles(data, record=record)
    (train,) = roles.labeled
    parts = _split_as_trained(roles, data, record["split"])
    sets = evaluation_sets(roles, parts, framing)
    if any(map(len, roles.unlabeled)):
        return sets | {"unlabeled": EvaluationSet.of(max(roles.unlabeled, key=len), framing)}
    return sets | {"unlabeled": EvaluationSet.of(train, framing, np.setdiff1d(parts.pool, parts.labeled))}


def _split_as_trained(roles: Roles, data: DataSettings, stored: dict[str, Any]) -> Split:
    """Splits the data again, and checks the result against the run's stored fingerprint."""
    (train,) = roles.labeled
    parts = choose_split(roles, data)
    if Summary.of(Roles([train]), parts).fingerprint == stored["fingerprint"]:
        return parts
    if "damaged" in stored["skipped"]:  # a run that decodes all its images at the start splits only the undamaged ones
        whole = train.decoded(Framing(1))
        parts = choose_split(roles, data, whole)
        if Summary.of(Roles([whole]), parts).fingerprint == stored["fingerprint"]:
            return parts.within(whole.kept)
    raise UserError(f"{train.origin} has changed since the run was trained.")


def _views(pool: EvaluationSet, framing: Framing, augment: AugmentSettings) -> dict[str, list[str]]:
    """Returns a row of PNG files in base64 for each view. `framing` is the one that training used."""
    indices = pool.indices[:: max(1, len(pool.indices) // _NUM_VIEWS)][:_NUM_VIEWS]
    originals = pool.collection.decoded(framing, indices, pool.damage)
    if not len(originals):
        return {}
    pixels = originals.pixels
    if augment.crop == "inception":
        pixels = _inception_crops(pool.collection, originals.kept, framing)
    weak_key, strong_key = jax.random.split(jax.random.key(0))
    rows = {
        "Image": originals.pixels,
        "Weak": jax.jit(weak_view, static_argnums=1)(pixels, augment, weak_key),
        "Strong": jax.jit(strong_view, static_argnums=1)(pixels, augment, strong_key),
    }
    return {title: [_png(image) for image in np.asarray(row)] for title, row in rows.items()}


def _inception_crops(collection: Collection, indices: np.ndarray, framing: Framing) -> np.ndarray:
    from coaching_jax.data.tf.pipeline import Cropper

    cropper = Cropper(framing, inception=True)
    decoded = [np.asarray(decode(content, framing.depth)) for content in collection.read(indices.tolist())]
    return np.stack([cropper.crop(image, np.array([0, seed])) for seed, image in enumerate(decoded)])


def _png(pixels: np.ndarray) -> str:
    """An image with other than three channels is shown as their mean."""
    if pixels.shape[-1] != 3:
        pixels = pixels.mean(axis=-1)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    content = io.BytesIO()
    image.save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()
