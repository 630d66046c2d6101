"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import logging
import signal
import threading
from typing import Any

logger = logging.getLogger(__name__)


class Interrupts:
    """A context manager. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._received = 0
        self._previous: dict[int, Any] = {}

    def poll(self) -> int:
        """The number of the signal that asked to stop, or 0."""
        return self._received

    def _receive(self, number: int, frame: object) -> None:
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            self._previous = {number: signal.signal(number, self._receive) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
