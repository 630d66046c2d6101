"""Networks small enough to train on a CPU."""

import jax
from flax import linen as nn

from coaching_jax.models.batch_norm import batch_norm
from coaching_jax.models.network import Backbone, conv


class MLP(Backbone):
    """A perceptron with one hidden layer."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        return nn.relu(nn.Dense(self.width, dtype=self.dtype, name="hidden")(images.reshape(images.shape[0], -1)))


class ConvNet(Backbone):
    """Three convolutions, each of which halves the image and doubles the width, then a hidden layer."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = images
        for layer in range(3):
            x = conv(self.width * 2**layer, 3, 2, self.dtype, f"conv{layer}")(x)
            x = nn.relu(batch_norm(train, self.dtype, f"norm{layer}")(x))
        x = nn.Dense(8 * self.width, use_bias=False, dtype=self.dtype, name="hidden")(x.reshape(x.shape[0], -1))
        return nn.relu(batch_norm(train, self.dtype, "hidden_norm")(x))
