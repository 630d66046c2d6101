"""Measures the time and peak memory of whole commands whose features are cached, as the pool grows.

    python -m benchmarks.speed.fit_scale [--images 5000 25000 100000] [--commands fit suggest distill]

The images are tiny files. Their features are made up, in ten clusters, and put into a cache of this benchmark's own.
The backbone, and all that follows the cache, are real. There are 250 labels and no test set, so a fit cross-validates.
Commands are timed with their start-up. `coaching_jax.fit` and `CoachingClassifier` are timed from their second call on.
"""

import json
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import coaching_jax
from benchmarks.support import commands
from benchmarks.support.arguments import make_parser
from benchmarks.support.hardware import hardware
from coaching_jax.apps.fit.fitting import fast_encoder
from coaching_jax.data.copies import content_digest
from coaching_jax.sklearn import CoachingClassifier

LABELED = 250
CLASSES = 10
REPEATS = 3  # of each fit, after a first one that may have to compile


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--images", nargs="+", type=int, default=[5000, 25_000, 100_000])
    parser.add_argument("--commands", nargs="+", choices=("fit", "suggest", "distill"), default=["fit"])
    parser.add_argument("--distill-steps", type=int)
    arguments = parser.parse_args()
    print(json.dumps(hardware()))
    with tempfile.TemporaryDirectory() as folder:
        commands.use_cache_in(Path(folder))
        for count in arguments.images:
            measure_commands(Path(folder, str(count)), count, arguments.commands, arguments.distill_steps)


def measure_commands(root: Path, count: int, names: list[str], distill_steps: int | None) -> None:
    features, labels = make_images(root, count)
    inputs = [f"--labeled={root / 'labeled'}", f"--unlabeled={root / 'pool'}", "--config.dtype=float32"]
    if "suggest" in names:
        report(count, "suggest", commands.measure("suggest", *inputs, "--count=100"))
    if "distill" in names:
        commands.measure("fit", *inputs, f"--workdir={root / 'fit'}")
        steps = [f"--config.steps={distill_steps}"] if distill_steps else []
        report(
            count, "distill", commands.measure("distill", str(root / "fit"), f"--workdir={root / 'student'}", *steps)
        )
    if "fit" in names:
        for name in ["first"] + ["refit"] * REPEATS:
            with tempfile.TemporaryDirectory() as workdir:
                report(count, name, commands.measure("fit", *inputs, f"--workdir={workdir}"))
        in_python = {
            "fit": time_calls(coaching_jax.fit, root / "labeled", root / "pool"),
            "CoachingClassifier": time_calls(CoachingClassifier().fit, features, labels),
        }
        report(count, "second calls, in seconds", in_python)


def report(images: int, command: str, figures: dict[str, Any]) -> None:
    print(json.dumps({"images": images, "command": command, **figures}), flush=True)


def time_calls(function: Callable[..., object], *arguments: object) -> list[float]:
    """Returns the seconds of each call after the first."""
    seconds = timeit.repeat(lambda: function(*arguments), repeat=1 + REPEATS, number=1)
    return [round(call, 2) for call in seconds[1:]]


def make_images(root: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Writes the images and caches their features. Returns the features, and the labels with -1 for the pool."""
    encoder = fast_encoder({"dtype": "float32"})
    random = np.random.default_rng(count)
    classes = np.arange(count) % CLASSES
    centres = 0.25 * random.normal(size=(CLASSES, encoder.model.width))
    features = random.normal(centres[classes]).astype(np.float32)
    with encoder.cache() as cache:
        for index in range(count):
            file = root / ("labeled" if index < LABELED else "pool") / str(classes[index]) / f"{index}.ppm"
            file.parent.mkdir(parents=True, exist_ok=True)
            content = b"P6 32 32 255\n" + random.bytes(3 * 32 * 32)
            file.write_bytes(content)
            cache.put(content_digest(content), features[index])
    return features, np.where(np.arange(count) < LABELED, classes, -1)


if __name__ == "__main__":
    main()
