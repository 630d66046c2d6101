"""A shallow, wide residual network for small images, after the fast CIFAR-10 networks of Page (2018) and Jordan (2024).

It halves the image early, so it moves far fewer activations than a WideResNet does, and those bound a GPU's speed.
"""

from typing import Any

import jax
from flax import linen as nn

from coaching_jax.models.batch_norm import batch_norm
from coaching_jax.models.network import Backbone, conv, max_pool


class _Stage(nn.Module):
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


class PoolingResNet(Backbone):
    """A stem, then three stages of `width`, twice and four times as many channels."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(conv(max(1, self.width // 2), 3, 1, self.dtype, "stem")(images))
        for stage in range(3):
            x = self.block(_Stage)(self.width * 2**stage, self.dtype, name=f"stage{stage}")(x, train)
        return x.mean(axis=(1, 2))
