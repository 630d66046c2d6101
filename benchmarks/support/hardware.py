"""Describes the machine, so that a figure can be stored with its hardware."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ("jax", "flax", "torch")
    return {
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "cpu": f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}",
        **{name: found.version for name in packages for found in importlib.metadata.distributions(name=name)},
    }
