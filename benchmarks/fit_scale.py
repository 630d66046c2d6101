"""The time and the peak memory of a whole `coaching fit` once its features are cached, as the pool grows.

    python benchmarks/fit_scale.py [--images 5000 25000 100000]

The images are tiny files. Their features are made up, in ten clusters, and put into a cache of this benchmark's own.
The backbone, and all that follows the cache, are real. There are 250 labels and no test set, so a fit cross-validates.
"""

import argparse
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from arm import hardware
from strain import measure

from coaching_jax.data.settings import Framing
from coaching_jax.training.stored_model import load_model
from coaching_jax.workflows.fit import features
from coaching_jax.workflows.fit.recipe import BACKBONE

_LABELED, _CLASSES = 250, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", nargs="+", type=int, default=[5000, 25_000, 100_000])
    arguments = parser.parse_args()
    print(json.dumps(hardware()))
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            make_images(root, count)
            os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
            os.environ["XDG_CACHE_HOME"] = folder
            inputs = [f"--labeled={root / 'labeled'}", f"--unlabeled={root / 'pool'}", "--config.dtype=float32"]
            print(json.dumps({"images": count, **measure("fit", *inputs, f"--workdir={root / 'fit'}")}), flush=True)


def make_images(root: Path, count: int) -> None:
    model, random = dataclasses.replace(load_model(BACKBONE), framing=Framing(224)), np.random.default_rng(0)
    centres, rows = 0.25 * random.normal(size=(_CLASSES, model.width)), []
    for index in range(count):
        file = root / ("labeled" if index < _LABELED else "pool") / str(index % _CLASSES) / f"{index}.ppm"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content := b"P6 32 32 255\n" + random.bytes(3 * 32 * 32))
        rows.append(
            (features.content_digest(content), random.normal(centres[index % _CLASSES]).astype("<f4").tobytes())
        )
    with features.open_cache(root / "coaching_jax/features", model, "float32") as database:
        features.store(database, rows)


if __name__ == "__main__":
    main()
