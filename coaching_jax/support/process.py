"""Settings of the whole process: the allocator, the garbage collector and the log.

Only the command line changes them for good. As a library, the package leaves those of the calling program alone.
"""

import contextlib
import ctypes
import gc
import importlib.util
import logging
import os
import platform
import warnings
from collections.abc import Callable, Iterator

# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_is_command_line = False


def configure_command_line() -> None:
    """Sets the process up for a command. Call it before JAX is imported."""
    global _is_command_line
    _is_command_line = True
    _use_one_arena()
    gc.set_threshold(50_000)  # importing JAX and tracing make many long-lived objects, which each collection visits
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; our own message names the image


def is_command_line() -> bool:
    return _is_command_line


def keep_freed_memory() -> None:
    """On a CPU, stops glibc from returning each step's activations to the system, only to ask for them again."""
    _use_one_arena()
    import jax  # not at the top, since the command line reports a mistake without it

    if jax.default_backend() == "cpu":
        _mallopt(_M_MMAP_THRESHOLD, 2**25)  # for an old glibc, which ignores a higher limit
        _mallopt(_M_MMAP_THRESHOLD, 2**28)  # no higher, since glibc may hold eight aligned blocks of each size
        _mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _use_one_arena() -> None:
    """Makes all threads allocate from the main arena, the only one that can keep a block of over 64 MiB.

    A thread stays with its first arena, so this runs before JAX starts threads or can list its devices. A host with an
    accelerator keeps its arenas, for the many threads of its input pipeline.
    """
    may_have_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not may_have_accelerator:
        _mallopt(_M_ARENA_MAX, 1)


def _mallopt(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Hides Orbax's warning about OCDBT at every save, and the traceback that it logs for each error that it raises."""

    def is_useful(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in str(record.msg) and record.levelno < logging.ERROR

    root = logging.getLogger()
    with contextlib.ExitStack() as undo:
        if not root.handlers and logging.lastResort:  # otherwise absl would add a handler of its own, for good
            root.addHandler(logging.lastResort)
            undo.callback(root.removeHandler, logging.lastResort)
        import absl.logging

        with filtered_log(absl.logging.get_absl_logger(), is_useful):
            yield


@contextlib.contextmanager
def filtered_log(logger: logging.Logger, keeps: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)
