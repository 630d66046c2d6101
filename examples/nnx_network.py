"""Coaches a Flax NNX module of your own, on the digits."""

import jax
from flax import nnx

import coaching_jax


class SmallNet(nnx.Module):
    """Returns one vector of features for each gray image of 8x8 pixels."""

    def __init__(self, width: int = 16, *, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, width, (3, 3), strides=2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.linear = nnx.Linear(4 * 4 * width, 128, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm(self.conv(images)))
        return nnx.relu(self.linear(self.dropout(x.reshape(x.shape[0], -1))))


if __name__ == "__main__":
    config = coaching_jax.get_config("digits")
    config.steps = 300
    config.student.arch = SmallNet  # or --config.student.arch=nnx_network:SmallNet
    results = coaching_jax.train(config, "runs/nnx_network")
    print(f"Test accuracy: {results['test']['top1']:.1%}")
