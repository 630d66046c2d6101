"""SVHN with 1,000 labels and WideResNet-28-2: the paper's Tables 4, 5 and 6, and its split (Appendix C.1)."""

from ml_collections import ConfigDict

from coaching_jax.configs import default, published

METHODS = ("coaching", "supervised", "pseudo_label", "uda", "self_training", *published.SETTINGS)


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.data.update(name="svhn_cropped", image_size=32, num_labeled=1000, num_validation=5000, split="ordered")
    config.augment.update(crop=4, flip=False, ops="svhn")  # a mirrored digit is another digit, or none
    config.augment.cutout = 16  # from UDA's code, not the paper
    config.update(batch_size=128, log_every=500, eval_every=5000, checkpoint_every=5000)
    default.set_both(config, arch="wrn28_2", bn_decay=0.99)
    if method in published.SETTINGS:
        return published.apply(config, "svhn")
    if method == "coaching":  # Table 6
        config.steps = 1_000_000
        default.set_both(config, weight_decay=0.0005, label_smoothing=0.1, warmup_steps=2000)
        config.student.update(lr=0.15, dropout=0.45)
        config.teacher.update(lr=0.05, dropout=0.65)
        config.method.update(uda_weight=2.5, uda_temperature=1.25)
    elif method == "uda":  # Table 5
        config.steps = 1_000_000
        config.student.update(weight_decay=0.0005, lr=0.4, warmup_steps=5000, dropout=0.6)
        config.method.update(uda_weight=1.0, uda_temperature=0.8)
    else:  # Table 4
        config.update(steps=50_000, eval_every=1000)
        default.set_both(config, weight_decay=0.001, lr=0.05, warmup_steps=0, dropout=0.5, ema_decay=0.99)
    if method == "pseudo_label":
        config.method.threshold = 0.975
    if method == "self_training":  # ours: the authors ran it on ImageNet alone
        config.method.update(images_per_class=3000, classes_per_image=1)
    return config
