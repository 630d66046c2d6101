"""The other methods' published settings, for CIFAR-10 with 4,000 labels and for SVHN with 1,000.

The network, the split and the augmentations are those of the preset, and every rate that decays follows a cosine.
"""

from typing import Any, NamedTuple

from ml_collections import ConfigDict


class Each(NamedTuple):
    cifar10: Any
    svhn: Any


def _adam(lr: float | Each, weight_decay: float = 0) -> dict[str, Any]:
    return {"student.optimizer": "adamw", "student.lr": lr, "student.weight_decay": weight_decay}


_OLIVER = {"steps": 500_000, "batch_size": 100, "method.consistency_warmup_steps": 200_000}  # Oliver et al. (2018)
_VAT = {**_OLIVER, **_adam(3e-3), "method.consistency_weight": 0.3, "method.vat_radius": Each(3, 0.5)}
_FIXMATCH = {
    "steps": 2**20,
    "batch_size": 64,
    "unlabeled_batch_size": 448,
    "student.lr": 0.03,
    "student.ema_decay": 0.999,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "temporal_ensemble": {  # 300 epochs, of which 80 ramp up
        "steps": Each(135_000, 205_000),
        "batch_size": 100,
        **_adam(Each(3e-3, 1e-3)),
        "student.warmup_steps": Each(36_000, 55_000),
        "student.dropout": 0.5,
        "method.consistency_weight": 30,
        "method.consistency_warmup_steps": Each(36_000, 55_000),
    },
    "mean_teacher": {**_OLIVER, **_adam(4e-4), "student.ema_decay": 0.95, "method.consistency_weight": 8},
    "vat": _VAT | {"method.entropy_weight": 0.2},  # 0.06 of the whole loss
    "lga": _VAT,  # not the authors' own: see the method's file
    "ict": {  # 400 epochs, of which 100 ramp up
        "steps": Each(180_000, 273_000),
        "batch_size": 100,
        "student.lr": 0.1,
        "student.weight_decay": 1e-4,
        "student.ema_decay": 0.999,
        "method.consistency_weight": 100,
        "method.consistency_warmup_steps": Each(45_000, 68_000),
        "method.mixup_alpha": Each(1, 0.1),
    },
    "mixmatch": {
        "steps": 2**20,
        "batch_size": 64,
        **_adam(2e-3, weight_decay=0.02),
        "student.schedule": "constant",
        "student.ema_decay": 0.999,
        "method.consistency_weight": Each(75, 250),
        "method.consistency_warmup_steps": 16_000,
        "method.consistency_backoff": Each(False, True),  # ours: at 250, the miniature collapses
    },
    "fixmatch": _FIXMATCH,
    "freematch": _FIXMATCH | {"method.fairness_weight": Each(0.01, 0.001), "method.max_threshold": Each(1, 0.95)},
}


def apply(config: ConfigDict, data: str) -> ConfigDict:
    config.student.weight_decay = 5e-4
    values = SETTINGS[config.method.name].items()
    config.update_from_flattened_dict({key: getattr(v, data) if isinstance(v, Each) else v for key, v in values})
    return config
