"""The settings of a fit. `student.init` and `student.freeze` choose one of three recipes, and any key goes on top."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from coaching_jax.configs import cifar10_fast, preset_values
from coaching_jax.data.settings import GIVEN_TO_FIT
from coaching_jax.experiment.choices import with_method, with_names
from coaching_jax.experiment.configuration import override
from coaching_jax.experiment.request import RequestedSettings
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError
from coaching_jax.training.settings import Settings

BACKBONE = "hf:facebook/dinov2-small"
_CHOOSE_THE_RECIPE = ("student.init", "student.freeze", "teacher.init", "teacher.freeze")


def _both(**values: Any) -> dict[str, Any]:
    return {f"{role}.{key}": value for role in ("student", "teacher") for key, value in values.items()}


_EVERY_FIT = {"select": "last", "data.name": GIVEN_TO_FIT, "data.test": "none", "data.framing": "whole"}
_COACHING = {
    "method.feedback": "exact",
    "method.student_view": "strong",
    "method.uda_temperature": 0.5,
    "method.uda_threshold": 0.8,
}
_FROZEN = {
    "steps": 100,
    "batch_size": 256,
    "unlabeled_batch_size": 128,
    "log_every": 20,
    "augment.crop": 0,
    "augment.flip": False,
    "augment.ops": "none",
    "augment.feature_dropout": 0.3,
    **_both(lr=3, warmup_steps=20, weight_decay=3e-4, ema_decay=0),
    "teacher.lr": 0.3,
    "finetune.steps": 30,
    "finetune.lr": 1,
    "finetune.batch_size": 1024,
}
_FROZEN_COACHING = {"teacher.lr": 1, "method.label_temperature": 0.5}
# A consistency loss pushes toward the clusters, which need not be the classes. It is off unless one of these is set.
_OF_CONSISTENCY = ("method.consistency", "method.uda_", "method.alignment", "method.vat_", "method.threshold_decay")
_UNFROZEN = {
    "steps": 500,
    "batch_size": 16,
    "unlabeled_batch_size": 32,
    "log_every": 20,
    "checkpoint_every": 100,
    **_both(optimizer="adamw", lr=1e-5, warmup_steps=50, weight_decay=0.01, clip_norm=1),
    **_both(bn_decay=1),  # the heads were fitted under the backbone's own statistics, and small batches' are noisy
    "finetune.steps": 50,
    "finetune.lr": 3e-6,
    "finetune.batch_size": 32,
}
# The beginnings of the keys that a fit sets itself.
_FIXED = (
    "data.",
    "select",
    "finetune.image_size",
    "finetune.fixres",
    "finetune.between",
    "teacher.arch",
    "teacher.init",
    "teacher.freeze",
)
_FREE = ("data.image_size", "data.eval_crop", "data.framing", "data.path_column", "data.label_column")
# The beginnings of the keys that could have no effect on a head, which sees no pixels and has no run directory.
_NOT_FOR_A_HEAD = (
    *("augment.", "eval_every", "checkpoint_every", "keep_", "stop_on_collapse", "profile_steps"),
    *("steps_per_call", "sharding", "remat", "start_from_teacher", "metric_writer"),
    *_both(image_size=None, dropblock=None, bn_decay=None, unit_filters=None),
)
_FOR_A_HEAD = ("augment.feature_dropout", "augment.labeled")


def fit_request(overrides: Mapping[str, Any]) -> RequestedSettings:
    return RequestedSettings(fit_settings(overrides), frozenset({*with_names(overrides), *_CHOOSE_THE_RECIPE}))


def fit_settings(overrides: Mapping[str, Any]) -> Settings:
    overrides = with_names(overrides)
    init, freeze = _init_and_freeze(overrides)
    method = str(overrides.get("method.name", "coaching"))
    on_a_backbone = _COACHING | (_FROZEN if freeze == "backbone" else _UNFROZEN)
    recipe = _from_nothing(method) if init == "none" else on_a_backbone
    if freeze == "backbone" and method == "coaching":
        has_consistency = any(key.startswith(_OF_CONSISTENCY) for key in overrides)
        recipe |= _FROZEN_COACHING | {"method.uda_weight": float(has_consistency)}
    if method == "self_training":  # in a small pool, the default would let every class choose every image
        recipe = recipe | {"method.classes_per_image": 1}
    arch = _both(arch=overrides["student.arch"]) if "student.arch" in overrides else {}
    framing = {"data.framing": "square"} if "data.eval_crop" in overrides else {}  # which is a share of that square
    settings = override(_EVERY_FIT | recipe | framing | arch | _both(init=init, freeze=freeze), overrides)

    for key in overrides:
        if reason := reason_to_refuse(key, overrides):
            raise UserError(reason)
    if freeze not in ("none", "backbone"):
        raise UserError("A fit trains all of its backbone or none: set student.freeze to none or backbone.")
    if init == "none" and freeze == "backbone":
        raise UserError("student.init=none leaves no backbone to freeze.")
    return settings


def reason_to_refuse(key: str, overrides: Mapping[str, Any]) -> str:
    """Returns why the recipe that `overrides` choose cannot take a key, or a blank if it can."""
    init, freeze = _init_and_freeze(overrides)
    if key.startswith(_FIXED) and key not in _FREE:
        return f"`fit` sets {key} itself. Its teacher is built as its student is, on the images given."
    if freeze == "backbone" and key.startswith(_NOT_FOR_A_HEAD) and key not in _FOR_A_HEAD:
        return f"A fit trains only a head on frozen features, so {key} needs student.freeze=none."
    if init != "none" and key == "student.arch":
        return "The backbone is the model that student.init names. student.arch needs student.init=none."
    return ""


def on_backbone(settings: Settings, backbone: StoredModel, keeps_size: bool) -> tuple[Settings, StoredModel]:
    """Gives the settings the backbone's architecture and image size, and the backbone the settings' framing."""
    if backbone.framing.channels == 1 and settings.student.freeze == "none":
        raise UserError(f"{backbone.origin} takes gray images, and a fit can only use such a backbone frozen.")
    data = settings.data if keeps_size else dataclasses.replace(settings.data, image_size=backbone.framing.size)
    framed = dataclasses.replace(backbone, framing=data.evaluation_framing(backbone.framing.channels))
    return with_networks(dataclasses.replace(settings, data=data), arch=backbone.arch), framed


def with_networks(settings: Settings, **values: Any) -> Settings:
    networks: dict[str, Any] = {
        role: dataclasses.replace(network, **values) for role, network in settings.networks.items()
    }
    return dataclasses.replace(settings, **networks)


def baseline_settings(settings: Settings) -> Settings:
    """Trains the same network on the labels alone. If the fit begins that way, it is that stage, at full length."""
    return settings.of_first_stage() if settings.start_on_labels else settings.on_labels_alone()


def head_settings(settings: Settings) -> Settings:
    """The settings that train a head on features: the fit's own, unless those are for training the backbone."""
    if settings.student.freeze != "backbone":
        settings = fit_settings({"seed": settings.seed})
    return with_networks(settings, arch="none", init="none", freeze="none", dropblock=0)


def _init_and_freeze(overrides: Mapping[str, Any]) -> tuple[str, str]:
    init = overrides.get("student.init", BACKBONE)
    return init, overrides.get("student.freeze", "none" if init == "none" else "backbone")


def _from_nothing(method: str) -> dict[str, Any]:
    """The fast recipe, with that preset's settings for the method if it has any."""
    tuned_for = method if method in cifar10_fast.METHODS else "coaching"
    preset = preset_values("cifar10_fast", tuned_for)
    recipe = {key: value for key, value in preset.items() if not key.startswith("data.")}
    recipe["data.image_size"] = 32
    return with_method(recipe, method)
