"""CIFAR-10 with the authors' later recipe (Meta Pseudo Labels), as its best known port runs it, with the right sign."""

from ml_collections import ConfigDict

from coaching_jax.configs import cifar10, default

METHODS = ("coaching",)
_COLOUR = "auto_contrast,brightness,color,contrast,equalize,invert,posterize,sharpness,solarize"


def get_config(method: str = "coaching") -> ConfigDict:
    config = cifar10.get_config(method)
    config.update(steps=300_000, batch_size=128, unlabeled_batch_size=896)
    # Each operation comes as often as in the port, which draws from 15 and applies half.
    config.augment.update(ops=f"{_COLOUR},rotate,shear_x,shear_y", prob=0.4, min_magnitude=16, magnitude=16, cutout=12)
    default.set_both(config, lr=0.05, warmup_steps=5000, label_smoothing=0.15, dropout=0.2, bn_decay=0.999)
    config.student.update(wait_steps=3000, ema_decay=0.995)
    # At a decay of 1, h has no baseline and is not rescaled.
    config.method.update(feedback="taylor", baseline_decay=1, labels="argmax", student_view="strong")
    config.method.update(uda_weight=8, uda_warmup_steps=5000, uda_temperature=0.7, uda_threshold=0.6)
    config.method.uda_backoff = True  # ours: with many classes, the threshold alone lets that weight oscillate
    return config
