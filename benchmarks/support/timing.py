"""What the benchmarks share: one timed contender, and a record of the machine."""

import dataclasses
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Arm:
    seconds_per_step: Callable[[int], float]  # over about this many steps, with the device idle before and after
    facts: dict[str, Any]


def hardware() -> dict[str, Any]:
    import jax

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ("jax", "flax", "torch")
    return {
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "cpu": f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}",
        **{name: found.version for name in packages for found in importlib.metadata.distributions(name=name)},
    }
