"""The files of a run. Only the first process writes them, and each is replaced whole or not at all."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
from collections.abc import Iterator
from typing import Any

import filelock
import jax
from etils import epath

from coaching_jax.errors import UserError

FORMAT_VERSION = 1
RECORD_KEYS = ("format_version", "split", "versions")  # what config.json holds beside the config
_PACKAGES = ("coaching-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def absolute(path: str | os.PathLike[str]) -> str:
    return str(path) if is_remote(path) else str(epath.Path(path).expanduser().resolve())


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in str(path)


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: epath.Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "RunDirectory":
        if not str(path):
            raise UserError("The path of the run directory is empty.")
        resolved = absolute(path)  # Orbax needs it so
        if "\\" in resolved:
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

    def exists(self) -> bool:
        """Whether a run was started here. Refuses a directory whose files a new run would overwrite."""
        if self.config.exists():
            return True
        for path in (self.checkpoints, self.metrics, self.results):
            if path.exists():
                raise UserError(f"{self.path} holds {path.name} but no config.json, so it is not a run's. Choose another.")
        return False

    def read_record(self) -> dict[str, Any]:
        """config.json: the config, and RECORD_KEYS."""
        if not self.config.exists():
            raise UserError(f"{self.path} is not a run directory: it has no config.json.")
        record = read_json(self.config)
        if not all(key in record for key in RECORD_KEYS):
            raise UserError(f"{self.config} was not written by coaching-jax, so {self.path} is not a run directory.")
        check_format(record, self.config)
        return record

    def write_record(self, config: dict[str, Any], split: dict[str, Any]) -> None:
        versions = {package.name.lower().replace("_", "-"): package.version for name in _PACKAGES for package in importlib.metadata.distributions(name=name)}
        write_json(self.config, {"format_version": FORMAT_VERSION, **config, "split": split, "versions": versions})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second trainer out. The system drops the lock when a process dies. A bucket cannot be locked."""
        with contextlib.ExitStack() as stack:
            if jax.process_index() == 0 and not is_remote(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))
                except filelock.Timeout:
                    raise UserError(f"Another process is already training in {self.path}.") from None
            yield


def check_format(record: dict[str, Any], origin: object) -> None:
    if (version := record.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"{origin} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade coaching-jax.")


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def write_json(path: epath.Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")


def write_whole(path: epath.Path, text: str) -> None:
    if jax.process_index() == 0:
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(text)
        partial.replace(path)
