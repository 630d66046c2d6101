"""The server's end of the learner's process."""

import contextlib
import logging
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from coaching_jax.apps.label.dealing import Dealer
from coaching_jax.apps.label.messages import Advice, Failed, Finish, Finished, Snapshot
from coaching_jax.apps.label.opening import Opening
from coaching_jax.data.table import ImageTable
from coaching_jax.support import import_paths, process
from coaching_jax.support.errors import Diverged, UserError

_NICENESS = 2  # with much more, any other busy program would starve it

News = Advice | Finished | Failed


class Background:
    """Sending never waits. `hear` gets each piece of news, and then None if the learner has stopped."""

    def __init__(
        self, opening: Opening, table: ImageTable, dealer: Dealer, hear: Callable[[News | None], None]
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_learn, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._outbox = queue.SimpleQueue[Any]()
        self._outbox.put((opening, table, dealer))
        threading.Thread(target=self._send, daemon=True).start()
        threading.Thread(target=self._listen, args=(hear,), daemon=True).start()

    def send(self, message: Snapshot | Finish) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._process.kill()  # the cache and the fit are both safe against that
        self._process.join()

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._connection.send(self._outbox.get())

    def _listen(self, hear: Callable[[News | None], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                hear(self._connection.recv())
        hear(None)


def _learn(server: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server ends it
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    os.nice(_NICENESS)
    process.configure_command_line()
    log = logging.getLogger("coaching_jax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.WARNING)
    log.propagate = False
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        opening, table, dealer = server.recv()
        from coaching_jax.apps.label.learner import Learner

        try:
            with import_paths.trusting(opening.trust_code), process.quiet_orbax():
                # The reserve comes last, since nothing is suggested from it.
                order = sorted(dealer.order, key=dealer.reserved.__contains__)
                Learner(opening, table, order, server).run(dealer.reserved)
        except (UserError, OSError, Diverged) as error:
            server.send(Failed(str(error)))


def _end_with_the_server() -> None:
    """Even if that was killed, and in the middle of a fit."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
