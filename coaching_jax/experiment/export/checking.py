"""Runs an export in its own runtime, and compares it with the model."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy.special import softmax

from coaching_jax.data.settings import Framing
from coaching_jax.experiment.export.samples import Samples
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

_AT_A_TIME = 4
_ROUNDING = 0.01  # in a probability. More than this is a fault of the translation
_NOTABLE_LOSS = 0.01
_NOTABLE_DISAGREEMENT = 0.03


def compare(model: StoredModel, format: str, path: Path, samples: Samples, is_quantised: bool) -> dict[str, Any]:
    pixels = samples.compared.astype(model.input_type())
    ours = _probabilities(model, pixels)
    if format == "safetensors":
        theirs = _probabilities(StoredModel.read(str(path), path), pixels)
    else:
        inputs = as_inputs(pixels, model.framing)
        batches = [inputs[start : start + _AT_A_TIME] for start in range(0, len(inputs), _AT_A_TIME)]
        theirs = np.concatenate(_in_onnx_runtime(path, batches) if format == "onnx" else _in_tensorflow(path, batches))
    difference = float(abs(ours - theirs).max())
    if not difference <= (1 if is_quantised else _ROUNDING):
        raise UserError(f"As {format}, a probability is {difference:.2g} off the model's, so nothing was written.")
    agreement = float(np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1)))
    found = {"compared_on": f"{len(ours):,} {samples.origin}", "agreement": agreement}
    found |= {"largest_difference": difference}
    if is_quantised and samples.labels is not None:
        before, after = (float(np.mean(each.argmax(axis=1) == samples.labels)) for each in (ours, theirs))
        found |= {"model_top1": before, "top1": after}
        if before - after > _NOTABLE_LOSS:
            logger.warning("Warning: quantising has cost accuracy: %.1f%% became %.1f%%.", 100 * before, 100 * after)
    elif is_quantised and 1 - agreement > _NOTABLE_DISAGREEMENT:
        logger.warning(
            "Warning: quantising may have cost accuracy: %.1f%% of the answers changed.", 100 - 100 * agreement
        )
    return found


def as_inputs(pixels: np.ndarray, framing: Framing) -> np.ndarray:
    """An export takes uint8, or floats in the user's own units."""
    if framing.levels is None:
        return pixels.astype(np.uint8)
    black, white = framing.levels
    return (black + pixels * ((white - black) / 255)).astype(np.float32)


def _probabilities(model: StoredModel, pixels: np.ndarray) -> np.ndarray:
    return softmax(np.array([outputs.logits for _, outputs in Inference(model).stream(enumerate(pixels))]), axis=-1)


def _in_onnx_runtime(file: Path, batches: list[np.ndarray]) -> list[np.ndarray]:
    import onnxruntime

    session = onnxruntime.InferenceSession(file.read_bytes(), providers=["CPUExecutionProvider"])
    return [session.run(None, {"images": images})[0] for images in batches]


def _in_tensorflow(folder: Path, batches: list[np.ndarray]) -> list[np.ndarray]:
    from coaching_jax.data.tf import tf

    # TensorFlow's own XLA aborts at a flag that only JAX's knows, and it takes brackets in a path for a pattern.
    with mock.patch.dict(os.environ, XLA_FLAGS=""), tempfile.TemporaryDirectory() as plain:
        Path(plain, "model").symlink_to(folder)
        loaded = tf.saved_model.load(f"{plain}/model")
        serve = loaded.signatures["serving_default"]
        return [serve(images=tf.constant(images))["probabilities"].numpy() for images in batches]
