"""Coaches a Flax module of your own, on the digits."""

import jax
from flax import linen as nn

import coaching_jax


class SmallNet(nn.Module):
    """Returns one vector of features for each image. The classifier's last layer is added to it."""

    width: int = 16

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(self.width, (3, 3), strides=2, use_bias=False)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(x.shape[0], -1))
        return nn.relu(nn.Dense(128)(x))


if __name__ == "__main__":
    config = coaching_jax.get_config("digits")
    config.steps = 300
    config.student.arch = SmallNet  # or --config.student.arch=network:SmallNet
    config.teacher.arch = SmallNet(width=32)
    results = coaching_jax.train(config, "runs/network")
    print(f"Test accuracy: {results['test']['top1']:.1%}")
    print("Classes:", *coaching_jax.load("runs/network", trust_code=True).classes)
