"""All that we want to know of a GPU, within ten minutes, the most valuable part first.

    python -m benchmarks.speed.gpu --data=CIFAR10 --output=NEW_FOLDER [--toy]

CIFAR10 is a folder that data.path takes, or an archive of one. It needs no TensorFlow and no network.
Each part is a process with a limit of time, and leaves PART.json and PART.log as it ends. One that fails or is stopped
does not stop the next, and what it leaves of its time goes to the last. summary.json says how each ended.
"""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

SECONDS = 570  # of ten minutes, so that the last part can save when it is stopped
_SECONDS_TO_SAVE = 15
_TOY_RUN = {
    **{"steps": 4, "batch_size": 4, "unlabeled_batch_size": 4, "steps_per_call": 1, "augment.ops": "none"},
    **{"student.arch": "mlp8", "teacher.arch": "mlp8", "data.num_labeled": 6, "data.num_validation": 0},
}


class Part(NamedTuple):
    name: str
    seconds: float  # at most
    words: list[Any]  # after `python`


def parts(data: Path, output: Path, run: Path, toy: bool) -> list[Part]:
    config = ["--config=cifar10_gpu", *(f"--config.{key}={value}" for key, value in _TOY_RUN.items() if toy)]
    torch_arms = ["torch_channels_last", "torch_compiled"] if importlib.util.find_spec("torch") else []
    if toy:
        speed = ["--arms", "supervised", "--batch-size=2", "--rounds=1", "--seconds=0.01"]
        augmentation = ["--images=2", "--side=8"]
    else:
        speed = ["--arms", "cosine", *torch_arms, "--jobs=3"]
        augmentation = []
    coaching = ["-m", "coaching_jax"]
    return [
        Part("benchmark", 240, [*coaching, "benchmark", *config, f"--output={output / 'benchmark.json'}"]),
        Part(
            "speed",
            130,
            ["-m", "benchmarks.speed.step", "--networks=wrn28_2", *speed, f"--output={output / 'speed.json'}"],
        ),
        Part(
            "augmentation",
            30,
            ["-m", "benchmarks.speed.augmentation", *augmentation, f"--output={output / 'augmentation.json'}"],
        ),
        Part("accuracy", SECONDS, [*coaching, "train", *config, f"--config.data.path={data}", f"--workdir={run}"]),
    ]


def take(part: Part, seconds: float, output: Path) -> dict[str, Any]:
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
    if data.is_dir():
        return data
    shutil.unpack_archive(data, scratch / "data")
    (first, *others) = (scratch / "data").iterdir()
    return scratch / "data" if others else first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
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
            summary[part.name] = take(part, left if arguments.toy else min(part.seconds, left), output)
            print(part.name, summary[part.name], flush=True)
            (output / "summary.json").write_text(json.dumps(summary, indent=2))
        for name, kept in {"results.json": "accuracy.json", "metrics.jsonl": "accuracy.jsonl"}.items():
            if (run / name).exists():
                shutil.copy(run / name, output / kept)
    sys.exit(any(part["status"] != "done" for part in summary.values()))


if __name__ == "__main__":
    main()
