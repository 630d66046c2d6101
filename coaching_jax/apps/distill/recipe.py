"""The settings of a distillation. Any key goes on top, but for those that it sets itself."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from coaching_jax.data.settings import GIVEN_TO_FIT
from coaching_jax.experiment.choices import with_names
from coaching_jax.experiment.configuration import override
from coaching_jax.experiment.request import RequestedSettings
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models import make_backbone
from coaching_jax.support.errors import UserError
from coaching_jax.training.loading import load_model

STUDENT = "hf:timm/mobilenetv3_small_100.lamb_in1k"
_FEWEST_STEPS = 300
_PASSES = 4  # over a large pool
_BATCH = 16
_RECIPE = {
    "batch_size": 8,
    "unlabeled_batch_size": _BATCH,
    "select": "last",
    "log_every": 20,
    "checkpoint_every": 100,
    "eval_every": 10**9,
    "data.name": GIVEN_TO_FIT,
    "data.test": "none",
    "data.framing": "whole",
    "data.image_size": 224,
    "augment.ops": "none",
    "student.init": STUDENT,
    "student.arch": "mobilenetv3_small",
    "student.optimizer": "adamw",
    "student.lr": 2.5e-4,  # with fixed statistics, three times this can ruin a MobileNet
    "student.head_lr_factor": 5,
    "student.warmup_steps": 30,
    "student.weight_decay": 0.01,
    "student.ema_decay": 0,
    "student.bn_decay": 1,  # the statistics of small batches are noisy
    "teacher.arch": "none",
    "teacher.lr": 0.3,  # at 3 and at 10, the feedback made the teacher worse
    "teacher.weight_decay": 0,
    "method.name": "distillation",
    "method.feedback": "none",
    "method.feedback_every": 4,
    "method.labels": "soft",
    "method.student_view": "strong",
    "method.supervised_weight": 0,
    "method.uda_weight": 0,
}
_FROM_NOTHING = {"student.init": "none", "student.lr": 3e-3, "student.head_lr_factor": 1, "student.bn_decay": 0.9}
_FIXED = (
    *("data.", "finetune.", "select", "start_", "end_on_labels", "teacher.arch", "teacher.init", "teacher.freeze"),
    *("teacher.image_size", "method.name", "method.follow_decay", "method.uda_", "method.consistency"),
)
_FREE = ("data.image_size", "data.framing", "data.path_column", "data.label_column")


def distill_request(overrides: Mapping[str, Any], pool_size: int) -> tuple[RequestedSettings, StoredModel | None]:
    """Returns the settings, and the pretrained model that the student starts from, if there is one."""
    overrides = with_names(overrides)
    if "student.image_size" in overrides:  # the teacher sees no pixels, so the data's size is the student's
        overrides["data.image_size"] = overrides.pop("student.image_size")
    for key in overrides:
        if key.startswith(_FIXED) and key not in _FREE:
            raise UserError(f"`distill` sets {key} itself.")
    if overrides.get("augment.crop") == "inception":
        raise UserError("`distill` frames each image once, so augment.crop must be a number of pixels.")
    recipe = _RECIPE | {"steps": max(_FEWEST_STEPS, math.ceil(_PASSES * pool_size / _BATCH))}
    init = overrides.get("student.init", "none" if "student.arch" in overrides else STUDENT)
    start = None if init == "none" else _load_start(str(init), overrides.get("student.arch"))
    if start is None:
        recipe |= _FROM_NOTHING
    else:  # the first layers of a pretrained network suit any image, and are the slowest to train
        has_first_layers = make_backbone(start.arch).first_layers
        recipe |= {"student.arch": start.arch, "student.freeze": "first_layers" if has_first_layers else "none"}
    if overrides.get("method.feedback", "exact") not in ("exact", "none"):
        recipe["method.labels"] = "sample"
    settings = override(recipe, overrides)
    if "augment.crop" not in overrides:
        augment = dataclasses.replace(settings.augment, crop=settings.data.image_size // 10)
        settings = dataclasses.replace(settings, augment=augment)
    return RequestedSettings(settings, frozenset({*overrides, "student.init"})), start


def _load_start(init: str, arch: str | None) -> StoredModel:
    start = load_model(init)
    if arch not in (None, start.arch):
        raise UserError(f"student.init={start.origin} is a {start.arch}. Leave out student.arch.")
    if start.framing.channels != 3:
        raise UserError(f"{start.origin} does not take colour images, and a student must.")
    return start
