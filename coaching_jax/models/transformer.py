"""The transformers DINOv2 and SigLIP. They compute what the modules of Hugging Face's `transformers` do."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from coaching_jax.models.network import Backbone, top_left, unit_length
from coaching_jax.support.errors import UserError

HEAD_SIZE = 64
TEXT_TOKENS = 64  # SigLIP was trained on texts that were padded to this length
_EMBEDDING_INIT = nn.initializers.normal(0.02)


class _VisionTransformer(Backbone):
    patch: ClassVar[int]  # a patch's side, in pixels
    grid: ClassVar[int]  # the position embeddings are stored for so many patches a side

    depth: int
    width: int

    @nn.nowrap
    def _embed_patches(self, images: jax.Array) -> jax.Array:
        """Returns a token for each patch, with the position embeddings resampled to the images' own grid."""
        positions = self.param("positions", _EMBEDDING_INIT, (self.grid, self.grid, self.width))
        count, side, _, channels = images.shape
        patch = self.patch
        grid = side // patch
        if not grid or self.width % HEAD_SIZE:
            needs = f"{patch} pixels a side or more, and a width that {HEAD_SIZE} divides"
            raise UserError(f"This transformer needs {needs}.")
        patches = top_left(images, grid * patch).reshape(count, grid, patch, grid, patch * channels).swapaxes(2, 3)
        tokens = nn.Dense(self.width, dtype=self.dtype, name="patches")(patches.reshape(count, grid**2, -1))
        resize = _bicubic(self.grid, grid)
        return tokens + jnp.einsum("yv,xu,vuc->yxc", resize, resize, positions).reshape(grid**2, self.width)


class DINOv2(_VisionTransformer):
    """DINOv2 (Oquab et al., 2023). Its features are the class token and the mean patch token, each at unit length."""

    patch = 14
    grid = 37

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = self._embed_patches(images)
        token = self.param("class_token", _EMBEDDING_INIT, (self.width,))
        x = jnp.concatenate([jnp.broadcast_to(token, (x.shape[0], 1, self.width)), x], axis=1)
        for index in range(self.depth):
            x = self.block(_Block)(self.dtype, _exact_gelu, layer_scale=True, name=f"block{index}")(x, train)
        x = nn.LayerNorm(name="norm")(x)
        token = jax.lax.slice_in_dim(x, 0, 1, axis=1)
        patches = jax.lax.slice_in_dim(x, 1, None, axis=1)
        return jnp.concatenate([unit_length(token.squeeze(1)), unit_length(patches.mean(axis=1))], axis=-1)


class SigLIP(_VisionTransformer):
    """The image tower of SigLIP (Zhai et al., 2023), which embeds an image close to the texts that describe it."""

    patch = 16
    grid = 14

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = self._embed_patches(images)
        for index in range(self.depth):
            x = self.block(_Block)(self.dtype, _tanh_gelu, name=f"block{index}")(x, train)
        return _AttentionPooling(self.dtype, name="pooling")(nn.LayerNorm(name="norm")(x))


class SigLIPText(nn.Module):
    """The text tower of SigLIP. It takes embedded tokens, so that the large embedding table can stay on the host."""

    depth: int

    @nn.compact
    def __call__(self, embedded: jax.Array) -> jax.Array:
        width = embedded.shape[-1]
        x = embedded + self.param("positions", _EMBEDDING_INIT, (TEXT_TOKENS, width))
        for index in range(self.depth):
            x = _Block(jnp.float32, _tanh_gelu, name=f"block{index}")(x, False)
        return nn.Dense(width, name="head")(nn.LayerNorm(name="norm")(x[:, -1]))


class _Block(nn.Module):
    """A pre-norm transformer block."""

    dtype: Any
    activation: Callable[[jax.Array], jax.Array]
    layer_scale: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.LayerNorm(dtype=self.dtype, name="norm1")(x)
        x += self._scaled("scale1", _attention(y, y, self.dtype))
        y = nn.LayerNorm(dtype=self.dtype, name="norm2")(x)
        return x + self._scaled("scale2", _feed_forward(y, self.activation, self.dtype))

    @nn.nowrap
    def _scaled(self, name: str, branch: jax.Array) -> jax.Array:
        if not self.layer_scale:
            return branch
        return branch * self.param(name, nn.initializers.ones, branch.shape[-1:])


class _AttentionPooling(nn.Module):
    """One learned token attends to all the patches."""

    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        count, _, width = tokens.shape
        probe = jnp.broadcast_to(self.param("probe", _EMBEDDING_INIT, (width,)), (count, 1, width))
        x = _attention(probe, tokens, self.dtype)
        x += _feed_forward(nn.LayerNorm(dtype=self.dtype, name="norm")(x), _tanh_gelu, self.dtype)
        return x.squeeze(1)


def _attention(queries: jax.Array, tokens: jax.Array, dtype: Any) -> jax.Array:
    """Multi-head attention over inputs of shape (batch, tokens, width). Its layers belong to the calling module."""
    width = tokens.shape[-1]

    def heads(name: str, x: jax.Array) -> jax.Array:
        projected = nn.Dense(width, dtype=dtype, name=name)(x)
        return projected.reshape(*x.shape[:2], -1, HEAD_SIZE).swapaxes(1, 2)

    query = heads("query", queries)
    key = heads("key", tokens)
    value = heads("value", tokens)
    scores = (query * HEAD_SIZE**-0.5) @ key.swapaxes(2, 3)
    attended = nn.softmax(scores.astype(jnp.float32)).astype(dtype) @ value
    return nn.Dense(width, dtype=dtype, name="output")(attended.swapaxes(1, 2).reshape(queries.shape))


def _feed_forward(x: jax.Array, activation: Callable[[jax.Array], jax.Array], dtype: Any) -> jax.Array:
    width = x.shape[-1]
    hidden = activation(nn.Dense(4 * width, dtype=dtype, name="expand")(x))
    return nn.Dense(width, dtype=dtype, name="contract")(hidden)


def _exact_gelu(x: jax.Array) -> jax.Array:
    """Uses erf, which is faster than the erfc in `nn.gelu`."""
    return x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2


def _tanh_gelu(x: jax.Array) -> jax.Array:
    """Avoids the cube in `nn.gelu`, which the ONNX export does not translate."""
    return x * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns PyTorch's bicubic resampling as a matrix. `jax.image.resize` has a different kernel."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t = abs(taps - centres[:, None])
    a = -0.75
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)]).astype(np.float32)
