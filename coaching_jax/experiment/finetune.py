"""Section 3, detail 6: the student has never learned from the labels, so it can still be fine-tuned on them."""

from collections.abc import Mapping
from typing import Any

from coaching_jax.data.settings import GIVEN_TO_FIT
from coaching_jax.experiment.configuration import override, settings_of_record
from coaching_jax.experiment.train import train
from coaching_jax.support.errors import UserError
from coaching_jax.support.model_names import ModelName
from coaching_jax.support.paths import PathLike
from coaching_jax.training.run_directory import RunDirectory


def finetune(run: PathLike, workdir: PathLike, overrides: Mapping[str, Any]) -> dict[str, Any]:
    name = ModelName.parse(str(run))
    parent = RunDirectory.at(name.path)
    if parent == RunDirectory.at(workdir):
        raise UserError(f"Fine-tuning is a run of its own: give it another --workdir than {parent.path}.")
    record = parent.read_record()
    if record["data"]["name"] == GIVEN_TO_FIT:
        raise UserError(f"{parent.path} belongs to a fit, whose model is fine-tuned already.")
    if not parent.results.exists() and not name.step:
        raise UserError(f"{parent.path} has not finished. Resume it first, or name a step: RUN@STEP.")
    # The `finetune.` keys shape the recipe, and any other key then changes the result.
    recipe = {key: value for key, value in overrides.items() if key.startswith("finetune.")}
    trained = override(settings_of_record(record, parent.config).to_dict(), recipe)
    settings = trained.of_finetuning(f"{parent.path}{name.suffix}")
    if name.role == "teacher":
        as_student = {
            "student.arch": trained.teacher.arch,
            "student.image_size": 0 if trained.finetune.image_size else trained.teacher.image_size,
        }
        settings = override(settings.to_dict(), as_student)
    inside = parent.path in RunDirectory.at(workdir).path.parents  # then the two move together
    after = None if any(key.startswith("data.") for key in overrides) else parent
    return train(override(settings.to_dict(), overrides), workdir, movable=("student.init",) * inside, after=after)
