"""Section 3, detail 6: the student has never learned from the labels, so it can still be fine-tuned on them."""

from collections.abc import Mapping
from typing import Any

from coaching_jax.data.locate import GIVEN_TO_FIT
from coaching_jax.experiment.configuration import override, settings_of_record
from coaching_jax.experiment.train import train
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike
from coaching_jax.training.loading import TEACHER
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings

_SWITCHED_OFF = ("weight_decay", "dropout", "dropblock", "warmup_steps", "wait_steps")


def finetune(run: PathLike, workdir: PathLike, overrides: Mapping[str, Any]) -> dict[str, Any]:
    parent = RunDirectory.at(str(run).removesuffix(TEACHER))
    if parent == RunDirectory.at(workdir):
        raise UserError(f"Fine-tuning is a run of its own: give it another --workdir than {parent.path}.")
    record = parent.read_record()
    if record["data"]["name"] == GIVEN_TO_FIT:
        raise UserError(f"{parent.path} belongs to a fit, whose model is fine-tuned already.")
    if not parent.results.exists():
        raise UserError(f"{parent.path} has not finished. Resume it first.")
    # The `finetune.` keys shape the recipe, and any other key then changes the result.
    recipe = {key: value for key, value in overrides.items() if key.startswith("finetune.")}
    trained = override(settings_of_record(record, parent.config).to_dict(), recipe)
    settings = finetune_settings(trained, str(parent.path))
    if str(run).endswith(TEACHER):
        as_student = {
            "student.init": f"{parent.path}{TEACHER}",
            "student.arch": trained.teacher.arch,
            "student.image_size": 0 if trained.finetune.image_size else trained.teacher.image_size,
        }
        settings = override(settings.to_dict(), as_student)
    inside = parent.path in RunDirectory.at(workdir).path.parents  # then the two move together
    return train(override(settings.to_dict(), overrides), workdir, movable=("student.init",) * inside)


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
