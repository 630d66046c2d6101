"""The speed of our step and of our loop, beside the same step in PyTorch, on whatever hardware JAX finds.

    python -m benchmarks.speed.step [--data=CIFAR10] [--networks wrn28_2 resnet50] [--arms ...] [--output=FILE.json]

A network's arms are all built first. Then they take turns, round after round, so that noise falls on all alike.
A bare step gets views that are ready on the device. With --data, the loops run too: real images, augmentation and logs.
The `torch` arms need PyTorch, which the package does not: pip install torch
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

from benchmarks.speed import step_in_jax, step_in_torch
from benchmarks.support.timing import Arm, hardware
from coaching_jax.support import process

NETWORKS = {"wrn28_2": "cifar10", "resnet50": "imagenet10"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="", help="CIFAR-10, as data.path takes it")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--arms", nargs="+", choices=[*step_in_jax.NAMES, *step_in_torch.NAMES], help="(default: all)")
    parser.add_argument("--batch-size", type=int, help="(default: by the network and the hardware)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn, and at least one step")
    parser.add_argument("--jobs", type=int, default=1, help="arms to compile at once; above 1, compile times grow")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    process.keep_freed_memory()  # as the command line does

    rows = [row for network in arguments.networks for row in measure(network, arguments)]
    report = {"command": sys.argv, "hardware": hardware(), "rows": rows}
    if arguments.output:
        arguments.output.write_text(json.dumps(report, indent=2))
    print(json.dumps(report["hardware"]), table(rows), sep="\n\n")


def measure(network: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    arms = build(network, arguments)
    times: dict[str, list[float]] = {name: [] for name in arms}
    steps = {name: max(1, round(arguments.seconds / arm.seconds_per_step(1))) for name, arm in arms.items()}
    for number in range(arguments.rounds):
        print(f"Round {number + 1} of {arguments.rounds}", file=sys.stderr, flush=True)
        for name, arm in arms.items():
            times[name].append(arm.seconds_per_step(steps[name]))
    step_in_torch.close()
    return [{"network": network, **row(name, arms, times)} for name in arms]


def build(network: str, arguments: argparse.Namespace) -> dict[str, Arm]:
    has_torch = importlib.util.find_spec("torch") is not None
    data = arguments.data if network == "wrn28_2" else ""
    names = arguments.arms or [*step_in_jax.NAMES, *step_in_torch.NAMES * has_torch]
    names = [name for name in names if data or "loop" not in name]
    settings, pending = step_in_jax.settings_for(NETWORKS[network], arguments.batch_size, data), {}
    with ThreadPoolExecutor(arguments.jobs) as threads:
        for module in (
            step_in_torch,
            step_in_jax,
        ):  # PyTorch's arms compile in processes of their own, so they start first
            for name in (name for name in names if name in module.NAMES):
                print(f"Building {network} {name}", file=sys.stderr, flush=True)
                pending[name] = threads.submit(module.prepare(name, settings))
                if arguments.jobs == 1:
                    pending[name].result()
    return {name: pending[name].result() for name in names}


def row(name: str, arms: dict[str, Arm], times: dict[str, list[float]]) -> dict[str, Any]:
    facts = arms[name].facts
    result = {"arm": name, **facts, "ms": [1000 * seconds for seconds in times[name]]}
    if "supervised" in arms:  # times are paired by round
        result["time_ratio"] = statistics.median(a / b for a, b in zip(times[name], times["supervised"], strict=True))
        if "gflops" in facts:
            result["flop_ratio"] = facts["gflops"] / arms["supervised"].facts["gflops"]
    return result


def table(rows: list[dict[str, Any]]) -> str:
    columns = {"time_ratio": ".2f", "gflops": ".0f", "flop_ratio": ".2f", "memory_mib": ".0f", "compile_s": ".0f"}
    lines = [f"| network | arm | batch | ms a step (range) | {' | '.join(columns)} |", "|---" * 9 + "|"]
    for row in rows:
        time = f"{statistics.median(row['ms']):.2f} ({min(row['ms']):.2f}-{max(row['ms']):.2f})"
        cells = [format(row[name], style) if name in row else "" for name, style in columns.items()]
        lines.append(f"| {row['network']} | {row['arm']} | {row['batch']} | {time} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
