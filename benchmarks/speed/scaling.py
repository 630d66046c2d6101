"""Measures the time and peak memory of whole commands on a usual job, and on jobs that are ten times as large.

    prlimit --data=4000000000 python -m benchmarks.speed.scaling

Each larger job has ten times the images, the classes, the steps or the checkpoints. The network is small, so that the
costs around the step show.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.support import commands
from benchmarks.support.arguments import make_parser
from benchmarks.support.made_up_data import write_classes

USUAL = {"images": 5000, "classes": 10, "steps": 1000, "checkpoints": 10}
JOBS = {"usual": USUAL} | {f"ten times the {key}": USUAL | {key: 10 * value} for key, value in USUAL.items()}
_TRAIN = ["train", "--config=digits", "--config.data.num_labeled=500", "--config.data.num_validation=500"]


def main() -> None:
    make_parser(__doc__).parse_args()
    for name, job in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            commands.use_cache_in(Path(folder))  # so that every job compiles afresh
            for command, figures in measure_job(Path(folder), **job).items():
                print(json.dumps({"job": name, "command": command, **figures}), flush=True)


def measure_job(root: Path, images: int, classes: int, steps: int, checkpoints: int) -> dict[str, dict[str, float]]:
    data = write_classes(root / "data/train", classes, images)
    model = str(root / "run")
    train = [*_TRAIN, f"--config.data.path={data.parent}", f"--config.steps={steps}"]
    train += [f"--config.checkpoint_every={steps // checkpoints}", f"--config.keep_checkpoints={checkpoints}"]
    figures = {"train": commands.measure(*train, f"--workdir={model}")}
    figures["report"] = commands.measure("report", model, f"--output={root / 'report.html'}")
    # The other commands do not depend on the steps or the checkpoints.
    if (steps, checkpoints) == (USUAL["steps"], USUAL["checkpoints"]):
        figures["predict"] = commands.measure("predict", model, str(data))
        figures["data check"] = commands.measure("data", "check", str(data))
        figures["data shard"] = commands.measure("data", "shard", str(data), f"--output={root / 'shards'}")
    return figures


if __name__ == "__main__":
    main()
