"""Orbax checkpoints with a checksum.

A checkpoint is a tree of NumPy arrays under fixed names. It records no devices, so any layout can restore it.
"""

import contextlib
import dataclasses
import errno
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from coaching_jax.core.learner import Tree
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import is_remote
from coaching_jax.support.tensorstore_buckets import CREDENTIALS_ADVICE, takes_credentials
from coaching_jax.support.trees import by_name, checksum
from coaching_jax.training.distributed import together
from coaching_jax.training.mesh import gather

logger = logging.getLogger(__name__)

_STORAGE_FAILURES = {
    "No space left": errno.ENOSPC,
    "File too large": errno.EFBIG,
    "quota exceeded": errno.EDQUOT,
    "PERMISSION_DENIED": errno.EACCES,
    **dict.fromkeys(("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "RESOURCE_EXHAUSTED"), errno.EIO),
}
_BYTES_BESIDE_AN_ARRAY = 4 * 4096  # its folder, its metadata, and the rounding up of its files
_BUCKET_CLIENTS = ("gcsfs.", "aiohttp.", "google.auth.")  # whose errors are no OSError


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    tree: Tree
    damaged: list[int]  # the newer steps that were passed over


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """JAX reports a preemption once, at one count. If Orbax asked too, `Interrupts` could miss the answer."""
        return False


@dataclasses.dataclass
class _NewestUpTo(ocp.checkpoint_managers.PreservationPolicy):
    """Keeps the newest checkpoint up to `step`, so that a failing run does not push out its last sound one."""

    step: int = 0

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = _newest_up_to(self.step, (checkpoint.step for checkpoint in checkpoints))
        return [checkpoint.step == kept for checkpoint in checkpoints]


class CheckpointWriter:
    """Saves in the background. Leaving the `with` block waits for the last save, and raises if it failed."""

    def __init__(self, directory: epath.Path, keep: int) -> None:
        self._directory = directory
        self._last_sound = _NewestUpTo()
        policies = ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(keep), self._last_sound])
        options = ocp.CheckpointManagerOptions(preservation_policy=kept, cleanup_tmp_directories=True)
        self._manager = _Manager(directory, options=options, item_handlers=_handler())

    def save(self, step: int, tree: Any, last_sound_step: int) -> None:
        """Older checkpoints are deleted, but for the last few and the newest one up to `last_sound_step`."""
        arrays = by_name(gather(tree))
        stored = traverse_util.unflatten_dict({**arrays, "checksum": checksum(arrays)}, sep="/")
        with self._reporting_failure():
            self._manager.wait_until_finished()
            self._last_sound.step = last_sound_step
            _check_room(self._directory, sum(array.nbytes + _BYTES_BESIDE_AN_ARRAY for array in arrays.values()))
            self._manager.save(step, args=ocp.args.PyTreeSave(stored), force=True)

    def newest_up_to(self, step: int) -> epath.Path | None:
        found = _newest_up_to(step, self._manager.all_steps())
        return None if found is None else self._directory / str(found)

    def __enter__(self) -> "CheckpointWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._reporting_failure():
            self._manager.close()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _raise_if_storage_failed(error, self._directory)
            raise


def read_newest(directory: epath.Path) -> Checkpoint | None:
    """Returns the newest checkpoint that is whole, or None if there is none at all. It changes nothing on disk."""
    # Every run asks this first, and so is refused before it has trained for a checkpoint that it could not save.
    if str(directory).startswith("gs://") and not takes_credentials(str(directory)):
        raise UserError(f"The checkpoints in {directory} can be neither read nor written. {CREDENTIALS_ADVICE}")
    damaged: list[int] = []
    for step in sorted(_steps(directory), reverse=True):
        try:
            return Checkpoint(step, _read(directory / str(step)), damaged)
        except Exception as error:  # a damaged file can fail anywhere in Orbax, TensorStore or JSON
            _raise_if_storage_failed(error, directory)
            logger.warning(
                "The checkpoint %s is damaged (%s).", directory / str(step), str(error).partition("\n")[0][:200]
            )
            damaged.append(step)
    if damaged:
        raise UserError(f"Every checkpoint in {directory} is damaged. Restore a copy, or train in a new directory.")
    return None


def set_aside_damaged(directory: epath.Path, steps: list[int]) -> None:
    """Moves damaged checkpoints out of Orbax's sight, or it would never save those steps again."""
    folder = directory.parent / "damaged_checkpoints"
    with together():
        for step in steps if jax.process_index() == 0 else ():
            folder.mkdir(exist_ok=True)
            # A bucket has no empty folders.
            (folder / "README").write_text("These failed their checksum, and can be deleted.\n")
            targets = (folder / f"{step}.{copy}" for copy in itertools.count(1))
            (directory / str(step)).rename(next(target for target in targets if not target.exists()))


def _newest_up_to(limit: int, steps: Iterable[int]) -> int | None:
    return max((step for step in steps if step <= limit), default=None)


def _check_room(directory: epath.Path, needed: int) -> None:
    """If the disk filled up during a save, TensorStore would print a traceback for every array still to write."""
    if jax.process_index() == 0 and not is_remote(directory):
        disk = shutil.disk_usage(directory)
        if disk.total and disk.free < needed:  # some mounts report no size at all
            raise OSError(errno.ENOSPC, f"No space left for a checkpoint of {needed / 2**20:.1f} MiB", str(directory))


def _raise_if_storage_failed(error: BaseException | None, directory: epath.Path) -> None:
    """A full disk or an outage says nothing of a checkpoint. TensorStore names them only in its messages."""
    while error:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        if isinstance(error, OSError) and error.errno and not error.filename and not is_missing:
            raise OSError(error.errno, error.strerror, str(directory)) from error
        if isinstance(error, MemoryError | OSError) and not is_missing:
            raise error
        if type(error).__module__.startswith(_BUCKET_CLIENTS):
            raise ConnectionError(f"{directory} did not answer: {error}") from error
        for words, number in _STORAGE_FAILURES.items():
            if words in str(error):
                raise OSError(number, os.strerror(number), str(directory)) from error
        error = error.__cause__


def _steps(directory: epath.Path) -> Iterator[int]:
    for path in directory.iterdir() if directory.exists() else ():
        if path.name.isdecimal() and ocp.utils.is_checkpoint_finalized(path):
            yield int(path.name)


def _read(path: epath.Path) -> Tree:
    with ocp.Checkpointer(_handler()) as reader:
        tree = reader.restore(path / "default")
    if not np.array_equal(tree.pop("checksum"), checksum(by_name(tree))):
        raise ValueError("its checksum does not match")
    return tree


def _handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False)  # with OCDBT, a path with brackets saves and cannot restore
