"""Sends a run's metrics to the user's `metric_writer`. Whatever fails there, the run goes on."""

import functools
import inspect
import logging
import time
from collections.abc import Callable
from typing import Any

from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import resolve
from coaching_jax.training.log_files import Row, scalars_of

logger = logging.getLogger(__name__)

_PAUSE_FACTOR = 100  # after a failure, so that waiting for a tracker that is down takes a hundredth of the run


def writer_builder(name: str, workdir: object) -> Callable[[], Any]:
    """Imports a writer, or a class or function that builds one. Returns the function that gives the writer."""
    found, arguments = resolve(name)
    if is_writer(found):
        return lambda: found
    try:
        signature = inspect.signature(found)
        if "workdir" in signature.parameters:
            arguments = {"workdir": str(workdir)} | arguments
        signature.bind(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{_needs(name)} It cannot be called: {error}.") from error
    if isinstance(found, type) and not hasattr(found, "write_scalars"):
        raise UserError(_needs(name))
    return functools.partial(found, **arguments)


class Tracker:
    def __init__(self, name: str, workdir: object, classes: list[str]) -> None:
        self._name = name
        self._classes = classes
        self._build = writer_builder(name, workdir)
        self._builds_writer = not is_writer(resolve(name)[0])
        self._writer: Any = None
        self._paused_until = 0.0
        self._has_failed = False

    def add(self, row: Row) -> None:
        if time.monotonic() >= self._paused_until:
            self._attempt(functools.partial(self._write, row))

    def publish(self) -> None:
        if time.monotonic() >= self._paused_until and hasattr(self._writer, "flush"):
            self._attempt(self._writer.flush)

    def close(self) -> None:
        """Closes a writer that was built for this run. One that the caller built may serve the next run too."""
        if self._builds_writer and hasattr(self._writer, "close"):
            self._attempt(self._writer.close)

    def _write(self, row: Row) -> None:
        if self._writer is None:  # built here, so that a tracker that was down at the start is tried again
            self._writer = self._build()
        self._writer.write_scalars(row["step"], scalars_of(row, self._classes))

    def _attempt(self, action: Callable[[], object]) -> None:
        start = time.monotonic()
        try:
            action()
        except Exception as error:  # the user's own code, or a service
            self._paused_until = start + _PAUSE_FACTOR * (time.monotonic() - start)
            if not self._has_failed:
                logger.warning("%s failed: %r. Training goes on, and metrics.jsonl has every row.", self._name, error)
            self._has_failed = True


def is_writer(found: Any) -> bool:
    return hasattr(found, "write_scalars") and not isinstance(found, type)


def _needs(name: str) -> str:
    return f"metric_writer={name} must have write_scalars(step, scalars), or build an object that has."
