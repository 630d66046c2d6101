"""Paths that are local or in a bucket."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import fsspec
from etils import epath

from coaching_jax.support.errors import UserError

os.environ.setdefault("EPATH_USE_TF", "0")  # buckets go through gcsfs, and need no TensorFlow
for _protocol in ("gs", "gcs"):  # gcsfs keeps a listing forever, and would hide what another host has written since
    fsspec.config.conf.setdefault(_protocol, {})["use_listings_cache"] = False

if "STORAGE_EMULATOR_HOST" in os.environ:  # gcsfs reads this variable, and TensorStore must use the same server
    os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", os.environ["STORAGE_EMULATOR_HOST"])

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def absolute(path: PathLike) -> str:
    return str(path).rstrip("/") if is_remote(path) else str(Path(path).expanduser().resolve())


def as_named(path: PathLike) -> str:
    """Like `absolute`, but does not follow a symlink to a file: a label file's images lie beside the symlink."""
    named = Path(path).expanduser()
    return str(named.parent.resolve() / named.name) if not is_remote(path) and named.is_file() else absolute(path)


def past_links(file: PathLike) -> str:
    """Returns a file's canonical path: symlinks to folders are resolved, and a symlink to a file is not."""
    folder, name = os.path.split(file)
    return os.path.join(os.path.realpath(folder), name)  # noqa: PTH118


def cache_directory(name: str) -> Path:
    """Returns a folder in the user's cache, for what can be computed again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "coaching_jax" / name


@contextlib.contextmanager
def local_copy(path: PathLike) -> Iterator[Path]:
    """Yields a local path with the file's content, for a library that cannot read from a bucket."""
    if not is_remote(path):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, epath.Path(path).name)
        write_whole(local, epath.Path(path).read_bytes())
        yield local


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Puts `path` into the error of a failed write, which would otherwise name no file or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_whole(path: PathLike, content: bytes, access_of: Path | None = None) -> None:
    """Writes atomically. A reader finds the old file or the new one, even after a kill or a power cut.

    A local file gets the permissions and the owner of the file `access_of`, if that exists.
    """
    if is_remote(path):
        epath.Path(path).write_bytes(content)  # an object appears only once it is complete
        return
    with _partial_file(path, content, access_of) as partial:
        partial.replace(path)


def write_new(path: PathLike, content: bytes) -> None:
    """Like `write_whole`, but refuses a path that exists. Of two processes that write at once, one is refused."""
    if not is_remote(path):
        with _partial_file(path, content) as partial:
            move_to_new(partial, Path(path))
        return
    bucket, name = fsspec.url_to_fs(str(path))
    try:
        bucket.pipe_file(name, content, mode="create")
    except FileExistsError:
        if bucket.cat_file(name) != content:  # an upload that is tried again may meet its own first try
            raise output_exists(path) from None


def move_to_new(source: Path, target: Path) -> None:
    """Renames a file or a folder, and refuses a `target` that exists."""
    # A rename would replace it, so an empty placeholder claims the name first. Hard links are not on every disk.
    try:
        if source.is_dir():
            target.mkdir()
        else:
            target.touch(exist_ok=False)
    except FileExistsError:
        raise output_exists(target) from None
    source.replace(target)


def output_exists(path: PathLike) -> UserError:
    return UserError(f"{path} exists already. Remove it, or choose another --output.")


@contextlib.contextmanager
def _partial_file(path: PathLike, content: bytes, access_of: Path | None = None) -> Iterator[Path]:
    """Yields a hidden file beside `path`, with the content safely on disk."""
    partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(path), partial.open("wb") as file:
            if access_of:
                _copy_access(access_of, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(source: Path, target: Path) -> None:
    """Copies what it can: some disks have no permissions, and only root may give a file away."""
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)
        os.chown(target, -1, source.stat().st_gid)
        os.chown(target, source.stat().st_uid, -1)
