"""PyTorch's arms of step.py. Each lives in a process of its own, so that our allocator setting does not reach it."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.support.timing import Arm

# eager: the defaults. channels_last: that, with bfloat16 autocast on a GPU. compiled: torch.compile on top of those.
_STYLES = ("eager", "channels_last", "compiled")
NAMES = [f"torch_{style}{suffix}" for style in _STYLES for suffix in ("", "_loop")]

_processes: dict[tuple[str, str], ProcessPoolExecutor] = {}
_baseline: Any = None  # in such a process


def close() -> None:
    while _processes:
        _processes.popitem()[1].shutdown()


def prepare(name: str, settings: Any) -> Callable[[], Arm]:
    from benchmarks.speed.step_in_jax import open_images

    style, is_loop = name.removeprefix("torch_").removesuffix("_loop"), name.endswith("_loop")
    if (key := (settings.student.arch, style)) not in _processes:
        _processes[key] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process = _processes[key]
    data = None
    if is_loop:
        source: Any = open_images(settings)
        data = (source.resident, source.labeled, source.labels)

    def finish() -> Arm:
        facts = process.submit(_build, style, settings.to_dict(), data).result()
        return Arm(lambda steps: process.submit(_time, steps, is_loop).result(), {"batch": settings.batch_size} | facts)

    return finish


def _build(style: str, config: dict[str, Any], data: Any) -> dict[str, Any]:
    global _baseline
    from benchmarks.speed.torch_baseline.timing import Baseline

    _baseline = _baseline or Baseline(style, config)
    if data is not None:
        _baseline.load(*data)
    return _baseline.facts


def _time(steps: int, is_loop: bool) -> float:
    return _baseline.time_loop(steps) if is_loop else _baseline.time_bare_step(steps)
