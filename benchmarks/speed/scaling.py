"""Time and peak memory of whole commands on a job of the usual size, and on one with ten times as much of one thing.

    prlimit --data=4000000000 python -m benchmarks.speed.scaling

The network is small, so that what surrounds the step shows.
"""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.support.commands import measure, write_classes

USUAL = {"images": 5000, "classes": 10, "steps": 1000, "checkpoints": 10}
_TRAIN = ["train", "--config=digits", "--config.data.num_labeled=500", "--config.data.num_validation=500"]


def main() -> None:
    jobs = {"usual": USUAL} | {f"ten times the {key}": USUAL | {key: 10 * value} for key, value in USUAL.items()}
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder  # every job compiles afresh
            for command, figures in run(Path(folder), **job).items():
                print(json.dumps({"job": name, "command": command, **figures}), flush=True)


def run(root: Path, images: int, classes: int, steps: int, checkpoints: int) -> dict[str, dict[str, float]]:
    data, model = write_classes(root / "data/train", classes, images), str(root / "run")
    train = [*_TRAIN, f"--config.data.path={data.parent}", f"--config.steps={steps}"]
    train += [f"--config.checkpoint_every={steps // checkpoints}", f"--config.keep_checkpoints={checkpoints}"]
    figures = {"train": measure(*train, f"--workdir={model}")}
    figures["report"] = measure("report", model, f"--output={root / 'report.html'}")
    if (steps, checkpoints) == (USUAL["steps"], USUAL["checkpoints"]):  # the others do not depend on these two
        figures["predict"] = measure("predict", model, str(data))
        figures["data check"] = measure("data", "check", str(data))
        figures["data shard"] = measure("data", "shard", str(data), f"--output={root / 'shards'}")
    return figures


if __name__ == "__main__":
    main()
