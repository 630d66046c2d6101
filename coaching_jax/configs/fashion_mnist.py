"""Fashion-MNIST with 250 labels and a small convolutional network: minutes on a CPU."""

from ml_collections import ConfigDict

from coaching_jax.configs import default

METHODS = ("coaching", "supervised", "pseudo_label", "uda")


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=3000, batch_size=32, unlabeled_batch_size=64, eval_every=1000, select="last")
    config.data.update(name="fashion_mnist", image_size=28, num_labeled=250, num_validation=5000)
    config.augment.update(crop=1, cutout=10)
    default.set_both(config, arch="cnn16", warmup_steps=150, lr=0.05)
    return config
