"""Iterated Coaching (Section 3.2): each round's student becomes the next round's teacher."""

import logging
from typing import Any

from coaching_jax.experiment import preparing
from coaching_jax.experiment.configuration import override, stored_settings
from coaching_jax.experiment.finetune import finetune
from coaching_jax.experiment.request import RequestedSettings
from coaching_jax.experiment.train import train
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike
from coaching_jax.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def train_rounds(request: RequestedSettings, rounds: int, workdir: PathLike) -> list[dict[str, Any]]:
    """The results of each round. Every round is an ordinary run, so finished ones are passed over."""
    settings = request.resuming(stored_settings(RunDirectory.at(workdir).path / "round_1"))
    if settings.method.teacher == "none":
        raise UserError(f"Rounds need a method with a teacher, and {settings.method_name} has none.")
    preparing.prepare_process(workdir)
    root = RunDirectory.at(workdir)
    results = []
    if root.exists():
        raise UserError(f"{root.path} holds a single run. Give the rounds a directory of their own.")
    with root.locked():
        changes: dict[str, Any] = {}
        for number in range(1, rounds + 1):
            logger.info("Round %d of %d.", number, rounds)
            run = RunDirectory(root.path / f"round_{number}")
            movable = ("teacher.init",) if number > 1 else ()
            result = train(override(settings.to_dict(), changes), run.path, movable=movable)
            delivered = run.path
            if settings.finetune.between_rounds:
                delivered = run.path / "finetune"
                result = finetune(run.path, delivered, {})
            results.append({"round": number, "model": str(delivered), **result})
            changes = {
                "seed": settings.seed + number,
                "teacher.init": str(delivered),
                "teacher.arch": settings.student.arch,
                "teacher.image_size": settings.student.image_size,
            }
    return results


def table(results: list[dict[str, Any]]) -> str:
    lines = ["round       step  validation top-1  test top-1  test top-5  model"]
    for result in results:
        validation, top1, top5 = (
            f"{result[split][measure]:.2%}" if split in result else "-"
            for split, measure in (("validation", "top1"), ("test", "top1"), ("test", "top5"))
        )
        lines.append(f"{result['round']:>5}{result['step']:>11}{validation:>18}{top1:>12}{top5:>12}  {result['model']}")
    return "\n".join(lines)
