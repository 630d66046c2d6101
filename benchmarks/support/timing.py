"""Times several arms of a comparison under the same conditions."""

import dataclasses
import importlib.util
import multiprocessing
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any


@dataclasses.dataclass(frozen=True)
class Arm:
    """One implementation of a training step, ready to be timed."""

    seconds_per_step: Callable[[int], float]  # over about this many steps, with the device idle before and after
    facts: dict[str, Any]  # the batch size, and any of compile_s, gflops and memory_mib


def take_turns(arms: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Calls each arm once in each round, so that a drift in the machine's speed affects all arms alike."""
    figures: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(rounds):
        for name, arm in arms.items():
            figures[name].append(arm())
    return figures


def median_and_range(values: Sequence[float], decimals: int) -> str:
    return f"{statistics.median(values):.{decimals}f} ({min(values):.{decimals}f}-{max(values):.{decimals}f})"


def separate_process() -> Executor:
    """Returns a fresh process, which has neither this one's memory nor its settings of the allocator."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def is_installed(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))
