"""scikit-learn's digits with 40 labels: half a minute on a CPU, and nothing to download."""

from typing import Any

from ml_collections import ConfigDict

from coaching_jax.configs import default

_STRONG = {"method.student_view": "strong"}
_RAMP = {"method.consistency_warmup_steps": 900}
_UDA = {"method.uda_weight": 2, "method.uda_warmup_steps": 900, "method.uda_temperature": 0.5}
_ALONE = {"augment.min_magnitude": 5, "augment.magnitude": 5, "augment.noise": 0.18}
_ALONE |= {"student.label_smoothing": 0.2, "teacher.label_smoothing": 0.2}
_ALONE |= {"student.weight_decay": 5e-4, "teacher.weight_decay": 5e-4}
# The winners of `coaching tune`. Its random trials are the same for every method, so some values recur.
_SETTINGS: dict[str, dict[str, Any]] = {
    "coaching": {
        **_UDA,
        **_STRONG,
        "method.feedback": "exact",
        "method.feedback_weight": 0.742,
        "method.uda_weight": 1.6,
        "teacher.lr": 0.0419,
        "teacher.weight_decay": 0.000435,
        "student.lr": 0.115,
        "student.weight_decay": 5e-4,
        "student.label_smoothing": 0,
    },
    "supervised": _ALONE,
    "pseudo_label": {
        **_ALONE,
        **_STRONG,
        "method.threshold": 0.3,
        "student.lr": 0.0397,
        "student.weight_decay": 0.00102,
    },
    "uda": {
        **_UDA,
        "method.supervised_mask": 1,
        "method.uda_weight": 2.3,
        "method.uda_temperature": 0.457,
        "method.uda_threshold": 0.399,
        "student.lr": 0.0419,
        "student.weight_decay": 0.000435,
    },
    "temporal_ensemble": {**_RAMP, **_STRONG},
    "mean_teacher": {
        **_RAMP,
        **_STRONG,
        "method.consistency_weight": 41.7,
        "student.ema_decay": 0.9,
        "student.lr": 0.029,
        "student.weight_decay": 0.00107,
    },
    "vat": {
        **_RAMP,
        "method.vat_radius": 0.183,
        "method.consistency_weight": 2.44,
        "method.entropy_weight": 0.0566,
        "student.lr": 0.149,
        "student.weight_decay": 0.00116,
    },
    "lga": {
        **_RAMP,
        "method.vat_radius": 0.772,
        "method.consistency_weight": 1.81,
        "method.label_lr": 0.371,
        "student.lr": 0.183,
        "student.weight_decay": 0.00233,
    },
    "ict": {
        **_RAMP,
        **_STRONG,
        "method.consistency_weight": 35.2,
        "method.mixup_alpha": 0.244,
        "student.lr": 0.0419,
        "student.weight_decay": 0.000435,
    },
    "mixmatch": {
        **_RAMP,
        **_STRONG,
        "method.consistency_weight": 35.2,
        "method.mixup_alpha": 0.251,
        "method.temperature": 0.448,
        "student.lr": 0.0419,
        "student.weight_decay": 0.000435,
    },
    "self_training": {
        **_ALONE,
        **_STRONG,
        "method.images_per_class": 125,
        "method.finetune_share": 0.0173,
        "student.lr": 0.124,
        "student.weight_decay": 0.000405,
    },
    "fixmatch": {**_RAMP, "method.threshold": 0.8, "method.consistency_weight": 2},
    "freematch": {
        **_RAMP,
        "method.threshold_decay": 0.99,
        "method.consistency_weight": 2.74,
        "method.fairness_weight": 0.00533,
        "student.lr": 0.0563,
    },
}
METHODS = tuple(_SETTINGS)


def get_config(method: str = "coaching") -> ConfigDict:
    config = default.get_config(method)
    config.update(steps=3000, batch_size=40, unlabeled_batch_size=64, eval_every=500, select="last")
    config.data.update(name="digits", image_size=8, num_labeled=40, num_validation=197)
    config.augment.update(crop=0, flip=False, ops="jitter", num_ops=1, prob=1, labeled="strong")
    config.augment.update(min_magnitude=4, magnitude=4, noise=0.25)
    config.finetune.update(steps=200, lr=0.003, batch_size=40)
    default.set_both(config, arch="mlp256", lr=0.05, clip_norm=5, warmup_steps=150)
    default.set_both(config, weight_decay=2e-3, label_smoothing=0.1)
    config.update_from_flattened_dict(_SETTINGS[method])
    return config
