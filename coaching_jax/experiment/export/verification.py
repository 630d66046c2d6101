"""Runs an export in its own runtime, and compares it with the model."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy.special import softmax

from coaching_jax.experiment.export.samples import Samples, as_inputs
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.scores import wilson_interval
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

_BATCH_SIZE = 4
_TOLERANCE = 0.01  # in a probability. A larger difference is a fault of the translation, and not rounding
_NOTABLE_ACCURACY_LOSS = 0.01
_NOTABLE_DISAGREEMENT = 0.03
_LEAST_AGREEMENT = 0.8  # below it, a quantized file is another model


def verify(model: StoredModel, format: str, path: Path, samples: Samples, is_quantized: bool) -> dict[str, Any]:
    """Returns how closely the export at `path` agrees with the model. Raises if it is wrong."""
    pixels = samples.comparison.astype(model.input_type())
    expected = _probabilities(model, pixels)
    if format == "safetensors":
        exported = _probabilities(StoredModel.read(str(path), path), pixels)
    else:
        inputs = as_inputs(pixels, model.framing)
        batches = [inputs[start : start + _BATCH_SIZE] for start in range(0, len(inputs), _BATCH_SIZE)]
        run = _in_onnx_runtime if format == "onnx" else _in_tensorflow
        exported = np.concatenate(run(path, batches))

    difference = float(abs(expected - exported).max())
    if not difference <= (1 if is_quantized else _TOLERANCE):  # a NaN fails too
        raise UserError(f"As {format}, a probability is {difference:.2g} off the model's, so nothing was written.")
    agreement = float(np.mean(expected.argmax(axis=1) == exported.argmax(axis=1)))
    if is_quantized and wilson_interval(agreement, len(pixels))[1] < _LEAST_AGREEMENT:
        raise UserError(f"--quantize changes {1 - agreement:.0%} of the answers, so nothing was written.")
    compared_on = f"{len(pixels):,} {samples.description}"
    report = {"compared_on": compared_on, "agreement": agreement, "largest_difference": difference}
    if is_quantized and samples.labels is not None:
        before = report["model_top1"] = float(np.mean(expected.argmax(axis=1) == samples.labels))
        after = report["top1"] = float(np.mean(exported.argmax(axis=1) == samples.labels))
        if before - after > _NOTABLE_ACCURACY_LOSS:
            logger.warning("Warning: quantising has cost accuracy: %.1f%% became %.1f%%.", 100 * before, 100 * after)
    elif is_quantized and 1 - agreement > _NOTABLE_DISAGREEMENT:
        changed = 100 - 100 * agreement
        logger.warning("Warning: quantising may have cost accuracy: %.1f%% of the answers changed.", changed)
    return report


def _probabilities(model: StoredModel, pixels: np.ndarray) -> np.ndarray:
    return softmax(np.array([outputs.logits for _, outputs in Inference(model).stream(enumerate(pixels))]), axis=-1)


def _in_onnx_runtime(file: Path, batches: list[np.ndarray]) -> list[np.ndarray]:
    import onnxruntime

    session = onnxruntime.InferenceSession(file.read_bytes(), providers=["CPUExecutionProvider"])
    return [session.run(None, {"images": images})[0] for images in batches]


def _in_tensorflow(folder: Path, batches: list[np.ndarray]) -> list[np.ndarray]:
    from coaching_jax.data.tf import tf

    # TensorFlow's XLA aborts on flags that only JAX's knows. The link hides any brackets, which it takes for a glob.
    with mock.patch.dict(os.environ, XLA_FLAGS=""), tempfile.TemporaryDirectory() as plain:
        Path(plain, "model").symlink_to(folder)
        loaded = tf.saved_model.load(f"{plain}/model")
        serve = loaded.signatures["serving_default"]
        return [serve(images=tf.constant(images))["probabilities"].numpy() for images in batches]
