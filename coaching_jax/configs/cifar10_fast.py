"""CIFAR-10 with 4,000 labels and a small convolutional network: a quarter of an hour on two CPU cores."""

from typing import Any

from ml_collections import ConfigDict

from coaching_jax.configs import default

_UDA = {
    "method.uda_weight": 2,
    "method.uda_warmup_steps": 2000,
    "method.uda_temperature": 0.5,
    "method.uda_threshold": 0.8,
    "method.supervised_mask": 1,
    "method.alignment": True,  # the classes are balanced
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "coaching": {**_UDA, "method.feedback": "exact", "student.lr": 0.1, "student.weight_decay": 5e-4},
    "supervised": {},
    "uda": _UDA,
}
METHODS = tuple(_SETTINGS)


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=6000, batch_size=32, unlabeled_batch_size=64, eval_every=2000, select="last")
    config.data.update(name="cifar10", image_size=32, num_labeled=4000, num_validation=5000, split="stratified")
    config.augment.update(crop=2, ops="brightness,color,contrast,jitter", prob=0.9, magnitude=6, cutout=12)
    config.augment.labeled = "strong"
    config.finetune.update(steps=300, lr=0.001, batch_size=64)
    default.set_both(config, arch="cnn32", lr=0.05, weight_decay=1e-3, warmup_steps=150)
    config.update_from_flattened_dict(_SETTINGS[method])
    return config
