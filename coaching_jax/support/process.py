"""What is set for a whole process. The command line owns its process. A library is a guest in another program's."""

import contextlib
import functools
import gc
import logging
import os
import warnings
from collections.abc import Iterator

from coaching_jax.support import allocator

_is_ours = False


def take_over() -> None:
    """For the command line, before it imports JAX."""
    global _is_ours
    _is_ours = True
    allocator.use_one_arena()
    gc.set_threshold(50_000)  # importing JAX and tracing make many objects that live on, and would be walked each time
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; we name such an image ourselves


def is_ours() -> bool:
    return _is_ours


@contextlib.contextmanager
def sparing_the_log() -> Iterator[None]:
    """Keeps Orbax's noise out of the log while we call it, and leaves the log's settings as they were."""
    root = logging.getLogger()
    # At its first message, absl would give a root logger that has no handler one of its own, for good.
    stand_in = None if root.handlers else logging.lastResort
    if stand_in:
        root.addHandler(stand_in)
    import absl.logging

    only_news = functools.partial(_is_news)  # an object of its own, since calls may nest
    absl.logging.get_absl_logger().addFilter(only_news)
    try:
        yield
    finally:
        absl.logging.get_absl_logger().removeFilter(only_news)
        if stand_in:
            root.removeHandler(stand_in)


@contextlib.contextmanager
def without_root_warnings() -> Iterator[None]:
    """ONNX Runtime's quantiser advises its own programmers through the root logger."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logging.getLogger().addFilter(is_error)
    try:
        yield
    finally:
        logging.getLogger().removeFilter(is_error)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at every save that it has no OCDBT to merge, and logs a traceback for each error that it raises."""
    return "Skipping merge of OCDBT" not in str(record.msg) and record.levelno < logging.ERROR
