"""Fashion-MNIST with 250 labels and a small convolutional network: minutes on a CPU."""

from typing import Any

from ml_collections import ConfigDict

from coaching_jax.configs import default

_STRONG = {"method.student_view": "strong"}
_RAMP = {"method.consistency_warmup_steps": 1000}
_SMOOTH = {"student.label_smoothing": 0.1}
_VAT = {"method.vat_radius": 0.15, "method.consistency_weight": 1}
_UDA = {
    "method.uda_weight": 2,
    "method.uda_warmup_steps": 1000,
    "method.uda_temperature": 0.5,
    "method.uda_threshold": 0.8,
    "method.supervised_mask": 1,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "coaching": {
        **_UDA,
        "method.feedback": "exact",
        "method.feedback_weight": 4,
        "teacher.label_smoothing": 0.1,
        "student.lr": 0.1,
        "student.weight_decay": 5e-4,
    },
    "supervised": {"steps": 9000},
    "pseudo_label": {**_STRONG, "method.threshold": 0.8},
    "uda": {**_UDA, **_SMOOTH},
    "temporal_ensemble": {**_RAMP, **_STRONG, **_SMOOTH},
    "mean_teacher": {**_RAMP, **_STRONG, "method.consistency_weight": 30, "student.ema_decay": 0.95},
    "vat": {**_RAMP, **_SMOOTH, **_VAT},
    "lga": {**_RAMP, **_SMOOTH, **_VAT, "method.label_lr": 8},
    "ict": {**_RAMP, **_STRONG, "method.consistency_weight": 30, "method.mixup_alpha": 0.2, "student.ema_decay": 0.9},
    "mixmatch": {**_RAMP, **_STRONG, **_SMOOTH, "method.consistency_weight": 15, "method.mixup_alpha": 0.1},
    "self_training": {
        **_STRONG,
        **_SMOOTH,
        "method.images_per_class": 5400,
        "method.finetune_share": 0.2,
        "teacher.label_smoothing": 0.1,
        "student.lr": 0.1,
        "student.weight_decay": 5e-4,
    },
    "fixmatch": {
        **_RAMP,
        **_SMOOTH,
        "method.threshold": 0.7,
        "method.consistency_weight": 1.5,
        "student.lr": 0.1,
        "student.weight_decay": 1e-3,
    },
    "freematch": {**_RAMP, **_SMOOTH, "method.threshold_decay": 0.99},
}
METHODS = tuple(_SETTINGS)


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=4500, batch_size=32, unlabeled_batch_size=64, eval_every=1500, select="last")
    config.data.update(name="fashion_mnist", image_size=28, num_labeled=250, num_validation=5000)
    config.augment.update(crop=1, prob=0.9, cutout=14, labeled="strong")
    config.augment.update(ops="brightness,contrast,sharpness,solarize,equalize,jitter", magnitude=6)
    config.finetune.update(steps=300, lr=0.001, batch_size=64)
    default.set_both(config, arch="cnn16", lr=0.05, weight_decay=2e-3, warmup_steps=150)
    config.update_from_flattened_dict(_SETTINGS[method])
    return config
