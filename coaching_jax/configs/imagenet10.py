"""ImageNet with 10% of its labels and ResNet-50: the paper's Tables 4, 5 and 6, and its split (Appendix C.1).

The back-off of UDA's weight is ours. Without it, these weights collapse a small network: see docs/method.md.
"""

from ml_collections import ConfigDict

from coaching_jax.configs import default

METHODS = ("coaching", "supervised", "pseudo_label", "uda")


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.data.update(name="imagenet2012", image_size=224, eval_crop=0.875)
    config.data.update(num_labeled="10%", num_validation="2%", split="ordered")  # of 1,024 shards: 102 and 20
    config.augment.update(crop="inception", flip=True, ops="all")
    config.update(batch_size=2048, log_every=100, eval_every=5000, checkpoint_every=1000)
    config.finetune.update(steps=2000, batch_size=2048)
    default.set_both(config, arch="resnet50", weight_decay=0.0002, label_smoothing=0.1, bn_decay=0.99)
    if method == "coaching":  # Table 6
        config.steps = 500_000
        default.set_both(config, warmup_steps=1000, dropout=0.1)
        config.student.lr = 0.8
        config.teacher.lr = 0.5
        config.method.update(uda_weight=16.0, uda_temperature=0.75, uda_backoff=True)
    elif method == "uda":  # Table 5
        config.steps = 500_000
        config.student.update(lr=1.28, warmup_steps=5000, dropout=0.25)
        config.method.update(uda_weight=20.0, uda_temperature=0.7, uda_backoff=True)
    else:  # Table 4
        config.update(steps=40_000, eval_every=1000)
        default.set_both(config, lr=1.28, warmup_steps=2000, dropout=0.2, ema_decay=0.99)
    if method == "pseudo_label":
        config.method.threshold = 0.7
    return config
