"""BatchNorm that reports each batch's own statistics. The learner decides whether and how to keep them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn


def batch_norm(train: bool, dtype: Any, name: str, scale: float = 1.0, use_scale: bool = True) -> nn.BatchNorm:
    # The folded form is faster in float32 on a CPU. For bfloat16, the TPU compiler estimates Flax's form to be faster.
    module = _FoldedBatchNorm if train and jnp.dtype(dtype) == jnp.float32 else nn.BatchNorm
    init = nn.initializers.constant(scale)
    return module(
        use_running_average=not train, momentum=0.0, use_scale=use_scale, scale_init=init, dtype=dtype, name=name
    )


class _FoldedBatchNorm(nn.BatchNorm):
    """Training-mode BatchNorm as `x * gain + offset`, whose gradient takes fewer passes over the activations."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        axes = tuple(range(x.ndim - 1))
        channels = x.shape[-1:]
        mean = x.mean(axes)
        variance = jnp.maximum(jnp.square(x).mean(axes) - jnp.square(mean), 0)
        self.put_variable("batch_stats", "mean", mean)
        self.put_variable("batch_stats", "var", variance)
        gain = jax.lax.rsqrt(variance + self.epsilon)
        if self.use_scale:
            gain *= self.param("scale", self.scale_init, channels)
        return x * gain + (self.param("bias", self.bias_init, channels) - mean * gain)
