"""Settings of the whole process: the allocator, the garbage collector and the log.

Only the command line changes them for good. As a library, the package leaves those of the calling program alone.
"""

import contextlib
import ctypes
import gc
import logging
import os
import platform
import warnings
from collections.abc import Callable, Iterator

# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_is_command_line = False


def configure_command_line() -> None:
    """Sets the process up for a command. Call it before JAX is imported."""
    global _is_command_line
    _is_command_line = True
    gc.set_threshold(50_000)  # importing JAX and tracing make many long-lived objects, which each collection visits
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; our own message names the image


def is_command_line() -> bool:
    return _is_command_line


def keep_freed_memory() -> None:
    """On a CPU, stops glibc from returning each step's activations to the system, only to ask for them again.

    Call it before the first use of a device.
    """
    import jax  # not at the top, since the command line reports a mistake without it

    # Only the main thread's arena can keep a block of over 64 MiB, so steps must run in that thread. Giving that arena
    # to all threads would do too, but the compiler's would then wait for each other, and take half as long again.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() == "cpu":
        _mallopt(_M_MMAP_THRESHOLD, 2**25)  # for an old glibc, which ignores a higher limit
        _mallopt(_M_MMAP_THRESHOLD, 2**28)  # no higher, since glibc may hold eight aligned blocks of each size
        _mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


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
