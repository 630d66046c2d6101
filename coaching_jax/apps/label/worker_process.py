"""Starts the worker's process, and defines the messages between it and the server.

The worker has a process of its own, at a low priority, so that neither its imports nor its work hold up the page.
In all messages, an image is its row of the table.
"""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from coaching_jax.apps.label.arguments import LabelArguments
from coaching_jax.apps.label.query_strategy import QueryStrategy
from coaching_jax.data.table import ImageTable
from coaching_jax.support import import_paths, process
from coaching_jax.support.errors import Diverged, UserError

_NICENESS = 2  # with much more, any other busy program would starve the worker


class Snapshot(NamedTuple):
    """The labels at one moment."""

    labels: dict[int, str]  # in the order in which they were given
    random: frozenset[int]  # the labeled images that were drawn at random
    skipped: frozenset[int]
    left_out: frozenset[int]  # marked as "none of these"


class StartFit(NamedTuple):
    workdir: str


@dataclasses.dataclass(frozen=True)
class ModelState:
    """What the worker has computed from a snapshot and from the images that it has encoded so far."""

    num_encoded: int = 0
    unusable: frozenset[int] = frozenset()  # damaged images, and copies of others
    suggestions: tuple[int, ...] = ()
    num_labels: int = 0  # that the model was trained on
    classes: tuple[str, ...] = ()
    # These two are empty until there is a model. Then each image has an index into `classes`, or NO_LABEL.
    predictions: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    confidences: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    suspects: dict[int, str] = dataclasses.field(default_factory=dict)  # each with its predicted class
    outliers: tuple[int, ...] = ()
    accuracy: dict[str, Any] | None = None
    changed_share: float | None = None  # the share of the predictions that the last third of the labels changed


class FitFinished(NamedTuple):
    workdir: str
    verdict: str


class FitFailed(NamedTuple):
    reason: str


class Stopped(NamedTuple):
    """The worker has ended. This may come twice, and the second time without a reason."""

    reason: str = ""


WorkerMessage = ModelState | FitFinished | FitFailed | Stopped


class WorkerProcess:
    """`send` never blocks. `receive` is called with each message from the worker."""

    def __init__(
        self,
        arguments: LabelArguments,
        table: ImageTable,
        strategy: QueryStrategy,
        receive: Callable[[WorkerMessage], None],
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, workers_end = context.Pipe()
        self._process = context.Process(target=_worker_main, args=(workers_end,), daemon=True)
        # The worker inherits this, and so ignores Ctrl-C from its first moment. The server ends it.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._process.start()
        signal.signal(signal.SIGINT, handler)
        workers_end.close()
        self._outbox = queue.SimpleQueue[Any]()
        self._outbox.put((arguments, table, strategy))
        threading.Thread(target=self._send_forever, daemon=True).start()
        threading.Thread(target=self._receive_forever, args=(receive,), daemon=True).start()

    def send(self, message: Snapshot | StartFit) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._process.kill()  # the cache and the fit both survive a kill
        self._process.join()

    def _send_forever(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._connection.send(self._outbox.get())

    def _receive_forever(self, receive: Callable[[WorkerMessage], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                receive(self._connection.recv())
        receive(Stopped())


def _worker_main(server: Connection) -> None:
    tqdm.set_lock(threading.RLock())  # its own lock is a named semaphore, which a kill would leak
    threading.Thread(target=_exit_with_server, daemon=True).start()
    os.nice(_NICENESS)
    process.configure_command_line()
    log = logging.getLogger("coaching_jax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.WARNING)
    log.propagate = False
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        arguments, table, strategy = server.recv()
        from coaching_jax.apps.label.worker import Worker  # imported here, since the server needs no JAX

        try:
            with import_paths.trusting(arguments.trust_code), process.quiet_orbax():
                Worker(arguments, table, strategy, server).run()
        except (UserError, OSError, Diverged) as error:
            server.send(Stopped(str(error)))


def _exit_with_server() -> None:
    """Ends the worker when the server ends, even if the server was killed or a fit is under way."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
