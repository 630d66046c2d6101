"""Times our step and our loop beside the same step in PyTorch, on whatever hardware JAX finds.

    python -m benchmarks.speed.step [--data=CIFAR10] [--networks wrn28_2 resnet50] [--arms ...] [--output=FILE.json]

All arms of a network are built first, and then they take turns. A bare step gets views that are already on the device.
With --data, the whole loops are timed too, with real images, augmentation and logs. Any `--config.KEY=VALUE` applies to
every arm. --profile adds the shares of our slowest kernels to the output.
The `torch` arms run if PyTorch is installed: pip install torch
"""

import argparse
import functools
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.speed import step_in_jax, step_in_torch
from benchmarks.support.arguments import make_parser, parse_with_overrides
from benchmarks.support.hardware import hardware
from benchmarks.support.kernels import kernel_shares
from benchmarks.support.timing import Arm, is_installed, median_and_range, take_turns
from coaching_jax.support import process

PRESETS = {"wrn28_2": "cifar10", "resnet50": "imagenet10"}
_PROFILED_STEPS = 5


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", default="", help="CIFAR-10, as data.path takes it")
    parser.add_argument("--networks", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--arms", nargs="+", choices=[*step_in_jax.NAMES, *step_in_torch.NAMES], help="(default: all)")
    parser.add_argument("--batch-size", type=int, help="(default: by the network and the hardware)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn, which takes at least one step")
    parser.add_argument("--jobs", type=int, default=1, help="arms to compile at once; above 1, compile times grow")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--output", type=Path)
    arguments, overrides = parse_with_overrides(parser)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    process.keep_freed_memory()  # as the command line does

    rows: list[dict[str, Any]] = []
    report = {"command": sys.argv, "hardware": hardware(), "rows": rows}
    for network in arguments.networks:
        arms = build_arms(network, arguments, overrides)
        times = time_arms(arms, arguments.rounds, arguments.seconds)
        step_in_torch.close()
        for name, arm in arms.items():
            rows.append({"network": network, **summarise(name, arms, times)})
            if arguments.profile and name in step_in_jax.NAMES:
                rows[-1]["kernels"] = kernel_shares(functools.partial(arm.seconds_per_step, _PROFILED_STEPS))
        if arguments.output:
            arguments.output.write_text(json.dumps(report, indent=2))
    print(json.dumps(report["hardware"]), table(rows), sep="\n\n")


def build_arms(network: str, arguments: argparse.Namespace, overrides: dict[str, str]) -> dict[str, Arm]:
    names = arguments.arms or step_in_jax.NAMES + (step_in_torch.NAMES if is_installed("torch") else [])
    data = arguments.data if network == "wrn28_2" else ""
    if not data:
        names = [name for name in names if "loop" not in name]
    settings = step_in_jax.settings_for(PRESETS[network], arguments.batch_size, data, overrides)
    pending = {}
    with ThreadPoolExecutor(arguments.jobs) as threads:
        # PyTorch's arms compile in processes of their own, so they start first.
        for name in sorted(names, key=lambda name: name in step_in_jax.NAMES):
            print(f"Building {network} {name}", file=sys.stderr, flush=True)
            framework = step_in_jax if name in step_in_jax.NAMES else step_in_torch
            pending[name] = threads.submit(framework.prepare(name, settings))
            if arguments.jobs == 1:
                pending[name].result()
    return {name: pending[name].result() for name in names}


def time_arms(arms: dict[str, Arm], rounds: int, seconds_per_turn: float) -> dict[str, list[float]]:
    """Returns each arm's seconds per step in each round."""
    turns = {}
    for name, arm in arms.items():
        steps = max(1, round(seconds_per_turn / arm.seconds_per_step(1)))
        turns[name] = functools.partial(arm.seconds_per_step, steps)
    print(f"Timing {rounds} rounds", file=sys.stderr, flush=True)
    return take_turns(turns, rounds)


def summarise(name: str, arms: dict[str, Arm], times: dict[str, list[float]]) -> dict[str, Any]:
    facts = arms[name].facts
    row = {"arm": name, **facts, "ms": [1000 * seconds for seconds in times[name]]}
    if "supervised" in arms:
        by_round = zip(times[name], times["supervised"], strict=True)
        row["time_ratio"] = statistics.median(own / supervised for own, supervised in by_round)
        if "gflops" in facts:
            row["flop_ratio"] = facts["gflops"] / arms["supervised"].facts["gflops"]
    return row


def table(rows: list[dict[str, Any]]) -> str:
    columns = {"time_ratio": ".2f", "gflops": ".0f", "flop_ratio": ".2f", "memory_mib": ".0f", "compile_s": ".0f"}
    lines = [f"| network | arm | batch | ms a step (range) | {' | '.join(columns)} |", "|---" * 9 + "|"]
    for row in rows:
        cells = [row["network"], row["arm"], str(row["batch"]), median_and_range(row["ms"], 2)]
        cells += [format(row[name], style) if name in row else "" for name, style in columns.items()]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
