"""Runs four benchmarks on a GPU within ten minutes: `coaching benchmark`, step.py, augmentation.py and a training run.

    python -m benchmarks.speed.gpu --data=CIFAR10 --output=NEW_FOLDER [--toy]

CIFAR10 is a folder that data.path takes, or an archive of one. It needs no TensorFlow and no network.
Each part is a process with a time limit, and writes PART.json and PART.log. If a part fails or is stopped, the next one
still runs. The training run gets all the time that is left. summary.json says how each part ended.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.arguments import config_flags, make_parser
from benchmarks.support.timing import is_installed

SECONDS = 570  # of ten minutes, so that the last part can save when it is stopped
_SECONDS_TO_SAVE = 15
_TOY_CONFIG = {
    "steps": 2,
    "batch_size": 4,
    "unlabeled_batch_size": 4,
    "steps_per_call": 1,
    "method.feedback_every": 1,
    "data.image_size": 8,
    "augment.ops": "none",
    "augment.crop": 0,
    "augment.cutout": 0,
    "student.arch": "mlp8",
    "teacher.arch": "mlp8",
    "data.num_labeled": 6,
    "data.num_validation": 0,
}


class Part(NamedTuple):
    name: str
    seconds: float  # at most
    words: list[str]  # after `python`


def parts(data: Path, output: Path, run: Path, toy: bool) -> list[Part]:
    config = ["--config=cifar10_gpu"]
    step = ["--networks=wrn28_2", f"--output={output / 'speed.json'}"]
    augmentation = [f"--output={output / 'augmentation.json'}"]
    if toy:
        config += config_flags(_TOY_CONFIG)
        step += ["--arms", "supervised", "--rounds=1", "--seconds=0.01", *config_flags(_TOY_CONFIG)]
        augmentation += ["--images=2", "--side=8"]
    else:
        torch_arms = ["torch_channels_last", "torch_compiled"] if is_installed("torch") else []
        step += ["--arms", "cosine", *torch_arms, "--jobs=3"]
    coaching = ["-m", "coaching_jax"]
    return [
        Part("benchmark", 240, [*coaching, "benchmark", *config, f"--output={output / 'benchmark.json'}"]),
        Part("speed", 130, ["-m", "benchmarks.speed.step", *step]),
        Part("augmentation", 30, ["-m", "benchmarks.speed.augmentation", *augmentation]),
        Part("accuracy", SECONDS, [*coaching, "train", *config, f"--config.data.path={data}", f"--workdir={run}"]),
    ]


def run_part(part: Part, seconds: float, output: Path) -> dict[str, Any]:
    started = time.monotonic()
    with (output / f"{part.name}.log").open("w") as log:
        process = subprocess.Popen([sys.executable, *part.words], stdout=log, stderr=log)
        try:
            status = "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            status = "out of time"
            stop(process)
    return {"status": status, "seconds": round(time.monotonic() - started, 1)}


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        process.kill()


def as_folder(data: Path, scratch: Path) -> Path:
    """Unpacks an archive. If it holds a single folder, that folder is the data."""
    if data.is_dir():
        return data
    shutil.unpack_archive(data, scratch / "data")
    (first, *others) = (scratch / "data").iterdir()
    return scratch / "data" if others else first


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--toy", action="store_true", help="a rehearsal, small enough for a CPU")
    arguments = parser.parse_args()
    output = arguments.output
    if not arguments.data.exists():
        parser.error(f"{arguments.data} does not exist")
    if any(output.glob("*.json")):
        parser.error(f"{output} holds figures already")

    deadline = time.monotonic() + SECONDS
    output.mkdir(parents=True, exist_ok=True)
    summary = {}
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        for part in parts(as_folder(arguments.data, Path(scratch)), output, run, arguments.toy):
            left = deadline - time.monotonic()
            summary[part.name] = run_part(part, left if arguments.toy else min(part.seconds, left), output)
            print(part.name, summary[part.name], flush=True)
            (output / "summary.json").write_text(json.dumps(summary, indent=2))
        for name, kept in {"results.json": "accuracy.json", "metrics.jsonl": "accuracy.jsonl"}.items():
            if (run / name).exists():
                shutil.copy(run / name, output / kept)
    sys.exit(any(part["status"] != "done" for part in summary.values()))


if __name__ == "__main__":
    main()
