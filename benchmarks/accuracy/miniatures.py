"""Trains a miniature of each preset: its own losses and schedule, with a small network, on CIFAR-100.

    python -m benchmarks.accuracy.miniatures CIFAR100 --workdir=DIR [--jobs 2] [--only cifar10:uda ...]

It resumes, passes any `--config.KEY=VALUE` on to every run, and prints a table of validation scores. A miniature must
reach three quarters of its preset's score on the labels alone. One that does not may only be slow, so it and its
baseline get a second run, three times as long. The command fails if that run misses too, or if any run was stopped.
"""

import functools
import math
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict

import coaching_jax
from benchmarks.support import commands
from benchmarks.support.arguments import config_flags, make_parser, parse_with_overrides
from coaching_jax.configs import PRESETS, preset_methods
from coaching_jax.methods import METHODS
from coaching_jax.training.log_files import read_rows
from coaching_jax.training.run_directory import RunDirectory


class Scale(NamedTuple):
    arch: str
    steps: int
    images_per_step: int  # labeled and unlabeled together, at most
    image_size: int
    labeled: int
    validation: int
    pool_per_class: int


CIFAR100 = Scale("cnn16", 1500, images_per_step=256, image_size=32, labeled=5000, validation=5000, pool_per_class=450)
_BASELINES = {"cifar10_mpl": "cifar10", "cifar10_gpu": "cifar10_fast"}  # for the presets that have only Coaching
_SHARE_TO_REACH = 0.75
_STOPPED = 3  # the exit status of a run that diverged or collapsed


def miniature(name: str, scale: Scale) -> dict[str, Any]:
    """Returns the keys that shrink PRESET:METHOD. No loss weight, temperature or fixed threshold is among them."""
    config = flatten_dict(coaching_jax.get_config(name).to_dict(), sep=".")
    keys = {"steps": scale.steps, "steps_per_call": 1, "log_every": scale.steps // 30, "select": "last"}
    keys |= {"eval_every": scale.steps // 5, "checkpoint_every": scale.steps}
    keys |= {"student.arch": scale.arch, "teacher.arch": scale.arch}
    keys |= {"data.num_labeled": scale.labeled, "data.num_validation": scale.validation, "data.split": "stratified"}
    keys |= {"data.image_size": scale.image_size, "data.eval_crop": 1, "data.unlabeled": "", "data.test": "none"}

    zoom = scale.image_size / config["data.image_size"]
    has_inception_crop = config["augment.crop"] == "inception"
    keys["augment.crop"] = scale.image_size // 8 if has_inception_crop else int(zoom * config["augment.crop"])
    keys["augment.cutout"] = int(zoom * config["augment.cutout"])

    # The batches keep their ratio, and the rates fall with the square root of their size.
    unlabeled = config["unlabeled_batch_size"] or config["batch_size"]
    shrink = min(1, scale.images_per_step / (config["batch_size"] + unlabeled))
    keys["batch_size"] = round(shrink * config["batch_size"])
    keys["unlabeled_batch_size"] = round(shrink * unlabeled)
    for key in ("student.lr", "teacher.lr", "start_lr"):
        keys[key] = math.sqrt(shrink) * config[key]

    # Each phase keeps its share of the run, but gets at least a thirtieth of it.
    for key, value in config.items():
        if key.endswith(("warmup_steps", "wait_steps", "_on_labels")) and value:
            keys[key] = max(value * scale.steps // config["steps"], scale.steps // 30)
    if name.endswith(":freematch"):  # or its threshold would not leave its first value within the run
        keys["method.threshold_decay"] = min(config["method.threshold_decay"], 1 - 15 / scale.steps)
    if "method.images_per_class" in config:
        keys["method.images_per_class"] = 2 * scale.pool_per_class // 3
    return keys


def baseline_of(name: str) -> str:
    preset = name.partition(":")[0]
    return f"{_BASELINES.get(preset, preset)}:supervised"


def starts_from_a_trained_teacher(name: str) -> bool:
    return coaching_jax.get_config(name).teacher.init != "none"


def all_names() -> list[str]:
    """Returns each PRESET:METHOD, except for the presets whose full run takes only minutes."""
    presets = [preset for preset in PRESETS if not preset.startswith(("digits", "fashion_mnist"))]
    return [f"{preset}:{method}" for preset in presets for method in preset_methods(preset)]


@functools.cache
def first_equivalent(name: str) -> str:
    """Returns the first preset with the same miniature, so that it is trained only once."""

    def shrunk(name: str) -> dict[str, Any]:
        config = flatten_dict(coaching_jax.get_config(name).to_dict(), sep=".")
        return config | miniature(name, CIFAR100) | {"preset": "", "data.name": ""}

    of_its_method = [other for other in all_names() if other.partition(":")[2] == name.partition(":")[2]]
    return next((other for other in of_its_method if shrunk(other) == shrunk(name)), name)


class Outcome(NamedTuple):
    student: float
    teacher: float | None  # only if the method trains it
    was_stopped: bool


class Row(NamedTuple):
    name: str
    steps: int
    own: Outcome
    labels_alone: Outcome

    @property
    def share(self) -> float:
        return max(self.own.student, self.own.teacher or 0) / (self.labels_alone.student or math.nan)

    @property
    def is_high_enough(self) -> bool:
        return self.share >= _SHARE_TO_REACH

    def __str__(self) -> str:
        teacher = "" if self.own.teacher is None else f"{100 * self.own.teacher:.1f}"
        scores = f"{100 * self.own.student:.1f} | {teacher} | {100 * self.labels_alone.student:.1f}"
        return f"| `{self.name}` | {self.steps:,} | {scores} | {self.share:.2f}{' (stopped)' * self.own.was_stopped} |"


def train(name: str, scale: Scale, flags: list[str], root: Path, cores: set[int]) -> Outcome:
    workdir = root / name.replace(":", "_")
    keys = miniature(name, scale)
    if starts_from_a_trained_teacher(name):
        keys["teacher.init"] = root / first_equivalent(baseline_of(name)).replace(":", "_")
    words = ["train", f"--config={name}", *config_flags(keys), *flags, f"--workdir={workdir}"]
    status = commands.run_logged(*words, log=workdir.with_suffix(".log"), cores=cores, allowed=(0, _STOPPED))

    rows = [row for row in read_rows(RunDirectory.at(workdir).metrics) if "validation_top1" in row]
    last = rows[-1] if rows else {}
    trains_teacher = METHODS[name.partition(":")[2]].teacher == "learns"
    teacher = last.get("teacher_validation_top1") if trains_teacher else None
    outcome = Outcome(last.get("validation_top1", 0), teacher, was_stopped=status == _STOPPED)
    print(name, scale.steps, outcome, file=sys.stderr, flush=True)
    return outcome


def train_all(names: list[str], scale: Scale, flags: list[str], workdir: Path, jobs: int) -> list[Row]:
    """Each job has cores of its own. The baselines come first, since some runs start from them."""
    root = workdir.absolute() / f"{scale.steps}_steps"
    cores = sorted(os.sched_getaffinity(0))
    free = queue.SimpleQueue[set[int]]()
    for job in range(jobs):
        free.put(set(cores[job::jobs] or cores))

    def on_free_cores(name: str) -> Outcome:
        own = free.get()
        try:
            return train(name, scale, flags, root, own)
        finally:
            free.put(own)

    baselines = list(dict.fromkeys(first_equivalent(baseline_of(name)) for name in names))
    others = [name for name in dict.fromkeys(map(first_equivalent, names)) if name not in baselines]
    outcomes: dict[str, Outcome] = {}
    with ThreadPoolExecutor(jobs) as threads:
        for group in (baselines, others):
            outcomes |= zip(group, threads.map(on_free_cores, group), strict=True)
    return [
        Row(name, scale.steps, outcomes[first_equivalent(name)], outcomes[first_equivalent(baseline_of(name))])
        for name in names
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", help="CIFAR-100, in any form that data.path takes")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=all_names(), metavar="PRESET:METHOD")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    arguments, overrides = parse_with_overrides(parser)
    flags = [f"--config.data.path={arguments.data}", "--config.seed=1", "--config.data.split_seed=1"]
    flags += config_flags(overrides)

    first = train_all(arguments.only, CIFAR100, flags, arguments.workdir, arguments.jobs)
    slow = [row.name for row in first if not row.is_high_enough]
    longer = CIFAR100._replace(steps=3 * CIFAR100.steps)
    second = train_all(slow, longer, flags, arguments.workdir, arguments.jobs)
    print("| Miniature | Steps | Student | Teacher | The labels alone | The better network's share of that |")
    print("|---|---|---|---|---|---|", *first, *second, sep="\n")
    failed = {row.name for row in (*first, *second) if row.own.was_stopped}
    failed |= {row.name for row in second if not row.is_high_enough}
    if failed:
        sys.exit(f"These did not learn: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
