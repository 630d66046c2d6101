"""Lets the supervisor of `coaching launch` tell a hang from other long work."""

import os
from collections.abc import Hashable
from pathlib import Path


class Heartbeat:
    """Keeps a file that exists only while steps are due. Its age is the time since the last step.

    There is no file while the process prepares data, compiles, evaluates or saves, so those may take any time.
    """

    def __init__(self) -> None:
        self._file = os.environ.get("COACHING_HEARTBEAT")
        self._compiled: set[Hashable] = set()

    def beat(self) -> None:
        if self._file:
            Path(self._file).touch()

    def pause(self) -> None:
        """Stops the clock until the next beat."""
        if self._file:
            Path(self._file).unlink(missing_ok=True)

    def pause_if_new(self, kind_of_step: Hashable) -> None:
        """Each kind of step is compiled at its first call, which may come late in a run."""
        if kind_of_step not in self._compiled:
            self._compiled.add(kind_of_step)
            self.pause()

    def __enter__(self) -> "Heartbeat":
        return self

    def __exit__(self, *exception: object) -> None:
        self.pause()
