"""The files of a run. Only the first process writes them."""

import contextlib
import dataclasses
import importlib.metadata
import os
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
import jax
from etils import epath

from coaching_jax.support.errors import UserError
from coaching_jax.support.git import code_commit
from coaching_jax.support.json_files import read_stored, write_json
from coaching_jax.support.paths import PathLike, absolute, is_remote
from coaching_jax.training.distributed import together

FORMAT_VERSION = 2  # version 1 differs in its checkpoints' checksum, and is still read
RECORD_KEYS = ("format_version", "split", "versions")  # what config.json holds beside the config
FIT_RUN = "coaching"  # the folder in which a fit that trains whole networks keeps its main run
_PACKAGES = ("coaching-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: epath.Path

    @classmethod
    def at(cls, path: PathLike) -> "RunDirectory":
        if not str(path):
            raise UserError("The path of the run directory is empty.")
        resolved = absolute(path)  # Orbax needs it so
        if "\\" in resolved and (is_remote(resolved) or os.sep != "\\"):
            raise UserError(f"Checkpoints cannot be stored under a path with a backslash: {resolved}")
        return cls(epath.Path(resolved))

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> epath.Path:
        return self.path / "metrics.jsonl"

    @property
    def results(self) -> epath.Path:
        return self.path / "results.json"

    @property
    def config(self) -> epath.Path:
        return self.path / "config.json"

    @property
    def split(self) -> epath.Path:
        return self.path / "split.csv"

    @property
    def model(self) -> epath.Path:
        """The model file, which only a fit has."""
        return self.path / "model.safetensors"

    def exists(self) -> bool:
        """Whether a run was started here. Refuses a directory whose files a new run would overwrite."""
        if self.config.exists():
            return True
        for path in (self.checkpoints, self.metrics, self.results, self.model):
            if path.exists():
                raise UserError(f"{self.path} holds {path.name} but no config.json, so it is no run. Choose another.")
        return False

    def read_record(self) -> dict[str, Any]:
        """Reads config.json, which holds the config and RECORD_KEYS."""
        if not self.config.exists():
            raise UserError(f"{self.path} is not a run directory: it has no config.json.")
        record = read_stored(self.config, FORMAT_VERSION)
        if not all(key in record for key in RECORD_KEYS):
            raise UserError(f"{self.config} was not written by a run, so {self.path} is not a run directory.")
        return record

    def forked_at(self) -> int:
        """The step at which the run left its parent, or 0."""
        return self.read_record().get("parent", {}).get("step", 0) if self.config.exists() else 0

    def write_record(
        self, config: dict[str, Any], split: dict[str, Any], public: Mapping[str, str], **more: Any
    ) -> None:
        """`public` holds the checksum of each model from the hub that the run starts from."""
        # A checkout that was never installed has no version of its own.
        versions = {name: found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)}
        if jax.process_index() == 0:
            record = {
                "format_version": FORMAT_VERSION,
                **config,
                "split": split,
                **more,
                "versions": versions | dict(public),
                "code": code_commit(),
            }
            write_json(self.config, record)

    def write_results(self, results: dict[str, Any]) -> None:
        if jax.process_index() == 0:
            write_json(self.results, results)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second trainer out. The system drops the lock when a process dies. A bucket cannot be locked."""
        with contextlib.ExitStack() as stack:
            with together():
                if jax.process_index() == 0 and not is_remote(self.path):
                    stack.enter_context(self._lock())
            yield

    def _lock(self) -> contextlib.AbstractContextManager[Any]:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, and a run needs a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is already training in {self.path}.") from None
