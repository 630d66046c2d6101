"""Turns SIGTERM and Ctrl-C into a request to save and stop, which every process hears at the same step."""

import itertools
import os
import signal
import threading
from typing import Any

import jax
from jax.experimental import multihost_utils

_polls = itertools.count()  # JAX needs consecutive numbers for as long as the process lives, across runs


class Interrupts:
    """A context manager. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._received = 0
        self._previous: dict[signal.Signals, Any] = {}

    def poll(self) -> int:
        """The number of the signal that asked to stop, or 0."""
        if jax.process_count() > 1:
            return signal.SIGTERM if multihost_utils.reached_preemption_sync_point(next(_polls)) else 0
        return self._received

    def _receive(self, number: int, frame: object) -> None:
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        if jax.process_count() > 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def __enter__(self) -> "Interrupts":
        # Among several processes SIGTERM stays with JAX's own handler, which tells the others.
        numbers = (signal.SIGINT,) if jax.process_count() > 1 else (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
