"""Counts the arithmetic of a traced program. XLA's own count leaves out what a GPU hands to cuDNN and cuBLAS."""

import math
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


def count_flops(program: Jaxpr) -> float:
    """Of its matrix products and convolutions, on all devices together. A loop of unknown length counts once."""
    needed, _ = dce_jaxpr(program, used_outputs=True)
    return sum(_flops_of(operation) for operation in needed.eqns)


def _flops_of(operation: JaxprEqn) -> float:
    name = operation.primitive.name
    if name in ("dot_general", "conv_general_dilated"):
        outputs = math.prod(_shape(operation.outvars[0]))
        return 2 * outputs * _terms_per_output(operation)  # a multiplication and an addition for each
    inner = [count_flops(program) for program in jaxprs_in_params(operation.params)]
    if name == "cond":
        return max(inner)
    repeats = operation.params["length"] if name == "scan" else 1
    return repeats * sum(inner)


def _terms_per_output(product: JaxprEqn) -> float:
    second_shape = _shape(product.invars[1])
    layout = product.params["dimension_numbers"]
    if product.primitive.name == "dot_general":
        (_, summed_axes), _ = layout
        return math.prod(second_shape[axis] for axis in summed_axes)
    _, *summed_axes = layout.rhs_spec
    # The gradient of a strided convolution spreads its input out with zeros, which need no arithmetic.
    return math.prod(second_shape[axis] for axis in summed_axes) / math.prod(product.params["lhs_dilation"])


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape
