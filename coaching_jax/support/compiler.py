"""XLA's options and JAX's compilation cache. docs/performance.md has the measurements."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax

from coaching_jax.support.paths import PathLike, absolute, cache_directory, is_remote

_CACHE_BYTES = 2**31
_TPU_STACK = "--fibers_default_thread_stack_size"


def enlarge_tpu_stack() -> None:
    """Enlarges the TPU compiler's stack. With the default, it crashes on our largest steps for v6e."""
    flags = os.environ.get("LIBTPU_INIT_ARGS", "")
    if _TPU_STACK not in flags:
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {_TPU_STACK}={2**23}".strip()


def enable_cache(workdir: PathLike | None) -> None:
    """Turns on the compilation cache, so that a resumed run does not compile again. A user's own JAX settings win.

    Only the first process writes the cache. Hosts that could not see it would compile alone, and on GPUs wait a day for
    the first one. So several hosts use a cache in the run's directory, or none. So does a machine that trains into a
    bucket, because its replacement starts with an empty disk.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _choose_cache(workdir)
    if is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        # On a GPU, JAX would pass a subfolder of the cache to XLA, which cannot open a bucket.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _choose_cache(workdir: PathLike | None) -> None:
    if workdir and (jax.process_count() > 1 or is_remote(workdir)):
        jax.config.update("jax_compilation_cache_dir", f"{absolute(workdir)}/compiled")
        return  # no size limit here: it needs a lock, which a killed process would leave behind
    folder = cache_directory("compiled")
    if jax.process_count() == 1 and _can_write(folder):
        drop_unfinished(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _can_write(folder: Path) -> bool:
    """A container's home is often read-only, and JAX would then warn at every compilation."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def drop_unfinished(folder: Path) -> None:
    """Deletes cache entries whose writer was killed before it wrote their time. They would fail every later write."""
    for entry in folder.glob("*-cache"):
        time_file = entry.with_name(entry.name.removesuffix("cache") + "atime")
        if not time_file.exists():
            with filelock.FileLock(folder / ".lockfile"):  # JAX's own, in case another process is writing it now
                if not time_file.exists():
                    entry.unlink(missing_ok=True)


@contextlib.contextmanager
def in_background(programs: Iterable[jax.stages.Lowered]) -> Iterator[None]:
    """Compiles the programs side by side while the block runs, and then waits for them. JAX keeps the results."""
    threads = ThreadPoolExecutor()
    try:
        # Any tracing stays in this thread, which has JAX's settings. It needs the GIL anyway.
        compilations = [threads.submit(program.compile) for program in programs]
        yield
        for compilation in compilations:
            compilation.result()
    finally:
        threads.shutdown(wait=False)  # so that an error in the block is shown at once


def can_use_threads() -> bool:
    """Hosts that share their autotuning must compile in one order."""
    return jax.process_count() == 1


def options(platform: str, training: bool = True) -> dict[str, Any]:
    """Returns the `compiler_options` for `jax.jit`. A user's own XLA_FLAGS win."""
    if platform != "cpu" or jax.__version_info__ >= (0, 11):
        return {}
    # In this version YNNPACK's kernels are slower, except for BatchNorm's sums over a whole batch.
    chosen: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE" if training else ""}
    if training:
        chosen["xla_backend_optimization_level"] = 1  # LLVM's higher levels take longer, and the step is no faster
    return {name: value for name, value in chosen.items() if name not in os.environ.get("XLA_FLAGS", "")}


def in_a_hurry(platform: str) -> dict[str, Any]:
    """Returns the `compiler_options` for a program that runs only a few times, and so is not worth optimising."""
    return {"cpu": {"xla_backend_optimization_level": 0}, "gpu": {"xla_gpu_autotune_level": 0}}.get(platform, {})
