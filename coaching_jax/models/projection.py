"""The two ends of `coaching fit`'s model: principal components after a backbone, and heads that have no backbone."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from coaching_jax.models.network import Backbone, unit_length


class Projected(Backbone):
    """Another backbone's features, centred and projected. `fit` measures the centre and the axes."""

    inner: Backbone
    components: int

    @nn.nowrap
    def with_dtype(self, dtype: Any) -> "Projected":
        return self.clone(dtype=dtype, inner=self.inner.with_dtype(dtype))

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        features = unit_length(self.inner(images, train).astype(jnp.float32))
        width = features.shape[-1]
        centre = self.variable("constants", "centre", jnp.zeros, (width,)).value
        axes = self.variable("constants", "axes", jnp.eye, width, self.components).value
        return unit_length((features - centre) @ axes)


class NoBackbone(Backbone):
    """For inputs that are features already. Of an image, it gives each channel's mean."""

    head_bias = False  # a bias lets self-training drift toward the larger classes

    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        return images.reshape(images.shape[0], -1, images.shape[-1]).mean(axis=1)
