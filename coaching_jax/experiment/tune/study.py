"""study.json, which several workers share. Each holds the lock of the trial that it runs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from coaching_jax.experiment.configuration import settings_of_record
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_stored, write_json
from coaching_jax.support.paths import is_remote
from coaching_jax.training.distributed import together
from coaching_jax.training.settings import Settings

FORMAT_VERSION = 1
Trial = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    """A study's directory. In a job on several hosts, only the first process locks and writes."""

    path: epath.Path

    def open(self, settings: Settings, plan: dict[str, Any]) -> None:
        """Creates study.json, or checks that the existing one has these settings and this plan."""
        with together(), self.locked():
            if self._file.exists():
                stored = self.read()
                settings.check_resumes(settings_of_record(stored["config"], self._file), self.path)
                changed = [f"{key}: {stored[key]}" for key in plan if plan[key] != stored[key]]
                if changed:
                    raise UserError(f"{self.path} was started with other {', '.join(changed)}. Use a new directory.")
            elif jax.process_index() == 0:
                content = {"format_version": FORMAT_VERSION, **plan, "trials": [], "config": settings.to_dict()}
                write_json(self._file, content)

    def stored_settings(self) -> Settings | None:
        return settings_of_record(self.read()["config"], self._file) if self._file.exists() else None

    def read(self) -> dict[str, Any]:
        content = read_stored(self._file, FORMAT_VERSION)
        if "trials" not in content:
            raise UserError(f"{self._file} was not written by `coaching tune`. Choose another directory.")
        return content

    @contextlib.contextmanager
    def claimed(self, limit: int, suggest: Callable[[list[Trial]], dict[str, Any]]) -> Iterator[Trial | None]:
        """Locks and yields a trial that its worker left unfinished, or else a new one, or None once `limit` exist."""
        with contextlib.ExitStack() as held:
            with together(), self.locked():
                number = self._claim(limit, suggest, held) if jax.process_index() == 0 else -1
            number = int(multihost_utils.broadcast_one_to_all(np.int32(number)))
            yield self.read()["trials"][number] if number >= 0 else None

    def record(self, trial: Trial) -> None:
        with together(), self.locked():
            if jax.process_index() == 0:
                content = self.read()
                content["trials"][trial["number"]] = trial
                write_json(self._file, content)

    def locked(self) -> contextlib.AbstractContextManager[Any]:
        return self._lock(self.path, blocking=True)

    def folder(self, number: int) -> epath.Path:
        return self.path / f"trial_{number}"

    def _claim(self, limit: int, suggest: Callable[[list[Trial]], dict[str, Any]], held: contextlib.ExitStack) -> int:
        content = self.read()
        trials = content["trials"]
        for number in range(min(limit, len(trials) + 1)):
            if number == len(trials):
                trials.append({"number": number, "state": "running", "values": suggest(trials)})
                write_json(self._file, content)
            if trials[number]["state"] == "running":
                with contextlib.suppress(filelock.Timeout):
                    held.enter_context(self._lock(self.folder(number), blocking=False))
                    return number
        return -1

    def _lock(self, folder: epath.Path, blocking: bool) -> contextlib.AbstractContextManager[Any]:
        if is_remote(folder) or jax.process_index():
            return contextlib.nullcontext()
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / ".lock", blocking=blocking)

    @property
    def _file(self) -> epath.Path:
        return self.path / "study.json"
