"""The settings that fine-tune a student on the labels (Section 3, detail 6)."""

from typing import Any

from coaching_jax.experiment.configuration import override
from coaching_jax.training.settings import Settings

_SWITCHED_OFF = ("weight_decay", "dropout", "dropblock", "warmup_steps", "wait_steps")


def finetune_settings(trained: Settings, student: str) -> Settings:
    """The paper gives no recipe. This one has a small constant rate, the strong view, and no decay or dropout.

    `student` names the model to start from.
    """
    recipe = trained.finetune
    changes: dict[str, Any] = {
        "steps": recipe.steps,
        "batch_size": recipe.batch_size,
        "eval_every": min(trained.eval_every, max(1, recipe.steps // 10)),
        "select": "best",  # among them the student as it came, so fine-tuning never validates worse
        "augment.labeled": "strong",
        "augment.cutmix": 0,
        "student.init": student,
        "student.lr": recipe.lr,
        "student.schedule": "constant",
        **{f"student.{key}": 0 for key in _SWITCHED_OFF},
        "teacher.init": "none",
    }
    if recipe.image_size:
        changes |= {"data.image_size": recipe.image_size, "data.eval_size": 0, "student.image_size": 0}
    if recipe.fixres:
        # FixRes (Touvron et al., 2019): the last layer and BatchNorm's statistics adapt to images as they are tested.
        changes |= {"student.freeze": "backbone_weights", "augment.labeled": "weak", "augment.crop": 0}
        changes |= {"data.eval_crop": 1}
    return override(trained.on_labels_alone().to_dict(), changes)
