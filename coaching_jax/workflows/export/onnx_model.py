"""ONNX, translated from the network's jaxpr, so that no network is described a second time.

tf2onnx cannot read what jax2tf writes, and jax2onnx pins an old Orbax. This covers what our networks use.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, JaxprEqn

from coaching_jax.training.model_file import FORMAT_VERSION
from coaching_jax.training.stored_model import StoredModel

_OPSET = 17
_SAME = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "max": "Max", "exp": "Exp", "erf": "Erf"},
    **{"ge": "GreaterOrEqual", "stop_gradient": "Identity", "logistic": "Sigmoid", "neg": "Neg"},
}
Value = str | np.ndarray  # a node's output, or a constant


def encode_onnx(model: StoredModel) -> bytes:
    network, weights = model.network()
    image = (model.framing.size, model.framing.size, model.framing.channels)
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *image), np.uint8)
    graph, traced = _Graph(), jax.make_jaxpr(network.probabilities)(weights, images)
    (result,) = graph.call(traced, [*map(np.asarray, jax.tree.leaves(weights)), "images"])
    graph.nodes.append(onnx.helper.make_node("Identity", [str(result)], ["probabilities"]))
    inputs = [onnx.helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, ["batch", *image])]
    outputs = [
        onnx.helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", len(model.classes)])
    ]
    exported = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(graph.nodes, model.arch, inputs, outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        producer_name="coaching-jax",
    )
    about = {"classes": json.dumps(model.classes), "resizing": model.framing.in_words()}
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
            inputs, shapes = read(equation.invars), [variable.aval.shape for variable in equation.outvars]  # type: ignore[attr-defined]
            if inner := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
                outputs = self.call(inner, inputs)
            elif any(isinstance(value, str) for value in inputs) or any(map(jax.export.is_symbolic_dim, shapes[0])):
                outputs = [self._translate(equation, inputs, shapes[0])]
            else:  # of the weights alone
                outputs = [np.asarray(equation.primitive.bind(*inputs, **equation.params))]
            known |= zip(equation.outvars, outputs, strict=True)
        return read(jaxpr.outvars)

    def _translate(self, equation: JaxprEqn, inputs: list[Value], shape: tuple[Any, ...]) -> str:
        x, params, node = inputs[0], equation.params, self._node
        match name := equation.primitive.name:
            case _ if name in _SAME:
                return node(_SAME[name], *inputs)
            case "convert_element_type":
                return node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(params["new_dtype"]))
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", x))
            case "square" | "integer_pow" if params.get("y", 2) == 2:
                return node("Mul", x, x)
            case "select_n":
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
            case "dot_general" if _is_matmul(params["dimension_numbers"], equation.invars[0].aval.ndim):  # type: ignore[attr-defined]
                return node("MatMul", *inputs)
            case "conv_general_dilated":
                kernel, pads = np.transpose(inputs[1], (3, 2, 0, 1)), np.ravel(params["padding"], "F").tolist()
                return self._channels_first("Conv", x, kernel, strides=params["window_strides"], pads=pads)
            case "reduce_window_max":
                size, strides, pads = (params[key][1:3] for key in ("window_dimensions", "window_strides", "padding"))
                return self._channels_first(
                    "MaxPool", x, kernel_shape=size, strides=strides, pads=np.ravel(pads, "F").tolist()
                )
        raise NotImplementedError(f"No ONNX operation is known for {equation}.")

    def _channels_first(self, operation: str, images: Value, *others: Value, **attributes: Any) -> str:
        result = self._node(operation, self._node("Transpose", images, perm=(0, 3, 1, 2)), *others, **attributes)
        return self._node("Transpose", result, perm=(0, 2, 3, 1))

    def _shape(self, sizes: Sequence[Any]) -> Value:
        """Only the first size may be the batch's."""
        if not jax.export.is_symbolic_dim(sizes[0]):
            return np.array(sizes, np.int64)
        return self._node("Concat", self._node("Shape", "images", end=1), np.array(sizes[1:], np.int64), axis=0)

    def _node(self, operation: str, *inputs: Value, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(onnx.helper.make_node(operation, names, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: np.ndarray) -> str:
        self.constants.append(onnx.numpy_helper.from_array(value, next(self._names)))
        return self.constants[-1].name


def _is_matmul(dimensions: Any, rank: int) -> bool:
    contracted, (batch, _) = dimensions
    return tuple(map(tuple, contracted)) == ((rank - 1,), (len(batch),))
