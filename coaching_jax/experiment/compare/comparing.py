"""Trains every arm on every seed, each as an ordinary run."""

import logging
from typing import Any

import jax
import numpy as np
from etils import epath

from coaching_jax.data.opening import has_validation
from coaching_jax.data.settings import Columns
from coaching_jax.experiment import preparing
from coaching_jax.experiment.compare import summary, tables
from coaching_jax.experiment.compare.arms import Arm
from coaching_jax.experiment.evaluate import evaluate_model
from coaching_jax.experiment.finetune import finetune
from coaching_jax.experiment.train import train
from coaching_jax.support.errors import Collapsed, Diverged, UserError
from coaching_jax.support.paths import PathLike
from coaching_jax.training.distributed import together
from coaching_jax.training.log_files import read_rows
from coaching_jax.training.mesh import check_divides, make_mesh
from coaching_jax.training.own_code import has_own_code
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.state import StateBuilder

logger = logging.getLogger(__name__)


def compare(arms: list[Arm], seeds: int, workdir: PathLike) -> dict[str, Any]:
    """Trains all arms on one seed before the next, so that an unfinished comparison is paired too."""
    preparing.prepare_process(workdir)
    root = RunDirectory.at(workdir)
    _check(arms, root)
    runs: dict[str, list[summary.Run]] = {arm.name: [] for arm in arms}
    with root.locked():
        for number in range(seeds):
            for arm in arms:
                logger.info("Seed %d of %d: %s.", number + 1, seeds, arm.name)
                runs[arm.name].append(_run(arm, number, root.path))
            comparison = summary.summarise(arms, runs)
            with together():
                if jax.process_index() == 0:
                    tables.write(root.path, comparison)
    return comparison


def _check(arms: list[Arm], root: RunDirectory) -> None:
    """Refuses at once what would otherwise fail only when its arm's turn came."""
    if root.exists():
        raise UserError(f"{root.path} holds a single run. Give the comparison a directory of its own.")
    summary.read(root.path)  # refuses a file of that name that is not ours to replace
    for arm in arms:
        check_divides(arm.settings.batch_sizes, jax.device_count())
        data = arm.settings.data
        if data.test == "none" and not has_validation(data):
            raise UserError(f"{arm.name} has neither test nor validation images to be scored on.")
        if has_own_code(arm.settings) and not (root.path / arm.folder).exists():
            StateBuilder(arm.settings, preparing.open_data(arm.settings).summary, make_mesh()).try_own_code()


def _run(arm: Arm, number: int, root: epath.Path) -> summary.Run:
    settings = arm.settings.reseeded(number)
    trained = root / arm.folder / f"seed_{settings.seed}"
    parts = [trained / "teacher", trained]
    if arm.finetuned:
        parts.append(trained / "finetune")
    run: summary.Run = {"seed": settings.seed, "directory": str(parts[-1].relative_to(root))}
    try:
        results = train(settings, trained)
        if arm.finetuned:
            results = finetune(trained, parts[-1], {})
    except Collapsed as collapse:  # leaving it out would flatter the arm
        logger.warning("%s collapsed on seed %d, and is counted with its score. %s", arm.name, settings.seed, collapse)
        run |= {"collapsed": True, "directory": str(epath.Path(collapse.run).relative_to(root))}
        results = _scores_so_far(collapse.run)
    except Diverged as error:
        logger.warning("%s diverged on seed %d, and is left out of the means. %s", arm.name, settings.seed, error)
        return run | {"diverged": True}
    scores: summary.Run = {split: results[split]["top1"] for split in ("validation", "test") if split in results}
    return run | {"diverged": False, **scores, "seconds": sum(_seconds(RunDirectory(part)) for part in parts)}


def _scores_so_far(run: str) -> dict[str, Any]:
    counts = RunDirectory.at(run).read_record()["split"]
    splits = [split for split in ("validation", "test") if counts[split]]
    return {split: evaluate_model(run, split, test=None, image_size=None, columns=Columns()) for split in splits}


def _seconds(run: RunDirectory) -> float:
    """Returns the training time at the run's median speed, which leaves out compiling, evaluating and saving."""
    rows = [row for row in read_rows(run.metrics) if "steps_per_second" in row]
    speeds = [row["steps_per_second"] for row in rows[1:] or rows]  # the first row's time includes the compilation
    return rows[-1]["step"] / float(np.median(speeds)) if rows else 0.0
