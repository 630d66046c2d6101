"""Three benchmarks for one GPU. Each ends within ten minutes, saves as it goes, and goes on when it is repeated.

    python -m benchmarks.speed.gpu search --data=CIFAR10 --output=DIR
    python -m benchmarks.speed.gpu profile --output=DIR
    python -m benchmarks.speed.gpu accuracy --data=CIFAR10 --output=DIR [--config=DIR/study/best_config.json]

search: tunes `cifar10_gpu` on validation images, over gpu_space.json.
profile: times and profiles the WRN-28-2 and ResNet-50 steps beside PyTorch's, then the views and `coaching benchmark`.
accuracy: trains the config and the labels alone, then the paper's `cifar10` preset and its control.

CIFAR10 is a folder that data.path takes, or an archive of one. None of this needs TensorFlow or a network.
Each part is a process with a time limit, and writes PART.log. If a part fails or is stopped, the next one still runs.
COMMAND.json says how each part ended.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.arguments import config_flags, make_parser
from benchmarks.support.timing import is_installed
from coaching_jax.experiment.configuration import load_settings

SECONDS = 570  # of ten minutes, so that the last part can save when it is stopped
_SECONDS_TO_SAVE = 15
_SPACE = Path(__file__).with_name("gpu_space.json")
_COACHING = ["-m", "coaching_jax"]
_TOY_CONFIG = {
    "steps": 2,
    "batch_size": 4,
    "unlabeled_batch_size": 4,
    "steps_per_call": 1,
    "data.image_size": 8,
    "augment.ops": "none",
    "augment.crop": 0,
    "student.arch": "mlp8",
    "teacher.arch": "mlp8",
    "data.num_labeled": 6,
    "data.num_validation": 6,
}


class Part(NamedTuple):
    name: str
    seconds: float  # at most
    words: list[str]  # after `python`


def search(data: Path, output: Path, config: str, toy: list[str]) -> list[Part]:
    start = {
        "data.path": data,
        "method.adaptive_threshold_decay": 0.99,  # it helps in short runs on a CPU (docs/results.md)
        "method.label_threshold": 0.1,  # 0 would leave it out, and the first trial would need a compilation of its own
    }
    size = ["--trials=2"] if toy else ["--trials=100", "--trial-steps=2000", f"--minutes={0.9 * SECONDS / 60}"]
    words = ["tune", f"--config={config}", *config_flags(start), *toy, f"--space={_SPACE}", *size]
    return [Part("tune", SECONDS, [*_COACHING, *words, f"--workdir={output / 'study'}"])]


def profile(output: Path, config: str, toy: list[str]) -> list[Part]:
    torch_styles = ["torch_channels_last", "torch_compiled"] if is_installed("torch") and not toy else []
    size = ["--rounds=1", "--seconds=0.01", *toy] if toy else ["--jobs=3"]

    def step(network: str, seconds: float, *words: str) -> Part:
        words += (f"--networks={network}", "--profile", f"--output={output / network}.json", *size)
        return Part(network, seconds, ["-m", "benchmarks.speed.step", *words])

    views = [f"--output={output / 'augmentation.json'}", *(["--images=2", "--side=8"] if toy else [])]
    benchmark = ["benchmark", f"--config={config}", *toy, f"--output={output / 'benchmark.json'}"]
    return [
        step("wrn28_2", 150, "--arms", "cosine", *torch_styles),
        step("resnet50", 240, "--batch-size=256", "--arms", "supervised", *(f"{s}_supervised" for s in torch_styles)),
        Part("augmentation", 30, ["-m", "benchmarks.speed.augmentation", *views]),
        Part("benchmark", 240, [*_COACHING, *benchmark]),
    ]


def accuracy(data: Path, output: Path, config: str, toy: list[str]) -> list[Part]:
    settings = load_settings(config)
    same_network = {"student.arch": settings.student.arch, "steps": settings.steps, "steps_per_call": 16}
    reference = {"steps": 15_000, "eval_every": 2500, "log_every": 500, "data.split": "stratified"}
    runs = {
        "coaching": (config, {}),
        "labels_alone": ("cifar10_fast:supervised", same_network),
        "paper": ("cifar10", reference),
        "paper_control": ("cifar10", reference | {"method.feedback": "none"}),
    }
    parts = []
    for name, (preset, changes) in runs.items():
        keys = config_flags(changes | {"data.path": data})
        words = ["train", f"--config={preset}", *keys, *toy, f"--workdir={output / name}"]
        parts.append(Part(name, SECONDS, [*_COACHING, *words]))
    return parts


def run_part(part: Part, seconds: float, output: Path) -> dict[str, Any]:
    started = time.monotonic()
    with (output / f"{part.name}.log").open("a") as log:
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


def as_folder(data: Path, unpacked: Path) -> Path:
    """Unpacks an archive, once. If it holds a single folder, that folder is the data."""
    if data.is_dir():
        return data
    if not unpacked.exists():
        shutil.unpack_archive(data, unpacked.with_suffix(".partial"))
        unpacked.with_suffix(".partial").rename(unpacked)
    (first, *others) = unpacked.iterdir()
    return unpacked if others else first


def main() -> None:
    deadline = time.monotonic() + SECONDS
    parser = make_parser(__doc__)
    parser.add_argument("command", choices=("search", "profile", "accuracy"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--config", default="cifar10_gpu")
    parser.add_argument("--toy", action="store_true", help="a rehearsal, small enough for a CPU")
    arguments = parser.parse_args()
    output = arguments.output
    toy = config_flags(_TOY_CONFIG) if arguments.toy else []
    if arguments.command == "profile":
        parts = profile(output, arguments.config, toy)
    elif arguments.data and arguments.data.exists():
        data = as_folder(arguments.data, output / "data")
        parts = (search if arguments.command == "search" else accuracy)(data, output, arguments.config, toy)
    else:
        parser.error("--data must name CIFAR-10")

    output.mkdir(parents=True, exist_ok=True)
    file = output / f"{arguments.command}.json"
    summary = json.loads(file.read_text()) if file.exists() else {}
    for part in parts:
        left = deadline - time.monotonic()
        is_done = summary.get(part.name, {}).get("status") == "done" and arguments.command != "search"
        if not is_done:
            summary[part.name] = run_part(part, min(part.seconds, left), output) if left > 0 else {"status": "waiting"}
        print(part.name, summary[part.name], flush=True)
        file.write_text(json.dumps(summary, indent=2))
    sys.exit(any(part["status"] != "done" for part in summary.values()))


if __name__ == "__main__":
    main()
