"""Quantizes an ONNX file to 8 bits with ONNX Runtime's static quantization, calibrated on the user's images.

Only the weights and inputs of the large layers are quantized. The small and the depthwise layers hold a twentieth of
a MobileNet's weights, and with those in 8 bits too it answers at random.
"""

import logging
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from coaching_jax.support import process

_LAYERS = ["Conv", "MatMul"]
_MIN_WEIGHTS = 4096


class _CalibrationImages(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._remaining = ({"images": image[None]} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._remaining, None)


def quantize_in_place(file: Path, images: np.ndarray) -> None:
    model = _simplified(file)
    sizes = {weights.name: math.prod(weights.dims) for weights in model.graph.initializer}
    classifying = _needed_for(model.graph, "probabilities")  # the reference features of `novelty` stay as they are
    large = []
    for number, node in enumerate(model.graph.node):
        node.name = f"node{number}"
        is_grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
        is_layer = node.op_type in _LAYERS and node.output[0] in classifying
        if is_layer and not is_grouped and sizes.get(node.input[1], 0) >= _MIN_WEIGHTS:
            large.append(node.name)
    if not large:
        return
    # ONNX Runtime logs advice for its own programmers through the root logger.
    with process.filtered_log(logging.getLogger(), lambda record: record.levelno >= logging.ERROR):
        quantization.quantize_static(
            model,
            file,
            _CalibrationImages(images),
            op_types_to_quantize=_LAYERS,
            nodes_to_quantize=large,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # With int8 weights, x86 without VNNI adds pairs of products in 16 bits, which saturate.
            weight_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": _LAYERS},
        )


def _needed_for(graph: onnx.GraphProto, output: str) -> set[str]:
    """Returns the names of the values that an output depends on. A graph's nodes are in topological order."""
    needed = {output}
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
    return needed


def _simplified(file: Path) -> onnx.ModelProto:
    """Loads the model, with its biases fused into the convolutions and the transposes between them removed."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(file.with_name("simplified.onnx"))
    # The quantizer fails on the Gemm nodes that MatMulAddFusion makes.
    onnxruntime.InferenceSession(
        file.read_bytes(), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )
    model = onnx.load(options.optimized_model_filepath)
    standard = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    return model
