"""Kills five commands at random moments, runs each again, and compares its output with that of an unbroken run.

    python -m benchmarks.speed.kills [--kills=10] [--commands train rounds tune fit shard]

A kill is SIGKILL, at a time drawn evenly over the work that is left. A directory is killed twice at most, since later
kills would crowd into the start-up. Every path has spaces, brackets and accents.
"""

import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.support.arguments import make_parser
from benchmarks.support.commands import COACHING, use_cache_in
from benchmarks.support.made_up_data import write_classes

_DIGITS = ["--config=digits", "--config.checkpoint_every=50", "--config.eval_every=100"]
IMAGES_TO_SHARD = 20_000
_OUTPUTS = ("results.json", "best_config.json", "study.json", "*.csv", "*.safetensors", "shards.json", "*-of-*")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--kills", type=int, default=10, help="for each command")
    names = ["train", "rounds", "tune", "fit", "shard"]
    parser.add_argument("--commands", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory(suffix=" [é] (1)") as folder:
        root = Path(folder)
        use_cache_in(root / "cache")
        commands = prepare_commands(root)
        for name in arguments.commands:
            counts = kill_repeatedly(commands[name], root / name, arguments.kills)
            print(json.dumps({"command": name, **counts}), flush=True)


def prepare_commands(root: Path) -> dict[str, list[str]]:
    """Writes the images, and returns the commands. Each still lacks its last word, the directory to write to."""
    labeled = write_classes(root / "labeled", 3, 15)
    pool = write_classes(root / "pool", 3, 150, seed=1)
    many = write_classes(root / "many", 10, IMAGES_TO_SHARD)
    return {
        "train": ["train", *_DIGITS, "--config.steps=1000", "--workdir"],
        "rounds": ["rounds", *_DIGITS, "--config.steps=300", "--rounds=3", "--workdir"],
        "tune": ["tune", *_DIGITS, "--trial-steps=200", "--trials=2", "--seeds=2", "--workdir"],
        "fit": ["fit", f"--labeled={labeled}", f"--unlabeled={pool}", "--config.data.image_size=56", "--workdir"],
        "shard": ["data", "shard", str(many), "--output"],
    }


def kill_repeatedly(words: list[str], output: Path, kills: int) -> dict[str, int]:
    """Returns the number of kills, and how many of the killed runs ended the same, ended differently, or failed."""
    command = [*COACHING, *words, str(output)]
    cached_features = output.parent / "cache/coaching_jax/features"
    start_up, whole = time_unbroken(command, output)
    expected = read_outputs(output)
    counts = {"kills": 0, "same": 0, "different": 0, "failed": 0}
    while counts["kills"] < kills:
        for folder in (output, cached_features):
            shutil.rmtree(folder, ignore_errors=True)
        latest = whole
        kills_before = counts["kills"]
        started = time.monotonic()
        while True:
            moment = random.uniform(start_up, latest) if counts["kills"] < min(kills, kills_before + 2) else None
            try:
                finished = subprocess.run(command, capture_output=True, text=True, timeout=moment)
                break
            except subprocess.TimeoutExpired:
                counts["kills"] += 1
                latest = max(start_up + 2, latest - (moment - start_up))  # less is left to do
        if finished.returncode:
            print(finished.stderr)
            counts["failed"] += 1
        elif counts["kills"] > kills_before:
            counts["same" if read_outputs(output) == expected else "different"] += 1
        else:  # it finished before the kill, as it may once its compilation is cached
            whole = time.monotonic() - started
    return counts


def time_unbroken(command: list[str], output: Path) -> tuple[float, float]:
    """Returns the seconds until `output` appears, and until the command ends."""
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not output.exists() and process.poll() is None:
            time.sleep(0.05)
        start_up = time.monotonic() - started
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return start_up, time.monotonic() - started


def read_outputs(output: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for pattern in _OUTPUTS for file in output.rglob(pattern)}


if __name__ == "__main__":
    main()
