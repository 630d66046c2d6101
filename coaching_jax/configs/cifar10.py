"""CIFAR-10 with 4,000 labels and WideResNet-28-2: the paper's Tables 4, 5 and 6, and its split (Appendix C.1)."""

from ml_collections import ConfigDict

from coaching_jax.configs import default, published

METHODS = ("coaching", "supervised", "pseudo_label", "uda", "self_training", *published.SETTINGS)


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.data.update(name="cifar10", image_size=32, num_labeled=4000, num_validation=5000, split="ordered")
    config.augment.update(crop=4, flip=True, ops="all", cutout=16)  # the cutout is from UDA's code, not the paper
    config.update(log_every=500, eval_every=5000, checkpoint_every=5000)
    default.set_both(config, arch="wrn28_2", weight_decay=0.0005, bn_decay=0.99)
    if method in published.SETTINGS:
        return published.apply(config, "cifar10")
    if method == "coaching":  # Table 6
        config.update(steps=1_000_000, batch_size=128)
        default.set_both(config, label_smoothing=0.1, warmup_steps=2000)
        config.student.update(lr=0.3, dropout=0.35)
        config.teacher.update(lr=0.125, dropout=0.5)
        config.method.update(uda_weight=1.0, uda_temperature=0.8)
    elif method == "uda":  # Table 5
        config.update(steps=1_000_000, batch_size=128)
        config.student.update(lr=0.3, warmup_steps=5000, dropout=0.5)
        config.method.update(uda_weight=2.5, uda_temperature=0.7, uda_backoff=True)  # the back-off is ours
    else:  # Table 4
        config.update(steps=50_000, batch_size=1024, eval_every=1000)
        default.set_both(config, lr=0.4, warmup_steps=2500, dropout=0.4, ema_decay=0.99)
    if method == "pseudo_label":
        config.method.threshold = 0.95
    if method == "self_training":  # ours: the authors ran it on ImageNet alone
        config.method.update(images_per_class=3000, classes_per_image=1)
    return config
