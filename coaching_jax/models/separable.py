"""Pointwise and depthwise convolutions, each in the form that is faster on the device that runs it.

On a CPU, XLA's own depthwise convolution and its gradient take many times as long as sums of shifted slices.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

Gradients = tuple[jax.Array, jax.Array]

LAYOUT = ("NHWC", "HWIO", "NHWC")


@jax.custom_vjp
def pointwise(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 1x1 convolution. `kernel` has the shape (1, 1, inputs, outputs)."""
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=LAYOUT)


def _pointwise_backward(inputs: tuple[jax.Array, jax.Array], gradient: jax.Array) -> Gradients:
    """Uses two matmuls. For a convolution's gradient, a CPU would first transpose all the activations."""
    x, kernel = inputs
    pixels = jax.lax.collapse(x, 0, 3)
    output_gradient = jax.lax.collapse(gradient, 0, 3)
    return (output_gradient @ kernel[0, 0].T).reshape(x.shape), (pixels.T @ output_gradient).reshape(kernel.shape)


pointwise.defvjp(lambda x, kernel: (pointwise(x, kernel), (x, kernel)), _pointwise_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def depthwise(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`kernel` has the shape (size, size, 1, channels). Both sides are padded alike, as PyTorch does."""
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=functools.partial(by_slices, stride=stride),
        default=functools.partial(by_convolution, stride=stride),
    )


def _depthwise_backward(stride: int, inputs: tuple[jax.Array, jax.Array], gradient: jax.Array) -> Gradients:
    def on_accelerator(x: jax.Array, kernel: jax.Array, gradient: jax.Array) -> Gradients:
        return jax.vjp(functools.partial(by_convolution, stride=stride), x, kernel)[1](gradient)

    on_cpu = functools.partial(_gradients_by_slices, stride=stride)
    return jax.lax.platform_dependent(*inputs, gradient, cpu=on_cpu, default=on_accelerator)


depthwise.defvjp(lambda x, kernel, stride: (depthwise(x, kernel, stride), (x, kernel)), _depthwise_backward)


def by_convolution(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=LAYOUT, feature_group_count=x.shape[-1]
    )


def by_slices(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return _weighted_sum(_padded(x, len(kernel) // 2), kernel, stride)


def _gradients_by_slices(x: jax.Array, kernel: jax.Array, gradient: jax.Array, stride: int) -> Gradients:
    """Autodiff would pad the gradient once for each slice, and sum over the batch in a way that XLA does slowly."""
    margin = len(kernel) // 2
    uncovered = [(x.shape[axis] - 1) % stride for axis in (1, 2)]
    spacing = [(0, 0, 0), *((margin, margin + rest, stride - 1) for rest in uncovered), (0, 0, 0)]
    spread = jax.lax.optimization_barrier(jax.lax.pad(gradient, jnp.zeros((), gradient.dtype), spacing))
    x_gradient = _weighted_sum(spread, kernel[::-1, ::-1], 1)

    def add_image(totals: list[jax.Array], image: tuple[jax.Array, jax.Array]) -> tuple[list[jax.Array], None]:
        pixels, output_gradient = image
        slices = _slices(pixels[None], len(kernel), stride)
        return [total + shifted[0] * output_gradient for total, shifted in zip(totals, slices, strict=True)], None

    zeros = [jnp.zeros(gradient.shape[1:], gradient.dtype)] * len(kernel) ** 2
    totals, _ = jax.lax.scan(add_image, zeros, (_padded(x, margin), gradient))
    return x_gradient, jnp.stack(totals).sum(axis=(1, 2)).reshape(kernel.shape)


def _weighted_sum(padded: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    taps = kernel.reshape(-1, kernel.shape[-1])
    return functools.reduce(jnp.add, map(jnp.multiply, _slices(padded, len(kernel), stride), taps))


def _slices(padded: jax.Array, size: int, stride: int) -> Iterator[jax.Array]:
    """Yields the shifted slice of the input that each of the kernel's taps multiplies."""
    count, height, width, channels = padded.shape
    for row, column in itertools.product(range(size), repeat=2):
        ends = (count, height - size + row + 1, width - size + column + 1, channels)
        yield jax.lax.slice(padded, (0, row, column, 0), ends, (1, stride, stride, 1))


def _padded(x: jax.Array, margin: int) -> jax.Array:
    """Without the barrier, XLA would fuse the padding, and all that comes before it, into every slice."""
    return jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0))))
