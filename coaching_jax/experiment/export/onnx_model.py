"""Translates a network's jaxpr to ONNX, so that no network has to be described a second time.

tf2onnx cannot read what jax2tf writes, and jax2onnx pins an old Orbax. This covers what our networks use.
"""

import dataclasses
import itertools
import json
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from onnx import helper

from coaching_jax.experiment.export.outputs import exported_function, output_shapes
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError

FORMAT_VERSION = 1
_OPSET = 17
_ADVICE = "Export it with --format=savedmodel."
_ELEMENTWISE = {  # JAX's primitive, and ONNX's operator
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "max": "Max",
    "min": "Min",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "erf": "Erf",
    "tanh": "Tanh",
    "logistic": "Sigmoid",
    "copy": "Identity",
    "stop_gradient": "Identity",
}
Value = str | np.ndarray  # the name of a node's output, or a constant


def encode_onnx(model: StoredModel) -> bytes:
    network, weights = model.network()
    image = (model.framing.size, model.framing.size, model.framing.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *image), model.input_type())
    try:
        traced = jax.make_jaxpr(exported_function(model, network))(weights, images)
    except TypeError as error:
        problem = f"{model.arch} needs a batch of a fixed length, as `len(x)` does: {error}."
        raise UserError(f"{problem} {_ADVICE}") from error
    graph = _Graph(batch=images.shape[0])
    results = graph.call(traced, [*map(np.asarray, jax.tree.leaves(weights)), "images"])
    outputs = []
    for result, (name, shape) in zip(results, output_shapes(model).items(), strict=True):
        graph.nodes.append(helper.make_node("Identity", [str(result)], [name]))
        outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape]))

    input_type = helper.np_dtype_to_tensor_dtype(images.dtype)
    inputs = [helper.make_tensor_value_info("images", input_type, ["batch", *image])]
    exported = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, model.arch, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="coaching-jax",
    )
    metadata = {
        "classes": json.dumps(model.classes),
        "resizing": model.framing.in_words(),
        "framing": json.dumps(dataclasses.asdict(model.framing)),
        "format_version": str(FORMAT_VERSION),
    }
    helper.set_model_props(exported, metadata)
    return exported.SerializeToString()


class _Graph:
    """An ONNX graph under construction."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch  # JAX's symbol for the number of images
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"v{number}" for number in itertools.count())

    def call(self, function: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        """Adds the nodes that compute `function` of `arguments`, and returns its outputs."""
        jaxpr = function.jaxpr
        values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= zip(jaxpr.constvars, map(np.asarray, function.consts), strict=True)

        def read(variable: Any) -> Value:
            if isinstance(variable, Literal):
                return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
            return values[variable]

        for equation in jaxpr.eqns:
            outputs = self._evaluate(equation, [read(variable) for variable in equation.invars])
            values |= zip(equation.outvars, outputs, strict=True)
        return [read(variable) for variable in jaxpr.outvars]

    def _evaluate(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        params = equation.params
        if params.get("branches_platforms"):  # the first input is the platform, and the last branch is the default
            return self.call(params["branches"][-1], inputs[1:])
        if params.get("name") == "hard_silu" and isinstance(inputs[0], str):  # one kernel, in place of five
            return [self._node("HardSwish", inputs[0])]
        inner = params.get("jaxpr") or params.get("call_jaxpr")
        if inner and equation.primitive.name not in ("scan", "while"):
            return self.call(inner, inputs)
        shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        has_results = equation.primitive.multiple_results
        if any(isinstance(value, str) for value in inputs) or any(map(jax.export.is_symbolic_dim, shape)):
            return self._pieces(equation, inputs[0]) if has_results else [self._translate(equation, inputs, shape)]
        folded = equation.primitive.bind(*inputs, **params)  # it depends on the weights alone
        return [np.asarray(result) for result in (folded if has_results else [folded])]

    def _pieces(self, equation: JaxprEqn, x: Value) -> list[Value]:
        """Translates an operation with several results, such as one that cuts out queries, keys and values."""
        params = equation.params
        match equation.primitive.name:
            case "split":
                edges = [self._shape([edge]) for edge in itertools.accumulate(params["sizes"], initial=0)]
                return [self._node("Slice", x, *ends, np.array([params["axis"]])) for ends in itertools.pairwise(edges)]
            case "unstack":
                indices = range(len(equation.outvars))
                return [self._node("Gather", x, np.array(index), axis=params["axis"]) for index in indices]
            case "top_k":
                values, places = next(self._names), next(self._names)
                inputs = [str(x), self._constant(np.array([params["k"]], np.int64))]
                self.nodes.append(helper.make_node("TopK", inputs, [values, places], axis=params.get("axis", -1)))
                return [values, self._node("Cast", places, to=onnx.TensorProto.INT32)]
        raise _untranslated(equation)

    def _translate(self, equation: JaxprEqn, inputs: list[Value], shape: tuple[Any, ...]) -> str:
        x = inputs[0]
        params = equation.params
        node = self._node
        name = equation.primitive.name
        match name:
            case _ if name in _ELEMENTWISE:
                return node(_ELEMENTWISE[name], *inputs)
            case "convert_element_type":
                return node("Cast", x, to=helper.np_dtype_to_tensor_dtype(params["new_dtype"]))
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", x))
            case "square" | "integer_pow" if params.get("y", 2) == 2:
                return node("Mul", x, x)
            case "integer_pow":
                return node("Pow", x, np.array(params["y"], np.float32))
            case "erfc":
                return node("Sub", np.array(1, np.float32), node("Erf", x))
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
            case "stack":
                axis = params["axis"]
                return node("Concat", *(node("Unsqueeze", part, np.array([axis])) for part in inputs), axis=axis)
            case "tile":
                return node("Tile", x, self._shape(params["reps"]))
            case "slice" if set(params["strides"] or [1]) == {1}:
                return node("Slice", x, self._shape(params["start_indices"]), self._shape(params["limit_indices"]))
            case "gather" if np.ndim(inputs[1]) == 1:  # one slice from a fixed place, as `x[:, 0]` is for any batch
                start_of = dict(zip(params["dimension_numbers"].start_index_map, map(int, inputs[1]), strict=True))
                starts = [start_of.get(axis, 0) for axis in range(len(params["slice_sizes"]))]
                ends = [start + size for start, size in zip(starts, params["slice_sizes"], strict=True)]
                return node("Reshape", node("Slice", x, self._shape(starts), self._shape(ends)), self._shape(shape))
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
            case "dot_general":
                return node("Einsum", *inputs, equation=_einsum_of(equation))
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
                return self._channels_first("MaxPool", x, **_pooling_window(params))
            case "reduce_window_sum" if _is_plain_pool(params):
                mean = self._channels_first("AveragePool", x, count_include_pad=1, **_pooling_window(params))
                return node("Mul", mean, np.array(math.prod(params["window_dimensions"]), np.float32))
        raise _untranslated(equation)

    def _channels_first(self, operation: str, images: Value, *others: Value, **attributes: Any) -> str:
        result = self._node(operation, self._node("Transpose", images, perm=(0, 3, 1, 2)), *others, **attributes)
        return self._node("Transpose", result, perm=(0, 2, 3, 1))

    def _shape(self, sizes: Sequence[Any]) -> Value:
        """Returns a shape as a value in the graph. Each size must be fixed, or a multiple of the batch's."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return np.array(sizes, np.int64)
        terms = [divmod(size, self._batch) if jax.export.is_symbolic_dim(size) else (0, size) for size in sizes]
        if any(jax.export.is_symbolic_dim(term) for pair in terms for term in pair):
            raise UserError(f"The network has an array of shape {sizes}, which is not translated to ONNX. {_ADVICE}")
        per_image, fixed = np.array(terms, np.int64).T
        return self._node("Add", self._node("Mul", self._node("Shape", "images", end=1), per_image), fixed)

    def _node(self, operation: str, *inputs: Value, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operation, names, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: np.ndarray) -> str:
        self.constants.append(onnx.numpy_helper.from_array(value, next(self._names)))
        return self.constants[-1].name


def _untranslated(equation: JaxprEqn) -> UserError:
    return UserError(f"The network uses `{equation.primitive.name}` in a way that is not translated to ONNX. {_ADVICE}")


def _is_matmul(equation: Any) -> bool:
    contracted, (batch, other_batch) = equation.params["dimension_numbers"]
    left, right = (variable.aval.ndim for variable in equation.invars)
    leading = tuple(range(right - 2))
    is_batched_alike = tuple(batch) == tuple(other_batch) == leading and (not leading or left == right)
    return is_batched_alike and tuple(map(tuple, contracted)) == ((left - 1,), (len(batch),))


def _einsum_of(equation: Any) -> str:
    """Returns a `dot_general` in Einstein's notation. Its result has the batch axes, and then each side's free ones."""
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    letters = iter(string.ascii_lowercase)
    left, right = ([next(letters) for _ in variable.aval.shape] for variable in equation.invars)
    for left_axis, right_axis in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right[right_axis] = left[left_axis]
    free = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    result = [*(left[axis] for axis in left_batch), *free]
    return f"{''.join(left)},{''.join(right)}->{''.join(result)}"


def _is_plain_convolution(params: dict[str, Any]) -> bool:
    """Returns whether it is two-dimensional, has its channels last, and is not transposed."""
    is_channels_last = tuple(params["dimension_numbers"]) == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    is_transposed = set(params["lhs_dilation"]) != {1}
    return is_channels_last and not is_transposed and params["batch_group_count"] == 1


def _is_plain_pool(params: dict[str, Any]) -> bool:
    window = params["window_dimensions"]
    is_dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
    return len(window) == 4 and window[0] == window[3] == 1 and not is_dilated


def _pooling_window(params: dict[str, Any]) -> dict[str, Any]:
    return {
        "kernel_shape": params["window_dimensions"][1:3],
        "strides": params["window_strides"][1:3],
        "pads": np.ravel(params["padding"][1:3], "F").tolist(),
    }
