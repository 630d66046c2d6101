"""Fashion-MNIST with 250 labels and a small convolutional network: minutes on a CPU."""

from ml_collections import ConfigDict

from coaching_jax.configs import default

METHODS = ("coaching", "supervised", "pseudo_label", "uda")


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=4500, batch_size=32, unlabeled_batch_size=64, eval_every=1500, select="last")
    config.data.update(name="fashion_mnist", image_size=28, num_labeled=250, num_validation=5000)
    config.augment.update(crop=1, prob=0.9, cutout=14, labeled="strong")
    config.finetune.update(steps=300, lr=0.001, batch_size=64)
    default.set_both(config, arch="cnn16", lr=0.05, weight_decay=2e-3, warmup_steps=150)
    if method in ("coaching", "uda"):
        config.method.update(uda_weight=2, uda_warmup_steps=1000, uda_temperature=0.5, uda_threshold=0.8)
        config["teacher" if method == "coaching" else "student"].label_smoothing = 0.1
    if method == "coaching":
        config.student.update(lr=0.1, weight_decay=5e-4)
    if method == "supervised":
        config.steps = 3000
    return config
