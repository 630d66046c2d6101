"""Kills five commands at random moments, runs each again, and compares what it leaves with an unbroken run's.

    python -m benchmarks.speed.kills [--kills=10]

A kill is SIGKILL, at a time drawn evenly over the work that is left. A directory is killed twice at most, since later
kills would crowd into the start-up. Every path has spaces, brackets and accents.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.support.commands import COACHING, write_classes

_DIGITS = ["--config=digits", "--config.checkpoint_every=50", "--config.eval_every=100"]
_DELIVERED = ("results.json", "best_config.json", "study.json", "*.csv", "*.safetensors", "shards.json", "*-of-*")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=10, help="for each command")
    kills = parser.parse_args().kills
    random.seed(0)
    with tempfile.TemporaryDirectory(suffix=" [é] (1)") as folder:
        root = Path(folder)
        os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        labeled, pool = write_classes(root / "labeled", 3, 15), write_classes(root / "pool", 3, 150, seed=1)
        commands = {
            "train": ["train", *_DIGITS, "--config.steps=1000", "--workdir"],
            "rounds": ["rounds", *_DIGITS, "--config.steps=300", "--rounds=3", "--workdir"],
            "tune": ["tune", *_DIGITS, "--trial-steps=200", "--trials=2", "--seeds=2", "--workdir"],
            "fit": ["fit", f"--labeled={labeled}", f"--unlabeled={pool}", "--config.data.image_size=56", "--workdir"],
            "shard": ["data", "shard", str(write_classes(root / "many", 10, 20_000)), "--output"],
        }
        for name, words in commands.items():
            print(json.dumps({"command": name, **kill_repeatedly(words, root / name, kills)}), flush=True)


def kill_repeatedly(words: list[str], output: Path, kills: int) -> dict[str, int]:
    command, features = [*COACHING, *words, str(output)], output.parent / "cache/coaching_jax/features"
    start_up, whole = time_unbroken(command, output)
    expected, counts = delivered(output), {"kills": 0, "same": 0, "different": 0, "failed": 0}
    while counts["kills"] < kills:
        for folder in (output, features):
            shutil.rmtree(folder, ignore_errors=True)
        latest, kills_before, started = whole, counts["kills"], time.monotonic()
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
            counts["same" if delivered(output) == expected else "different"] += 1
        else:  # it beat the kill, as it may once the compilation is cached
            whole = time.monotonic() - started
    return counts


def time_unbroken(command: list[str], output: Path) -> tuple[float, float]:
    """The seconds until `output` appears, and until the command ends."""
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not output.exists() and process.poll() is None:
            time.sleep(0.05)
        start_up = time.monotonic() - started
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return start_up, time.monotonic() - started


def delivered(output: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for pattern in _DELIVERED for file in output.rglob(pattern)}


if __name__ == "__main__":
    main()
