"""The residual networks: ResNet, WideResNet and a shallow one for small images. The first two support DropBlock."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from coaching_jax.models.batch_norm import batch_norm
from coaching_jax.models.network import Backbone, conv, max_pool
from coaching_jax.support.errors import UserError

_BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
_LEAKY_SLOPE = 0.1
_DROPBLOCK_SIZE = 7


class ResNet(Backbone):
    """ResNet-18 or ResNet-50 (He et al., 2016). A bottleneck strides in its 3x3 convolution, as public weights do."""

    drops_blocks = True
    first_layers = "stem.*|stage0_.*"

    depth: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = conv(64, 7, 2, self.dtype, "stem")(images)
        x = nn.relu(batch_norm(train, self.dtype, "stem_norm")(x))
        x = nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        block = self.block(_ResNetBlock)
        for stage, blocks in enumerate(_BLOCKS_PER_STAGE[self.depth]):
            rate = _dropblock_rate(self.dropblock, stages_after=3 - stage)
            for index in range(blocks):
                stride = 2 if stage > 0 and index == 0 else 1
                name = f"stage{stage}_block{index}"
                x = block(64 * 2**stage, stride, self.depth >= 50, self.dtype, rate, name=name)(x, train)
        return x.mean(axis=(1, 2))


class _ResNetBlock(nn.Module):
    features: int
    stride: int
    bottleneck: bool
    dtype: Any
    dropblock: jax.Array | None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if self.bottleneck:
            layers = [(self.features, 1, 1), (self.features, 3, self.stride), (4 * self.features, 1, 1)]
        else:
            layers = [(self.features, 3, self.stride), (self.features, 3, 1)]
        y = x
        for number, (features, size, stride) in enumerate(layers, start=1):
            is_last = number == len(layers)
            y = conv(features, size, stride, self.dtype, f"conv{number}")(y)
            # Each block starts as the identity, which large batches and learning rates need.
            y = batch_norm(train, self.dtype, f"norm{number}", scale=0.0 if is_last else 1.0)(y)
            y = drop_blocks(self, y if is_last else nn.relu(y), self.dropblock)
        if x.shape[-1] != y.shape[-1] or self.stride != 1:
            x = conv(y.shape[-1], 1, self.stride, self.dtype, "shortcut")(x)
            x = batch_norm(train, self.dtype, "shortcut_norm")(x)
        return nn.relu(drop_blocks(self, x, self.dropblock) + y)


class WideResNet(Backbone):
    """A wide residual network (Zagoruyko and Komodakis, 2016), with the leaky ReLU usual in semi-supervised work."""

    drops_blocks = True

    depth: int
    width: int

    def __post_init__(self) -> None:
        if self.depth < 10 or self.depth % 6 != 4:
            raise UserError(f"A WideResNet's depth is 6n + 4 (10, 16, 22, 28, ...), not {self.depth}.")
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = conv(16, 3, 1, self.dtype, "stem")(images)
        block = self.block(_WideBlock)
        for stage in range(3):
            features = 16 * 2**stage * self.width
            rate = _dropblock_rate(self.dropblock, stages_after=2 - stage)
            for index in range((self.depth - 4) // 6):
                stride = 2 if stage > 0 and index == 0 else 1
                x = block(features, stride, self.dtype, rate, name=f"stage{stage}_block{index}")(x, train)
        return nn.leaky_relu(batch_norm(train, self.dtype, "norm")(x), _LEAKY_SLOPE).mean(axis=(1, 2))


class _WideBlock(nn.Module):
    features: int
    stride: int
    dtype: Any
    dropblock: jax.Array | None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.leaky_relu(batch_norm(train, self.dtype, "norm1")(x), _LEAKY_SLOPE)
        if x.shape[-1] != self.features or self.stride != 1:
            x = conv(self.features, 1, self.stride, self.dtype, "shortcut")(y)
        y = conv(self.features, 3, self.stride, self.dtype, "conv1")(y)
        y = nn.leaky_relu(batch_norm(train, self.dtype, "norm2")(y), _LEAKY_SLOPE)
        y = conv(self.features, 3, 1, self.dtype, "conv2")(drop_blocks(self, y, self.dropblock))
        return drop_blocks(self, x, self.dropblock) + drop_blocks(self, y, self.dropblock)


class PoolingResNet(Backbone):
    """A stem and three stages, after the fast CIFAR-10 networks of Page (2018) and Jordan (2024).

    It halves the image early, so it moves far fewer activations than a WideResNet. That traffic limits a GPU's speed.
    """

    width: int  # the channels of the first stage; each later stage doubles them

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(conv(max(1, self.width // 2), 3, 1, self.dtype, "stem")(images))
        for stage in range(3):
            x = self.block(_PoolingStage)(self.width * 2**stage, self.dtype, name=f"stage{stage}")(x, train)
        return x.mean(axis=(1, 2))


class _PoolingStage(nn.Module):
    features: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = max_pool(conv(self.features, 3, 1, self.dtype, "conv0")(x))
        y = x = nn.relu(batch_norm(train, self.dtype, "norm0")(x))
        for number in (1, 2):
            y = conv(self.features, 3, 1, self.dtype, f"conv{number}")(y)
            y = nn.relu(batch_norm(train, self.dtype, f"norm{number}")(y))
        return x + y


def drop_blocks(module: nn.Module, x: jax.Array, rate: jax.Array | None) -> jax.Array:
    """DropBlock (Ghiasi et al., 2018): zeroes squares that cover about `rate` of each channel, and rescales."""
    if rate is None:
        return x
    count, size, _, channels = x.shape
    side = min(_DROPBLOCK_SIZE, size)
    corners = size - side + 1  # a square lies wholly inside the feature map
    gamma = rate * size**2 / (side * corners) ** 2  # their Equation 1
    seeds = jax.random.bernoulli(module.make_rng("dropout"), gamma, (count, corners, corners, channels))
    kept = 1 - nn.max_pool(seeds.astype(x.dtype), (side, side), padding=((side - 1, side - 1),) * 2)
    return x * kept / jnp.maximum(kept.mean(dtype=jnp.float32), 1e-6).astype(x.dtype)


def _dropblock_rate(rate: jax.Array | None, stages_after: int) -> jax.Array | None:
    """The last stage drops blocks at the full rate, the one before it at a quarter, and the others not at all."""
    return None if rate is None or stages_after > 1 else rate / 4**stages_after
