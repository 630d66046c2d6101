"""On a CPU every step allocates its activations anew, and glibc would hand them back to the system each time."""

import ctypes
import importlib.util
import os
from platform import libc_ver

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# glibc often cannot reuse an aligned block, and so may hold eight of a size. Larger ones go back to the system.
_LARGEST_KEPT = 2**28
_LARGEST_KEPT_BY_OLD_GLIBC = 2**25  # which ignores a higher limit
_ACCELERATOR_PACKAGES = ("jax_plugins", "libtpu")


def use_one_arena() -> None:
    """Only the main arena can keep a block of over 64 MiB, and a thread stays with the arena that it first got.

    So this must come before any thread starts, when JAX cannot yet say what devices it has. An accelerator's host keeps
    its arenas, for the many threads of its input.
    """
    is_held_to_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
    if is_held_to_cpu or not any(map(importlib.util.find_spec, _ACCELERATOR_PACKAGES)):
        _set(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    use_one_arena()
    import jax  # only now, since the command line answers a mistake without it

    if jax.default_backend() == "cpu":
        _set(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BY_OLD_GLIBC)
        _set(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        _set(_M_TRIM_THRESHOLD, 2**31 - 1)


def _set(parameter: int, value: int) -> None:
    if libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
