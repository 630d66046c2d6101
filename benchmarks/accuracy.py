"""Test accuracy and wall time of one config over seeds, each a whole `coaching train` with its start-up.

    python benchmarks/accuracy.py digits --seeds=10 --workdir=runs/digits [--config.KEY=VALUE ...]

A seed sets the weights, the batches and which images are labeled. Run it again to carry on; a run that was resumed or
finished already is not timed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("config")
    parser.add_argument("--seeds", type=int, required=True)
    parser.add_argument("--workdir", type=Path, required=True)
    arguments, overrides = parser.parse_known_args()
    scores, seconds = [], []
    for seed in range(arguments.seeds):
        workdir = arguments.workdir / f"seed_{seed}"
        words = [
            f"--config={arguments.config}",
            f"--config.seed={seed}",
            f"--config.data.split_seed={seed}",
            *overrides,
        ]
        fresh, started = not workdir.exists(), time.perf_counter()
        command = [sys.executable, "-m", "coaching_jax", "train", *words, f"--workdir={workdir}"]
        results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        seconds += [round(time.perf_counter() - started, 1)] * fresh
        scores.append(round(100 * results["test"]["top1"], 2))
    summary = {"config": [arguments.config, *overrides], "mean": round(statistics.mean(scores), 2)}
    spread = round(statistics.stdev(scores), 2) if len(scores) > 1 else None
    print(json.dumps({**summary, "standard_deviation": spread, "test_top1": scores, "seconds": seconds}))


if __name__ == "__main__":
    main()
