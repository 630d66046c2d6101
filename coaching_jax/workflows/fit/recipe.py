"""The settings of a fit. `student.init` and `student.freeze` choose one of three recipes, and any key goes on top."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from coaching_jax import schema
from coaching_jax.configs import cifar10_fast
from coaching_jax.data.locate import GIVEN_TO_FIT
from coaching_jax.errors import UserError
from coaching_jax.settings import Settings
from coaching_jax.training.stored_model import StoredModel

BACKBONE = "hf:facebook/dinov2-small"
CHOOSE_THE_RECIPE = ("student.init", "student.freeze", "teacher.init", "teacher.freeze")


def _both(**values: Any) -> dict[str, Any]:
    return {f"{role}.{key}": value for role in ("student", "teacher") for key, value in values.items()}


_EVERY_FIT = {
    **{"select": "last", "data.name": GIVEN_TO_FIT, "data.test": "none"},
    **{"method.feedback": "exact", "method.student_view": "strong"},
    **{"method.uda_temperature": 0.5, "method.uda_threshold": 0.8},
}
_FROZEN = {
    **{"steps": 300, "batch_size": 256, "unlabeled_batch_size": 128, "steps_per_call": 20, "log_every": 20},
    **{"augment.crop": 0, "augment.flip": False, "augment.ops": "none", "augment.feature_dropout": 0.3},
    **_both(lr=3, warmup_steps=20, weight_decay=3e-4, ema_decay=0),
    **{"finetune.steps": 30, "finetune.lr": 1, "finetune.batch_size": 1024},
}
_UNFROZEN = {
    **{"steps": 500, "batch_size": 16, "unlabeled_batch_size": 32, "log_every": 20, "checkpoint_every": 100},
    **_both(optimizer="adamw", lr=1e-5, warmup_steps=50, weight_decay=0.01, clip_norm=1),
    **_both(bn_decay=1),  # the heads were fitted under the backbone's own statistics, and small batches' are noisy
    **{"finetune.steps": 50, "finetune.lr": 3e-6, "finetune.batch_size": 32},
}
_FAST = flatten_dict(cifar10_fast.get_config().to_dict(), sep=".")
_FROM_NOTHING = {
    **{key: value for key, value in _FAST.items() if not key.startswith("data.")},
    "data.image_size": 32,
    "method.label_alignment": 0,  # it assumes balanced classes, and a user's pool may have any mix
}
_SHARED = ("arch", "init", "freeze")
_FIXED = (
    "data.",
    "method.name",
    "select",
    "finetune.image_size",
    "finetune.fixres",
    "finetune.between",
    *(f"teacher.{k}" for k in _SHARED),
)
_NEED_PIXELS = ("augment.crop", "augment.flip", "augment.ops", "augment.cutout", "augment.cutmix", "augment.noise")


def fit_settings(overrides: Mapping[str, Any]) -> Settings:
    init = overrides.get("student.init", BACKBONE)
    freeze = overrides.get("student.freeze", "none" if init == "none" else "backbone")
    recipe = _FROM_NOTHING if init == "none" else _FROZEN if freeze == "backbone" else _UNFROZEN
    settings = Settings.from_dict({**_EVERY_FIT, **recipe, **_both(init=init, freeze=freeze), **overrides})
    for key in overrides:
        if key.startswith(_FIXED) and key not in ("data.image_size", "data.eval_crop"):
            raise UserError(f"`fit` sets {key} itself. Its teacher is built as its student is, on the images given.")
        if key in _NEED_PIXELS and recipe is _FROZEN:
            raise UserError(f"A frozen backbone sees each image once, so {key} needs student.freeze=none.")
    if freeze == "backbone_weights":
        raise UserError("A fit trains all of its backbone or none: set student.freeze to none or backbone.")
    if init == "none" and freeze == "backbone":
        raise UserError("student.init=none leaves no backbone to freeze.")
    if init != "none" and "student.arch" in overrides:
        raise UserError("The backbone is the model that student.init names. student.arch needs student.init=none.")
    return with_networks(settings, arch=settings.student.arch)


def on_backbone(settings: Settings, backbone: StoredModel, keeps_size: bool) -> tuple[Settings, StoredModel]:
    """The settings with the backbone's architecture and image size, and the backbone with the settings' framing."""
    if backbone.framing.channels == 1 and settings.student.freeze == "none":
        raise UserError(f"{backbone.origin} takes gray images, and a fit can only use such a backbone frozen.")
    data = settings.data if keeps_size else dataclasses.replace(settings.data, image_size=backbone.framing.size)
    framed = dataclasses.replace(backbone, framing=data.evaluation_framing(backbone.framing.channels))
    return with_networks(dataclasses.replace(settings, data=data), arch=backbone.arch), framed


def with_networks(settings: Settings, **values: Any) -> Settings:
    networks: dict[str, Any] = {role: dataclasses.replace(n, **values) for role, n in settings.networks.items()}
    return dataclasses.replace(settings, **networks)


def baseline_settings(settings: Settings) -> Settings:
    """The same network on the labels alone. If the fit begins on the labels, this is that stage, at full length."""
    alone = settings.on_labels_alone()
    if not settings.start_on_labels:
        return alone
    first_stage = {
        "batch_size": sum(settings.batch_sizes.values()),
        "student.lr": settings.start_lr or settings.student.lr,
    }
    return schema.replace(alone, first_stage)


def heads_settings(settings: Settings) -> Settings:
    """For heads on cached features: the fit's own settings, unless those are for training the backbone."""
    heads = settings if settings.student.freeze == "backbone" else fit_settings({"seed": settings.seed})
    sizes = heads.batch_sizes | {"finetune.batch_size": heads.finetune.batch_size}
    even = {key: size + -size % jax.device_count() for key, size in sizes.items()}
    return with_networks(schema.replace(heads, {**even, "dtype": "float32"}), arch="none", init="none", freeze="none")
