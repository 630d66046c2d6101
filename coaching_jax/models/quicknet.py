"""A network that learns in few passes over small images, after Jordan (2024), "94% on CIFAR-10 in 3.29 Seconds".

Its first layer is measured and not learned, its convolutions start as the identity, and it pools early.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from coaching_jax.models import winograd
from coaching_jax.models.batch_norm import batch_norm
from coaching_jax.models.network import Backbone, max_pool

_PATCH = 4
_STRIDE = 2
_AXES = 24  # of the patches, which the stem keeps at most
# Each layer's channels, in widths, and whether it pools.
_LAYERS = ((1, True), (2, False), (2, False), (2, True), (2, False), (2, False))
_FEATURE_SCALE = 1 / 3  # so that the head can learn at the convolutions' rate
_VARIANCE_FLOOR = 5e-4  # so that an axis along which nothing varies is not amplified without limit
_MAX_PATCHES = 200_000


class QuickNet(Backbone):
    """A whitening stem, then one convolution of `width` channels, and five of twice as many."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        channels = images.shape[-1]
        shape = (_PATCH, _PATCH, channels, min(_AXES, _PATCH**2 * channels))
        whitening = self.variable("constants", "whitening", jnp.zeros, shape).value
        whitened = _convolve(images, whitening.astype(images.dtype), _STRIDE)
        x = _gelu(jnp.concatenate([whitened, -whitened], axis=-1))  # GELU would lose one sign
        images_last = False
        for number, (factor, pools) in enumerate(_LAYERS):
            if not images_last and self._suits_winograd(x):
                x = x.transpose(1, 2, 0, 3)
                images_last = True
            x = self.block(_Layer)(factor * self.width, pools, images_last, name=f"layer{number}")(x, train)
        return x.max(axis=(0, 1) if images_last else (1, 2)) * _FEATURE_SCALE

    @nn.nowrap
    def _suits_winograd(self, x: jax.Array) -> bool:
        return self.for_cpu and x.shape[1] <= winograd.MAX_SIDE and x.dtype != jnp.bfloat16  # too coarse for it

    @nn.nowrap
    def fitted_constants(self, standardised: np.ndarray) -> dict[str, np.ndarray]:
        """The patches' main axes, each scaled to unit variance."""
        windows = np.lib.stride_tricks.sliding_window_view(standardised, (_PATCH, _PATCH), axis=(1, 2))
        patches = np.moveaxis(windows[:, ::_PATCH, ::_PATCH], 3, -1).reshape(-1, _PATCH**2 * standardised.shape[-1])
        patches = patches[:: 1 + len(patches) // _MAX_PATCHES].astype(np.float64)
        variances, axes = np.linalg.eigh(patches.T @ patches / len(patches))
        filters = (axes / np.sqrt(variances + _VARIANCE_FLOOR))[:, ::-1][:, :_AXES]
        filters *= np.sign(np.cos(np.arange(len(filters))) @ filters)  # libraries differ in an axis's sign
        kernel = filters.reshape(_PATCH, _PATCH, standardised.shape[-1], -1)
        return {"whitening": kernel.astype(np.float32)}


class _Layer(nn.Module):
    features: int
    pools: bool
    images_last: bool  # x is (rows, columns, images, channels), as Winograd's convolution takes it

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        kernel = self.param("kernel", _identity_first, (3, 3, x.shape[-1], self.features)).astype(x.dtype)
        x = winograd.convolve(x, kernel) if self.images_last else _convolve(x, kernel, stride=1)
        if self.pools:
            x = _max_pool_images_last(x) if self.images_last else max_pool(x)
        return _gelu(batch_norm(train, x.dtype, "norm", use_scale=False)(x))


def _max_pool_images_last(x: jax.Array) -> jax.Array:
    side, _, count, channels = x.shape
    pooled = max_pool(x.reshape(1, side, side, count * channels))  # as one image, with everyone's channels
    return pooled.reshape(*pooled.shape[1:3], count, channels)


def _identity_first(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The first outputs copy the inputs, and the others are random filters of half that length."""
    _, _, inputs, outputs = shape
    random = jax.random.normal(key, shape, jnp.float32) / (2 * np.sqrt(9 * inputs, dtype=np.float32))
    identity = jnp.zeros(shape, jnp.float32).at[1, 1].set(jnp.eye(inputs, outputs, dtype=jnp.float32))
    return jnp.where(jnp.arange(outputs) < inputs, identity, random)


def _convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), [(1, 1), (1, 1)], dimension_numbers=layout)


def _gelu(x: jax.Array) -> jax.Array:
    """In the cheaper of Hendrycks and Gimpel's two approximations."""
    return x * nn.sigmoid(1.702 * x)
