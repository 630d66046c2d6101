"""Orbax checkpoints with checksums.

A checkpoint is a tree of arrays under fixed names, which any layout of devices can restore. Of an array that is split
among the devices, each host writes and reads only its own shards.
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
from coaching_jax.training.checksums import checksums
from coaching_jax.training.distributed import on_any_host, together
from coaching_jax.training.mesh import Layout, gather, snapshot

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
_CHECKSUMS = "checksums"
_SHA256 = "checksum"  # format 1 has one digest of all arrays instead


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    tree: Tree
    damaged: Sequence[int] = ()  # the newer steps that were passed over


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """JAX reports a preemption once, at one count. If Orbax asked too, `Interrupts` could miss the answer."""
        return False


@dataclasses.dataclass
class _Preserved(ocp.checkpoint_managers.PreservationPolicy):
    """Keeps the steps that were saved for good, and the last sound one, which a failing run must not push out."""

    for_good: set[int]
    last_sound_step: int = 0

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        sound = _newest_up_to(self.last_sound_step, steps)
        return [step == sound or step in self.for_good for step in steps]


class CheckpointWriter:
    """Saves in the background. Leaving the `with` block waits for the last save, and raises if it failed."""

    def __init__(self, directory: epath.Path, keep: int) -> None:
        self._directory = directory
        with self._reporting_failure():
            self._preserved = _Preserved({step for step in saved_steps(directory) if _is_for_good(directory, step)})
        policies = ocp.checkpoint_managers
        kept = policies.AnyPreservationPolicy([policies.LatestN(keep), self._preserved])
        options = ocp.CheckpointManagerOptions(preservation_policy=kept, cleanup_tmp_directories=True)
        self._manager = _Manager(directory, options=options, item_handlers=_handler())

    def save(self, step: int, tree: Any, last_sound_step: int, for_good: bool = False) -> None:
        """Older ones are deleted, but for the last few, the newest up to `last_sound_step`, and those `for_good`."""
        arrays = by_name(snapshot(tree))
        stored = traverse_util.unflatten_dict({**arrays, _CHECKSUMS: checksums(arrays)}, sep="/")
        with self._reporting_failure():
            self._manager.wait_until_finished()
            self._preserved.last_sound_step = last_sound_step
            if for_good:
                self._preserved.for_good.add(step)
            _check_room(self._directory, sum(array.nbytes + _BYTES_BESIDE_AN_ARRAY for array in arrays.values()))
            mark = {"for_good": for_good}  # in the checkpoint itself, since `keep_every` may differ on a resume
            self._manager.save(step, args=ocp.args.PyTreeSave(stored), force=True, custom_metadata=mark)

    def newest_up_to(self, step: int) -> int | None:
        return _newest_up_to(step, self._manager.all_steps())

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


def saved_steps(directory: epath.Path) -> list[int]:
    # Every run asks this first, and so is refused before it has trained for a checkpoint that it could not save.
    if str(directory).startswith("gs://") and not takes_credentials(str(directory)):
        raise UserError(f"The checkpoints in {directory} can be neither read nor written. {CREDENTIALS_ADVICE}")
    paths = directory.iterdir() if directory.exists() else ()
    return sorted(int(path.name) for path in paths if path.name.isdecimal() and ocp.utils.is_checkpoint_finalized(path))


def read_newest(directory: epath.Path, layout: Layout | None = None, only: tuple[str, ...] = ()) -> Checkpoint | None:
    """Returns the newest checkpoint that is whole, or None if there is none at all. It changes nothing on disk.

    Arrays that `layout` splits are put on the devices, and all others are NumPy arrays. With `only`, arrays whose
    names begin otherwise may be left unread.
    """
    damaged: list[int] = []
    for step in reversed(saved_steps(directory)):
        tree = _read_if_whole(directory / str(step), layout, only)
        if tree is not None:
            return Checkpoint(step, tree, damaged)
        damaged.append(step)
    if damaged:
        raise UserError(f"Every checkpoint in {directory} is damaged. Restore a copy, or train in a new directory.")
    return None


def read(directory: epath.Path, which: str, layout: Layout | None = None, only: tuple[str, ...] = ()) -> Checkpoint:
    """Returns the checkpoint that RUN@`which` names: a step, "last" or "best". The rest is as in `read_newest`."""
    if which == "last":
        newest = read_newest(directory, layout, only)
        if newest is None:
            raise UserError(f"{directory.parent} has no checkpoint yet.")
        return newest
    step = int(read_best(directory)["step"] if which == "best" else which)
    kept = saved_steps(directory)
    if step not in kept:
        raise UserError(
            f"{directory.parent} has no checkpoint of step {step}{', its best' if which == 'best' else ''}. "
            f"The steps that it kept: {', '.join(map(str, kept)) or 'none'}. A run keeps more with keep_every."
        )
    tree = _read_if_whole(directory / str(step), layout, only)
    if tree is None:
        raise UserError(f"Step {step} of {directory.parent} is damaged. Restore a copy, or choose another step.")
    return Checkpoint(step, tree)


def read_best(directory: epath.Path) -> Tree:
    """Returns the `weights` and the `step` of the student that has validated best."""
    best = read(directory, "last", only=("delivered/",)).tree["delivered"]
    if best["top1"] < 0:
        raise UserError(
            f"{directory.parent} holds no best student: it has not been scored on validation images, or an earlier "
            "release stored it with select=last. Choose @last or a step."
        )
    return best


def set_aside_damaged(directory: epath.Path, steps: Sequence[int]) -> None:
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


def _is_for_good(directory: epath.Path, step: int) -> bool:
    try:
        metadata = ocp.metadata.get_step_metadata(directory / str(step))
    except ValueError:  # what cannot be told is not deleted
        return True
    return bool((metadata.custom_metadata or {}).get("for_good"))


def _read_if_whole(path: epath.Path, layout: Layout | None, only: tuple[str, ...]) -> Tree | None:
    """A host may be alone in reading a damaged shard, so all of them agree on the verdict."""
    damage = ""
    with together():
        try:
            arrays = _read(path, layout, only)
        except Exception as error:  # a damaged file can fail anywhere in Orbax, TensorStore or JSON
            _raise_if_storage_failed(error, path.parent)
            damage = str(error).partition("\n")[0][:200] or type(error).__name__
    if not on_any_host(bool(damage)):
        if _SHA256 in arrays:
            matches = np.array_equal(arrays.pop(_SHA256), checksum(arrays, fetch=gather))
        else:
            matches = np.array_equal(arrays.pop(_CHECKSUMS), checksums(arrays))
        if not on_any_host(not matches):
            return traverse_util.unflatten_dict(arrays, sep="/")
        damage = "its checksum does not match"
    logger.warning("The checkpoint %s is damaged (%s).", path, damage or "another host could not read it")
    return None


def _read(path: epath.Path, layout: Layout | None, only: tuple[str, ...]) -> dict[str, Any]:
    """Returns the arrays by name, with their checksums. It waits for no other host."""
    with contextlib.closing(_handler()) as handler:
        shapes = by_name(handler.metadata(path / "default").tree)
        names = sorted(shapes.keys() - {_CHECKSUMS})
        is_wanted = [not only or _SHA256 in shapes or name.startswith(only) for name in names]
        wanted = [*itertools.compress(names, is_wanted), *([] if _SHA256 in shapes else [_CHECKSUMS])]
        how = traverse_util.unflatten_dict({name: _restore_args(shapes[name], layout) for name in wanted}, sep="/")
        arguments = ocp.args.PyTreeRestore(item=how, restore_args=how, partial_restore=True)
        arrays = by_name(handler.restore(path / "default", args=arguments))
    if _CHECKSUMS in arrays:
        arrays[_CHECKSUMS] = arrays[_CHECKSUMS][is_wanted]
    return arrays


def _restore_args(stored: Any, layout: Layout | None) -> ocp.RestoreArgs:
    sharding = layout.of(stored.shape) if layout else None
    if sharding is None or sharding.is_fully_replicated:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(sharding=sharding)


def _handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False)  # with OCDBT, a path with brackets saves and cannot restore
