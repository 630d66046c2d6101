"""CIFAR-10 with 4,000 labels and a small convolutional network: under twenty minutes on two CPU cores."""

from typing import Any

from ml_collections import ConfigDict

from coaching_jax.configs import default

_SETTINGS: dict[str, dict[str, Any]] = {
    "coaching": {
        "method.feedback": "exact",
        "method.feedback_weight": 4,
        "method.uda_weight": 0,  # in so short a run, UDA does less for the student than more steps do
        "student.lr": 0.06,
        "student.weight_decay": 1e-3,
    },
    "supervised": {"steps": 18_000, "student.lr": 0.015, "student.weight_decay": 3e-3},
}
METHODS = tuple(_SETTINGS)


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=16_000, batch_size=32, unlabeled_batch_size=32, eval_every=4000, select="last")
    config.data.update(name="cifar10", image_size=32, num_labeled=4000, num_validation=5000, split="stratified")
    config.augment.update(crop=3, ops="brightness,color,contrast", prob=0.9, magnitude=6, cutout=10, labeled="strong")
    config.finetune.update(steps=300, lr=0.001, batch_size=64)
    default.set_both(config, arch="cnn32", lr=0.03, weight_decay=4e-3, warmup_steps=150)
    config.update_from_flattened_dict(_SETTINGS[method])
    return config
