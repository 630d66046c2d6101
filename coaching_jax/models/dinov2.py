"""DINOv2's vision transformer (Oquab et al., 2023), as transformers stores it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from coaching_jax.models.network import Backbone, top_left, unit_length
from coaching_jax.support.errors import UserError

PATCH = 14
HEAD_SIZE = 64
STORED_GRID = 37  # patches a side at 518 pixels, the size that the position embeddings are for


class _Block(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        count, tokens, width = x.shape

        def dense(name: str, features: int = width) -> nn.Dense:
            return nn.Dense(features, dtype=self.dtype, name=name)

        def scaled(name: str, branch: jax.Array) -> jax.Array:
            return branch * self.param(name, nn.initializers.ones, (width,))

        y = nn.LayerNorm(dtype=self.dtype, name="norm1")(x)
        query, key, value = (
            dense(name)(y).reshape(count, tokens, -1, HEAD_SIZE).swapaxes(1, 2) for name in ("query", "key", "value")
        )
        scores = (query * HEAD_SIZE**-0.5) @ key.swapaxes(2, 3)
        y = nn.softmax(scores.astype(jnp.float32)).astype(self.dtype) @ value
        x += scaled("scale1", dense("output")(y.swapaxes(1, 2).reshape(x.shape)))
        y = dense("expand", 4 * width)(nn.LayerNorm(dtype=self.dtype, name="norm2")(x))
        gelu = y * (1 + jax.lax.erf(y * 0.5**0.5)) / 2  # `nn.gelu`'s exact form uses erfc, which is slower
        return x + scaled("scale2", dense("contract")(gelu))


class DINOv2(Backbone):
    """Its features are the class token beside the mean of the patches, each of unit length."""

    depth: int
    width: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        count, side, _, channels = images.shape
        grid = side // PATCH
        if not grid or self.width % HEAD_SIZE:
            raise UserError(f"DINOv2 needs {PATCH} pixels a side or more, and a width that {HEAD_SIZE} divides.")
        patches = top_left(images, grid * PATCH).reshape(count, grid, PATCH, grid, PATCH * channels)
        x = nn.Dense(self.width, dtype=self.dtype, name="patches")(patches.swapaxes(2, 3).reshape(count, grid**2, -1))

        init = nn.initializers.normal(0.02)
        resize = _bicubic(STORED_GRID, grid)
        positions = self.param("positions", init, (STORED_GRID, STORED_GRID, self.width))
        x += jnp.einsum("yv,xu,vuc->yxc", resize, resize, positions).reshape(grid**2, self.width)
        token = jnp.broadcast_to(self.param("class_token", init, (self.width,)), (count, 1, self.width))
        x = jnp.concatenate([token, x], axis=1)
        for index in range(self.depth):
            x = self.block(_Block)(self.dtype, name=f"block{index}")(x, train)
        x = nn.LayerNorm(name="norm")(x)
        token = jax.lax.slice_in_dim(x, 0, 1, axis=1)
        patches = jax.lax.slice_in_dim(x, 1, None, axis=1)
        return jnp.concatenate([unit_length(token.squeeze(1)), unit_length(patches.mean(axis=1))], axis=-1)


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's resampling as a matrix. `jax.image.resize` has another kernel, and would give other features."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t = abs(taps - centres[:, None])
    a = -0.75
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)]).astype(np.float32)
