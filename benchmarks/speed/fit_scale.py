"""The time and the peak memory of whole commands once their features are cached, as the pool grows.

    python -m benchmarks.speed.fit_scale [--images 5000 25000 100000] [--commands fit suggest distill]

The images are tiny files. Their features are made up, in ten clusters, and put into a cache of this benchmark's own.
The backbone, and all that follows the cache, are real. There are 250 labels and no test set, so a fit cross-validates.
Commands are timed with their start-up. `coaching_jax.fit` and `CoachingClassifier` are timed from their second call on.
"""

import argparse
import json
import os
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import coaching_jax
from benchmarks.support.commands import measure
from benchmarks.support.timing import hardware
from coaching_jax.apps.fit.fitting import fast_encoder
from coaching_jax.data.copies import content_digest
from coaching_jax.sklearn import CoachingClassifier

_LABELED, _CLASSES = 250, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", nargs="+", type=int, default=[5000, 25_000, 100_000])
    parser.add_argument("--commands", nargs="+", choices=("fit", "suggest", "distill"), default=["fit"])
    parser.add_argument("--distill-steps", type=int)
    arguments = parser.parse_args()
    print(json.dumps(hardware()))
    os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for count in arguments.images:
            root = Path(folder, str(count))
            features, labels = make_images(root, count)
            inputs = [f"--labeled={root / 'labeled'}", f"--unlabeled={root / 'pool'}", "--config.dtype=float32"]
            if "suggest" in arguments.commands:
                report(count, "suggest", measure("suggest", *inputs, "--count=100"))
            if "distill" in arguments.commands:
                measure("fit", *inputs, f"--workdir={root / 'fit'}")
                steps = [f"--config.steps={arguments.distill_steps}"] * bool(arguments.distill_steps)
                report(count, "distill", measure("distill", str(root / "fit"), f"--workdir={root / 'student'}", *steps))
            if "fit" in arguments.commands:
                for name in ("first", "refit", "refit", "refit"):  # the first may have to compile
                    with tempfile.TemporaryDirectory() as workdir:
                        report(count, name, measure("fit", *inputs, f"--workdir={workdir}"))
                in_python = {
                    "fit": seconds(coaching_jax.fit, root / "labeled", root / "pool"),
                    "CoachingClassifier": seconds(CoachingClassifier().fit, features, labels),
                }
                report(count, "second calls, in seconds", in_python)


def report(images: int, command: str, figures: dict[str, Any]) -> None:
    print(json.dumps({"images": images, "command": command, **figures}), flush=True)


def seconds(function: Callable[..., object], *arguments: object) -> list[float]:
    """Of three calls after the first."""
    return [round(time, 2) for time in timeit.repeat(lambda: function(*arguments), repeat=4, number=1)[1:]]


def make_images(root: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives their features, and their labels with -1 in the pool."""
    encoder = fast_encoder({"dtype": "float32"})
    random = np.random.default_rng(count)
    classes = np.arange(count) % _CLASSES
    centres = 0.25 * random.normal(size=(_CLASSES, encoder.model.width))
    features = random.normal(centres[classes]).astype(np.float32)
    with encoder.cache() as cache:
        for index in range(count):
            file = root / ("labeled" if index < _LABELED else "pool") / str(classes[index]) / f"{index}.ppm"
            file.parent.mkdir(parents=True, exist_ok=True)
            content = b"P6 32 32 255\n" + random.bytes(3 * 32 * 32)
            file.write_bytes(content)
            cache.put(content_digest(content), features[index])
    return features, np.where(np.arange(count) < _LABELED, classes, -1)


if __name__ == "__main__":
    main()
