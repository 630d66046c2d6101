"""Made-up images, and the `coaching` command, for the benchmarks that put it under strain."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

COACHING = [sys.executable, "-m", "coaching_jax"]
# A child's peak memory counts its parent's, so a small process stands between.
_MEASURE = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); " + (
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure(*words: str) -> dict[str, float]:
    """The time and the peak memory of one whole command."""
    started = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", _MEASURE, *COACHING, *words])
    return {"seconds": round(time.perf_counter() - started, 1), "peak_mib": int(peak) // 1024}


def write_classes(root: Path, classes: int, images: int, seed: int = 0) -> Path:
    """`images` JPEG files in all: each class's own pattern, under noise."""
    patterns = np.random.default_rng(0).uniform(0, 160, (classes, 32, 32, 3))
    random = np.random.default_rng(seed + 1)
    for index in range(images):
        (folder := root / f"class {index % classes}").mkdir(parents=True, exist_ok=True)
        pixels = patterns[index % classes] + random.uniform(0, 95, patterns.shape[1:])
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.jpg")
    return root
