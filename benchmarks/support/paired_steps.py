"""Times two variants of a training step against each other, one step at a time."""

import contextlib
import dataclasses
import time

import jax
import numpy as np

from coaching_jax.data.source import Source
from coaching_jax.methods.interface import Method, State
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.trainer import Trainer
from coaching_jax.training.window import Window

WARMUP_CYCLES = 2  # the first cycle of steps compiles, and the second faults its memory in


class TimedRun:
    """A run that takes only `method`'s steps, with no stage on the labels before or after them."""

    def __init__(self, builder: StateBuilder, source: Source, method: Method) -> None:
        self.state: State = builder.first_state(builder.first_weights(source.sample(), {}))
        settings = dataclasses.replace(
            builder.settings, method=method, start_on_labels=0, end_on_labels=0, steps_per_call=1
        )
        self.trainer = Trainer(settings, source, builder.mesh, self.state)
        self.warmup_steps = WARMUP_CYCLES * len(method.cycle())


def time_in_turns(runs: dict[str, TimedRun], steps: int, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Takes `steps` steps of each run, and returns the seconds of each step after the warm-up.

    A step's time includes the log's work on its metrics, which scores the pseudo labels against `labels`.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    windows = {name: Window(0, labels) for name in runs}
    with contextlib.ExitStack() as stack:
        calls = {name: stack.enter_context(run.trainer.calls()) for name, run in runs.items()}
        for step in range(steps):
            for name in sorted(runs, reverse=step % 2 == 1):  # so that neither run always goes first
                run = runs[name]
                call = jax.block_until_ready(next(calls[name]))
                started = time.perf_counter()
                run.state, measured = jax.block_until_ready(run.trainer.take(run.state, call))
                windows[name].add(measured)
                seconds[name].append(time.perf_counter() - started)
    return {name: np.array(seconds[name][run.warmup_steps :]) for name, run in runs.items()}
