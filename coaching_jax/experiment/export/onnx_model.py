"""ONNX, translated from the network's jaxpr, so that no network is described a second time.

tf2onnx cannot read what jax2tf writes, and jax2onnx pins an old Orbax. This covers what our networks use.
"""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, JaxprEqn

from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError

FORMAT_VERSION = 1
_OPSET = 17
_ADVICE = "Export it with --format=savedmodel."
_SAME = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "max": "Max",
    "min": "Min",
    "ge": "GreaterOrEqual",
    "exp": "Exp",
    "erf": "Erf",
    "tanh": "Tanh",
    "logistic": "Sigmoid",
    "stop_gradient": "Identity",
}
_LOOPS = ("scan", "while")
Value = str | np.ndarray  # a node's output, or a constant


def encode_onnx(model: StoredModel) -> bytes:
    network, weights = model.network()
    image = (model.framing.size, model.framing.size, model.framing.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *image), model.input_type())

    def probabilities(weights: Any, images: jax.Array) -> jax.Array:
        return network.probabilities(weights, model.framing.to_pixels(images))

    try:
        traced = jax.make_jaxpr(probabilities)(weights, images)
    except TypeError as error:
        raise UserError(
            f"{model.arch} needs a batch of a fixed length, as `len(x)` does: {error}. {_ADVICE}"
        ) from error
    graph = _Graph()
    (result,) = graph.call(traced, [*map(np.asarray, jax.tree.leaves(weights)), "images"])
    graph.nodes.append(onnx.helper.make_node("Identity", [str(result)], ["probabilities"]))
    input_type = onnx.helper.np_dtype_to_tensor_dtype(images.dtype)
    inputs = [onnx.helper.make_tensor_value_info("images", input_type, ["batch", *image])]
    outputs = [
        onnx.helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", len(model.classes)])
    ]
    exported = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(graph.nodes, model.arch, inputs, outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        producer_name="coaching-jax",
    )
    about = {"classes": json.dumps(model.classes), "resizing": model.framing.in_words()}
    about["framing"] = json.dumps(dataclasses.asdict(model.framing))
    onnx.helper.set_model_props(exported, {**about, "format_version": str(FORMAT_VERSION)})
    return exported.SerializeToString()


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"v{number}" for number in itertools.count())

    def call(self, function: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = function.jaxpr
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(np.asarray, function.consts), *arguments], strict=True)
        )

        def read(variables: Sequence[Any]) -> list[Value]:
            return [np.asarray(v.val, v.aval.dtype) if hasattr(v, "val") else known[v] for v in variables]

        for equation in jaxpr.eqns:
            inputs = read(equation.invars)
            shapes = [variable.aval.shape for variable in equation.outvars]  # type: ignore[attr-defined]
            inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
            if equation.params.get(
                "branches_platforms"
            ):  # its first input is the platform, and its last branch is for any
                outputs = self.call(equation.params["branches"][-1], inputs[1:])
            elif inner and _is_hard_swish(equation) and isinstance(inputs[0], str):
                outputs = [self._node("HardSwish", inputs[0])]
            elif inner and equation.primitive.name not in _LOOPS:
                outputs = self.call(inner, inputs)
            elif any(isinstance(value, str) for value in inputs) or any(map(jax.export.is_symbolic_dim, shapes[0])):
                outputs = [self._translate(equation, inputs, shapes[0])]
            else:  # of the weights alone
                outputs = [np.asarray(equation.primitive.bind(*inputs, **equation.params))]
            known |= zip(equation.outvars, outputs, strict=True)
        return read(jaxpr.outvars)

    def _translate(self, equation: JaxprEqn, inputs: list[Value], shape: tuple[Any, ...]) -> str:
        x = inputs[0]
        params = equation.params
        node = self._node
        name = equation.primitive.name
        match name:
            case _ if name in _SAME:
                return node(_SAME[name], *inputs)
            case "convert_element_type":
                return node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(params["new_dtype"]))
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", x))
            case "square" | "integer_pow" if params.get("y", 2) == 2:
                return node("Mul", x, x)
            case "select_n" if len(inputs) == 3:
                return node("Where", x, inputs[2], inputs[1])
            case "reshape" | "squeeze":
                return node("Reshape", x, self._shape(shape))
            case "broadcast_in_dim":
                added = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
                return node("Expand", node("Unsqueeze", x, np.array(added)) if added else x, self._shape(shape))
            case "transpose":
                return node("Transpose", x, perm=params["permutation"])
            case "concatenate":
                return node("Concat", *inputs, axis=params["dimension"])
            case "slice" if set(params["strides"] or [1]) == {1}:
                return node("Slice", x, self._shape(params["start_indices"]), self._shape(params["limit_indices"]))
            case "rev":
                axes = np.array(params["dimensions"], np.int64)
                backwards = np.full_like(axes, -1)
                return node("Slice", x, backwards, np.full_like(axes, np.iinfo(np.int64).min), axes, backwards)
            case "reduce_sum":
                return node("ReduceSum", x, np.array(params["axes"]), keepdims=0)
            case "reduce_max":
                return node("ReduceMax", x, axes=params["axes"], keepdims=0)
            case "dot_general" if _is_matmul(equation):
                return node("MatMul", *inputs)
            case "conv_general_dilated" if _is_plain_convolution(params) and not isinstance(inputs[1], str):
                return self._channels_first(
                    "Conv",
                    x,
                    np.transpose(inputs[1], (3, 2, 0, 1)),
                    strides=params["window_strides"],
                    pads=np.ravel(params["padding"], "F").tolist(),
                    dilations=params["rhs_dilation"],
                    group=params["feature_group_count"],
                )
            case "reduce_window_max" if _is_plain_pool(params):
                return self._channels_first(
                    "MaxPool",
                    x,
                    kernel_shape=params["window_dimensions"][1:3],
                    strides=params["window_strides"][1:3],
                    pads=np.ravel(params["padding"][1:3], "F").tolist(),
                )
        raise UserError(f"The network uses `{name}` in a way that is not translated to ONNX. {_ADVICE}")

    def _channels_first(self, operation: str, images: Value, *others: Value, **attributes: Any) -> str:
        result = self._node(operation, self._node("Transpose", images, perm=(0, 3, 1, 2)), *others, **attributes)
        return self._node("Transpose", result, perm=(0, 2, 3, 1))

    def _shape(self, sizes: Sequence[Any]) -> Value:
        """Only the first size may be the batch's."""
        unknown = [(axis, str(size)) for axis, size in enumerate(sizes) if jax.export.is_symbolic_dim(size)]
        if unknown not in ([], [(0, "batch")]):
            raise UserError(f"The network moves or merges the batch's axis, which is not translated to ONNX. {_ADVICE}")
        if not unknown:
            return np.array(sizes, np.int64)
        return self._node("Concat", self._node("Shape", "images", end=1), np.array(sizes[1:], np.int64), axis=0)

    def _node(self, operation: str, *inputs: Value, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(onnx.helper.make_node(operation, names, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: np.ndarray) -> str:
        self.constants.append(onnx.numpy_helper.from_array(value, next(self._names)))
        return self.constants[-1].name


def _is_hard_swish(equation: JaxprEqn) -> bool:
    """Runtimes have one kernel for it, in place of five."""
    return equation.params.get("name") == "hard_silu"


def _is_matmul(equation: Any) -> bool:
    contracted, (batch, other_batch) = equation.params["dimension_numbers"]
    left, right = (variable.aval.ndim for variable in equation.invars)
    leading = tuple(range(right - 2))
    is_batched_alike = tuple(batch) == tuple(other_batch) == leading and (not leading or left == right)
    return is_batched_alike and tuple(map(tuple, contracted)) == ((left - 1,), (len(batch),))


def _is_plain_convolution(params: dict[str, Any]) -> bool:
    """Over two axes, with the channels last, and not transposed."""
    channels_last = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    is_transposed = set(params["lhs_dilation"]) != {1}
    return (
        tuple(params["dimension_numbers"]) == channels_last and not is_transposed and params["batch_group_count"] == 1
    )


def _is_plain_pool(params: dict[str, Any]) -> bool:
    window = params["window_dimensions"]
    is_dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
    return len(window) == 4 and window[0] == window[3] == 1 and not is_dilated
