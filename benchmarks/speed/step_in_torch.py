"""PyTorch's arms of step.py. Each lives in a process of its own, so that our allocator setting does not reach it."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from benchmarks.speed.step_in_jax import open_images
from benchmarks.support.timing import Arm, separate_process
from coaching_jax.training.settings import Settings

# `eager` has PyTorch's defaults. `channels_last` adds that layout, and bfloat16 autocast on a GPU.
# `compiled` adds torch.compile to both. A bare name is the Coaching step.
_STYLES = ("eager", "channels_last", "compiled")
NAMES = [f"torch_{style}{suffix}" for style in _STYLES for suffix in ("", "_loop", "_supervised")]

_processes: dict[tuple[str, str], Executor] = {}
_baseline: Any = None  # set only in those processes


def close() -> None:
    while _processes:
        _processes.popitem()[1].shutdown()


def prepare(name: str, settings: Settings) -> Callable[[], Arm]:
    """Returns a function that builds the arm. A style's bare step and its loop share one process."""
    style = name.removeprefix("torch_").removesuffix("_loop").removesuffix("_supervised")
    if name.endswith("_supervised"):
        settings = settings.on_labels_alone()
    is_loop = name.endswith("_loop")
    key = (settings.method_name, style)
    if key not in _processes:
        _processes[key] = separate_process()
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
