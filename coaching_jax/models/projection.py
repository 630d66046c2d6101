"""The backbones that `coaching fit` builds its models from: a PCA projection, a concatenation and the identity."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from coaching_jax.models.network import Backbone, unit_length


class Projected(Backbone):
    """Centres another backbone's features and projects them on the principal axes that `fit` has computed."""

    inner: Backbone
    components: int

    @nn.nowrap
    def with_dtype(self, dtype: Any) -> "Projected":
        return self.clone(dtype=dtype, inner=self.inner.with_dtype(dtype))

    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        return _unit_features(self.inner, images, train)

    @nn.compact
    def project(self, embeddings: jax.Array) -> jax.Array:
        width = embeddings.shape[-1]
        centre = self.variable("constants", "centre", jnp.zeros, (width,)).value
        axes = self.variable("constants", "axes", jnp.eye, width, self.components).value
        return unit_length((embeddings - centre) @ axes)


class SideBySide(Backbone):
    """Concatenates two backbones' features. Images come standardised for the first, and rescaled for the second."""

    first: Backbone
    second: Backbone

    @nn.nowrap
    def with_dtype(self, dtype: Any) -> "SideBySide":
        return self.clone(dtype=dtype, first=self.first.with_dtype(dtype), second=self.second.with_dtype(dtype))

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        scale = self.variable("constants", "scale", jnp.ones, images.shape[-1:]).value
        shift = self.variable("constants", "shift", jnp.zeros, images.shape[-1:]).value
        for_second = (images * scale + shift).astype(images.dtype)
        both = [_unit_features(self.first, images, train), _unit_features(self.second, for_second, train)]
        return jnp.concatenate(both, axis=-1)


def _unit_features(backbone: Backbone, images: jax.Array, train: bool) -> jax.Array:
    """Returns the backbone's features, in float32 and at unit length."""
    return unit_length(backbone.project(backbone.embed(images, train)).astype(jnp.float32))


class NoBackbone(Backbone):
    """Passes feature vectors through unchanged. For an image, it returns the mean of each channel."""

    head_bias = False  # a bias lets self-training drift toward the larger classes

    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        return images.reshape(images.shape[0], -1, images.shape[-1]).mean(axis=1)
