"""Runs an export in its own runtime, and compares it with the model."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy.special import softmax

from coaching_jax.experiment.export.outputs import output_shapes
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

Named = dict[str, np.ndarray]  # outputs, by their names


def verify(model: StoredModel, format: str, path: Path, samples: Samples, is_quantized: bool) -> dict[str, Any]:
    """Returns how closely the export at `path` agrees with the model. Raises if it is wrong."""
    pixels = samples.comparison.astype(model.input_type())
    model_outputs = _outputs_of_model(model, pixels)
    export_outputs = _outputs_of_export(model, format, path, pixels)
    expected = model_outputs["probabilities"]
    exported = export_outputs["probabilities"]

    difference = float(abs(expected - exported).max())
    if not difference <= (1 if is_quantized else _TOLERANCE):  # a NaN fails too
        raise UserError(f"As {format}, a probability is {difference:.2g} off the model's, so nothing was written.")
    agreement = float(np.mean(expected.argmax(axis=1) == exported.argmax(axis=1)))
    if is_quantized and wilson_interval(agreement, len(pixels))[1] < _LEAST_AGREEMENT:
        raise UserError(f"--quantize changes {1 - agreement:.0%} of the answers, so nothing was written.")
    compared_on = f"{len(pixels):,} {samples.description}"
    report = {"compared_on": compared_on, "agreement": agreement, "largest_difference": difference}
    if "novelty" in model_outputs:
        report |= _compare_novelty(model_outputs["novelty"], export_outputs["novelty"], format, is_quantized)
    if is_quantized and samples.labels is not None:
        before = report["model_top1"] = float(np.mean(expected.argmax(axis=1) == samples.labels))
        after = report["top1"] = float(np.mean(exported.argmax(axis=1) == samples.labels))
        if before - after > _NOTABLE_ACCURACY_LOSS:
            logger.warning("Warning: quantising has cost accuracy: %.1f%% became %.1f%%.", 100 * before, 100 * after)
    elif is_quantized and 1 - agreement > _NOTABLE_DISAGREEMENT:
        changed = 100 - 100 * agreement
        logger.warning("Warning: quantising may have cost accuracy: %.1f%% of the answers changed.", changed)
    return report


def _compare_novelty(expected: np.ndarray, exported: np.ndarray, format: str, is_quantized: bool) -> dict[str, float]:
    if not is_quantized and not np.allclose(exported, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise UserError(f"As {format}, a novelty is {abs(expected - exported).max():.2g} off, so nothing was written.")
    agreement = float(np.mean((expected > 1) == (exported > 1)))
    if is_quantized and 1 - agreement > _NOTABLE_DISAGREEMENT:
        logger.warning("Warning: quantising changes whether %.1f%% of the images are unknown.", 100 - 100 * agreement)
    return {"unknown_agreement": agreement, "largest_novelty_difference": float(abs(expected - exported).max())}


def _outputs_of_model(model: StoredModel, pixels: np.ndarray) -> Named:
    """Computes them as `predict` does."""
    outputs = [each for _, each in Inference(model).stream(enumerate(pixels))]
    named = {"probabilities": softmax(np.array([each.logits for each in outputs]), axis=-1)}
    if model.reference_features:
        named["novelty"] = model.reference_features.novelty(np.array([each.embeddings for each in outputs]))
    return named


def _outputs_of_export(model: StoredModel, format: str, path: Path, pixels: np.ndarray) -> Named:
    if format == "safetensors":
        return _outputs_of_model(StoredModel.read(str(path), path), pixels)
    inputs = as_inputs(pixels, model.framing)
    batches = [inputs[start : start + _BATCH_SIZE] for start in range(0, len(inputs), _BATCH_SIZE)]
    results = _in_onnx_runtime(path, batches) if format == "onnx" else _in_tensorflow(path, batches)
    return {name: np.concatenate([result[name] for result in results]) for name in output_shapes(model)}


def _in_onnx_runtime(file: Path, batches: list[np.ndarray]) -> list[Named]:
    import onnxruntime

    session = onnxruntime.InferenceSession(file.read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, {"images": images}), strict=True)) for images in batches]


def _in_tensorflow(folder: Path, batches: list[np.ndarray]) -> list[Named]:
    from coaching_jax.data.tf import tf

    # TensorFlow's XLA aborts on flags that only JAX's knows. The link hides any brackets, which it takes for a glob.
    with mock.patch.dict(os.environ, XLA_FLAGS=""), tempfile.TemporaryDirectory() as plain:
        Path(plain, "model").symlink_to(folder)
        loaded = tf.saved_model.load(f"{plain}/model")
        serve = loaded.signatures["serving_default"]
        return [tf.nest.map_structure(np.array, serve(images=tf.constant(images))) for images in batches]
