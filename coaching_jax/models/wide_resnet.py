"""Wide residual networks (Zagoruyko and Komodakis, 2016), with the leaky ReLU usual in semi-supervised work."""

from typing import Any

import jax
from flax import linen as nn

from coaching_jax.models.batch_norm import batch_norm
from coaching_jax.models.dropblock import drop_blocks, rate_in_stage
from coaching_jax.models.network import Backbone, conv
from coaching_jax.support.errors import UserError

_LEAK = 0.1


class _Block(nn.Module):
    features: int
    stride: int
    dtype: Any
    dropblock: jax.Array | None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.leaky_relu(batch_norm(train, self.dtype, "norm1")(x), _LEAK)
        if x.shape[-1] != self.features or self.stride != 1:
            x = conv(self.features, 1, self.stride, self.dtype, "shortcut")(y)
        y = conv(self.features, 3, self.stride, self.dtype, "conv1")(y)
        y = nn.leaky_relu(batch_norm(train, self.dtype, "norm2")(y), _LEAK)
        y = conv(self.features, 3, 1, self.dtype, "conv2")(drop_blocks(self, y, self.dropblock))
        return drop_blocks(self, x, self.dropblock) + drop_blocks(self, y, self.dropblock)


class WideResNet(Backbone):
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
        for stage in range(3):
            rate = rate_in_stage(self.dropblock, stages_after=2 - stage)
            for index in range((self.depth - 4) // 6):
                features = 16 * 2**stage * self.width
                stride = 2 if stage and not index else 1
                x = self.block(_Block)(features, stride, self.dtype, rate, name=f"stage{stage}_block{index}")(x, train)
        return nn.leaky_relu(batch_norm(train, self.dtype, "norm")(x), _LEAK).mean(axis=(1, 2))
