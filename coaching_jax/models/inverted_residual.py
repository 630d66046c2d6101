"""MobileNetV3-Small (Howard et al., 2019) and EfficientNet-B0 (Tan and Le, 2019), as timm builds them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from coaching_jax.models.network import Backbone
from coaching_jax.models.separable import LAYOUT, depthwise, pointwise

Activation = Callable[[jax.Array], jax.Array]

_EPSILON = 1e-5


class _BlockSpec(NamedTuple):
    size: int  # of the depthwise kernel
    stride: int
    expanded: int  # channels of the depthwise convolution
    squeezed: int  # channels inside the squeeze-and-excitation, or 0 for none
    features: int
    activation: Activation


_MOBILENET = (
    _BlockSpec(3, 2, 16, 8, 16, nn.relu),
    _BlockSpec(3, 2, 72, 0, 24, nn.relu),
    _BlockSpec(3, 1, 88, 0, 24, nn.relu),
    _BlockSpec(5, 2, 96, 24, 40, nn.hard_swish),
    _BlockSpec(5, 1, 240, 64, 40, nn.hard_swish),
    _BlockSpec(5, 1, 240, 64, 40, nn.hard_swish),
    _BlockSpec(5, 1, 120, 32, 48, nn.hard_swish),
    _BlockSpec(5, 1, 144, 40, 48, nn.hard_swish),
    _BlockSpec(5, 2, 288, 72, 96, nn.hard_swish),
    _BlockSpec(5, 1, 576, 144, 96, nn.hard_swish),
    _BlockSpec(5, 1, 576, 144, 96, nn.hard_swish),
)
# For each stage: the number of blocks, the kernel size, the first block's stride, the expansion and the features.
_EFFICIENTNET = (
    (1, 3, 1, 1, 16),
    (2, 3, 2, 6, 24),
    (2, 5, 2, 6, 40),
    (3, 3, 2, 6, 80),
    (3, 5, 1, 6, 112),
    (4, 5, 2, 6, 192),
    (1, 3, 1, 6, 320),
)


class MobileNetV3(Backbone):
    first_layers = "stem|block[0-3]"

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.hard_swish(_ConvBatchNorm(16, 3, 2, name="stem")(images, train))
        for index, spec in enumerate(_MOBILENET):
            x = self.block(_Block)(spec, nn.relu, nn.hard_sigmoid, self.dtype, name=f"block{index}")(x, train)
        x = nn.hard_swish(_ConvBatchNorm(576, name="last")(x, train))
        return nn.hard_swish(nn.Dense(1024, dtype=self.dtype, name="hidden")(x.mean(axis=(1, 2))))


class EfficientNet(Backbone):
    first_layers = "stem|block[0-3]"

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.silu(_ConvBatchNorm(32, 3, 2, name="stem")(images, train))
        index = 0
        for blocks, size, first_stride, expansion, features in _EFFICIENTNET:
            for stride in [first_stride] + [1] * (blocks - 1):
                channels = x.shape[-1]
                spec = _BlockSpec(size, stride, expansion * channels, channels // 4, features, nn.silu)
                x = self.block(_Block)(spec, nn.silu, nn.sigmoid, self.dtype, name=f"block{index}")(x, train)
                index += 1
        return nn.silu(_ConvBatchNorm(1280, name="last")(x, train)).mean(axis=(1, 2))


class _Block(nn.Module):
    spec: _BlockSpec
    squeeze_activation: Activation
    gate: Activation
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        size, stride, expanded, squeezed, features, activation = self.spec
        y = x
        if expanded != x.shape[-1]:
            y = activation(_ConvBatchNorm(expanded, name="expand")(y, train))
        y = activation(_ConvBatchNorm(expanded, size, stride, is_depthwise=True, name="depthwise")(y, train))
        if squeezed:
            summary = nn.Dense(squeezed, dtype=self.dtype, name="squeeze")(y.mean(axis=(1, 2)))
            gates = self.gate(nn.Dense(expanded, dtype=self.dtype, name="excite")(self.squeeze_activation(summary)))
            y *= jnp.expand_dims(gates, (1, 2))
        y = _ConvBatchNorm(features, name="project")(y, train)
        return x + y if stride == 1 and features == x.shape[-1] else y


class _ConvBatchNorm(nn.Module):
    """A convolution and its BatchNorm. In evaluation mode, the BatchNorm is folded into the kernel."""

    features: int
    size: int = 1
    stride: int = 1
    is_depthwise: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        shape = (self.size, self.size, 1 if self.is_depthwise else x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        scale = self.param("scale", nn.initializers.ones, (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        mean = self.variable("batch_stats", "mean", jnp.zeros, self.features)
        variance = self.variable("batch_stats", "var", jnp.ones, self.features)
        if train:  # as in batch_norm.py, these are the batch's own statistics, and the learner averages them
            y = self._convolve(x, kernel).astype(jnp.promote_types(x.dtype, jnp.float32))
            mean.value = y.mean(axis=(0, 1, 2))
            variance.value = y.var(axis=(0, 1, 2))
        gain = scale * jax.lax.rsqrt(variance.value + _EPSILON)
        scaled = y * gain if train else self._convolve(x, kernel * gain)
        return (scaled + (bias - mean.value * gain)).astype(x.dtype)

    @nn.nowrap
    def _convolve(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        kernel = kernel.astype(x.dtype)
        if self.is_depthwise:
            return depthwise(x, kernel, self.stride)
        if self.size == 1:
            return pointwise(x, kernel)
        padding = [(self.size // 2,) * 2] * 2
        strides = (self.stride, self.stride)
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=LAYOUT)
