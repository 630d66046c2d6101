"""What every classifier shares: standardised pixels, a backbone, dropout and a linear head."""

import contextlib
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn


class Backbone(nn.Module):
    """Maps `(images, train)` to one vector of features for each image."""

    head_bias: ClassVar[bool] = True
    drops_blocks: ClassVar[bool] = False
    first_layers: ClassVar[str] = ""  # a pattern of their names, for `freeze`

    _: dataclasses.KW_ONLY
    dtype: Any = jnp.float32  # of the computation; the weights stay float32
    remat: bool = False  # recompute each block in the backward pass, to save memory
    dropblock: jax.Array | None = None  # the rate of this step, in training
    for_cpu: bool = False  # it may compute the same function in a way that suits a CPU, and no export
    mirrored: bool = False  # in evaluation, an image's features are averaged with its mirror image's

    @nn.nowrap
    def fitted_constants(self, standardised: np.ndarray) -> dict[str, np.ndarray]:
        """Returns those of its "constants" that are measured on training images, before the first step."""
        return {}

    @nn.nowrap
    def with_dtype(self, dtype: Any) -> "Backbone":
        return self.clone(dtype=dtype)

    @nn.nowrap
    def embed(self, images: jax.Array, train: bool) -> jax.Array:
        """Returns its features before any projection."""
        features = self(images, train)
        if self.mirrored and not train:
            features = (features + self(jnp.flip(images, axis=2), False)) / 2
        return features

    @nn.nowrap
    def project(self, embeddings: jax.Array) -> jax.Array:
        return embeddings

    def block(self, module: type[nn.Module]) -> Any:
        """Returns `module`, whose call is `(x, train)`, rematerialised if that was asked for."""
        return nn.remat(module, static_argnums=(2,)) if self.remat else module


class Outputs(NamedTuple):
    features: Any  # what the head reads
    logits: Any
    embeddings: Any  # the features before any projection


class Network(nn.Module):
    backbone: Backbone
    num_classes: int
    dropout: float = 0.0
    fixed_statistics: bool = False  # the backbone runs as in evaluation, in training too
    image_size: int = 0  # every image is first brought to this size, unless it is 0

    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        """Logits, in at least float32, for images with values from 0 to 1."""
        return self.features_and_logits(images, train).logits

    @nn.compact
    def features_and_logits(self, images: jax.Array, train: bool) -> Outputs:
        mean = self.variable("constants", "pixel_mean", jnp.zeros, images.shape[-1:]).value
        std = self.variable("constants", "pixel_std", jnp.ones, images.shape[-1:]).value
        standardised = ((self._resized(images) - mean) / std).astype(self.backbone.dtype)
        with full_precision(self.backbone.dtype):
            embeddings = self.backbone.embed(standardised, train and not self.fixed_statistics)
            features = self.backbone.project(embeddings)
        if not self.num_classes:  # a backbone alone
            return Outputs(features, features[:, :0], embeddings)
        features = nn.Dropout(self.dropout, deterministic=not train, name="dropout")(features)
        head = nn.Dense(self.num_classes, self.backbone.head_bias, precision="highest", name="head")
        return Outputs(features, head(features), embeddings)

    @nn.nowrap
    def _resized(self, images: jax.Array) -> jax.Array:
        """Resizes with the same filter that frames the images of a stored model."""
        if self.image_size in (0, images.shape[1]):
            return images
        shape = (images.shape[0], self.image_size, self.image_size, images.shape[3])
        return jax.image.resize(images, shape, "bicubic")

    @nn.nowrap
    def fitted_constants(self, sample: np.ndarray) -> dict[str, Any]:
        """Measures its "constants" on some training images, whose white is 255."""
        sample = np.asarray(self._resized(jnp.asarray(sample, jnp.float32))) if self.image_size else sample
        pixels = sample.reshape(-1, sample.shape[-1]) / 255
        mean = np.float32(pixels.mean(axis=0))
        std = np.float32(np.maximum(pixels.std(axis=0), 1 / 255))
        constants: dict[str, Any] = {"pixel_mean": mean, "pixel_std": std}
        of_backbone = self.backbone.fitted_constants((sample / np.float32(255) - mean) / std)
        if of_backbone:
            constants["backbone"] = of_backbone
        return constants

    @nn.nowrap
    def predict(self, weights: Any, images: jax.Array) -> jax.Array:
        """Logits in evaluation mode."""
        return jnp.asarray(self.apply(weights, images, train=False))

    @nn.nowrap
    def outputs(self, weights: Any, pixels: jax.Array) -> Outputs:
        """Takes framed images, whose white is 255. Every evaluation, prediction and export computes this."""
        images = pixels.astype(jnp.float32) / 255
        outputs: Any = self.apply(weights, images, train=False, method=Network.features_and_logits)
        return Outputs(outputs.features.astype(jnp.float32), outputs.logits, outputs.embeddings.astype(jnp.float32))

    @nn.nowrap
    def probabilities(self, weights: Any, pixels: jax.Array) -> jax.Array:
        return jax.nn.softmax(self.outputs(weights, pixels).logits)


@functools.partial(jax.jit, static_argnames=("network", "image_size", "channels"))
def initial_weights(network: Network, key: jax.Array, image_size: int, channels: int) -> Any:
    return network.init(key, jnp.zeros((1, image_size, image_size, channels), jnp.float32), train=False)


def full_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Left alone, a TPU multiplies float32 as bfloat16, and a GPU as TF32."""
    if jnp.dtype(dtype) == jnp.bfloat16:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def unit_length(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)


def top_left(images: jax.Array, side: int) -> jax.Array:
    """Crops by a slice. In an export, whose batch has no fixed size, indexing would become a gather."""
    return jax.lax.slice(images, (0, 0, 0, 0), (images.shape[0], side, side, images.shape[3]))


def max_pool(x: jax.Array) -> jax.Array:
    """Pools 2x2 squares by a reshape, whose gradient fuses with its neighbours. That of `nn.max_pool` does not."""
    count, side, _, channels = x.shape
    half = side // 2
    return top_left(x, 2 * half).reshape(count, half, 2, half, 2, channels).max(axis=(2, 4)) if half else x


def conv(features: int, size: int, stride: int, dtype: Any, name: str) -> nn.Conv:
    """Pads both sides alike, as PyTorch does, so that public weights carry over."""
    init = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
    return nn.Conv(features, (size, size), stride, size // 2, use_bias=False, kernel_init=init, dtype=dtype, name=name)
