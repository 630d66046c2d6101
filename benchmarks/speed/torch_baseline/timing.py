"""Times the baseline's bare step, and its loop."""

import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.speed.torch_baseline.data import Views, make_loader
from benchmarks.speed.torch_baseline.step import Coaching

_PREFETCHED = 16  # batches that a loader may have made while another arm had its turn


class Baseline:
    def __init__(self, style: str, config: dict[str, Any]) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.size, side = config["batch_size"], config["data"]["image_size"]
        before, started = self._peak_bytes(), time.perf_counter()
        coaching = Coaching(style, config, self.device)
        self.step = coaching.supervised_step if config["method"]["name"] == "supervised" else coaching.step
        labeled, weak, strong = torch.randn(3, self.size, 3, side, side, device=self.device)
        self.batch = (
            labeled,
            torch.randint(config["data"]["num_classes"], (self.size,), device=self.device),
            weak,
            strong,
        )
        self.time_bare_step(1 if self.device.type == "cpu" else 4)  # CUDA graphs are recorded on the later calls
        self.facts = {"compile_s": time.perf_counter() - started, "memory_mib": (self._peak_bytes() - before) / 2**20}

    def load(self, pool: np.ndarray, labeled: np.ndarray, labels: np.ndarray) -> None:
        self.batches = iter(make_loader(Views(pool, labeled, labels), self.size))

    def time_bare_step(self, steps: int) -> float:
        return self._time(steps, lambda: self.batch)

    def time_loop(self, steps: int) -> float:
        def fetch() -> tuple[torch.Tensor, ...]:
            parts = (part.to(self.device, non_blocking=True) for part in next(self.batches))
            return tuple((part.permute(0, 3, 1, 2) / 255 - 0.5) * 4 if part.ndim > 1 else part for part in parts)

        if self.device.type == "cuda":
            self._time(_PREFETCHED, fetch)
        return self._time(steps, fetch)

    def _time(self, steps: int, fetch: Callable[[], tuple[torch.Tensor, ...]]) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            loss = self.step(*fetch())
        if not loss.isfinite():  # which also waits for the device
            raise ArithmeticError("The baseline diverged.")
        return (time.perf_counter() - started) / steps

    def _peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved()
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
