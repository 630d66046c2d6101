"""Starts the server and the learner, and ends with the fit."""

import contextlib
import dataclasses
import logging
import secrets
import signal
import socket
import threading
import time
import webbrowser
from collections.abc import Iterator
from pathlib import Path

import filelock
import waitress

from coaching_jax.apps.fit.classes import read_classes
from coaching_jax.apps.fit.listing import columns_in
from coaching_jax.apps.label.background import Background
from coaching_jax.apps.label.label_store import LabelStore, check_is_a_sheet
from coaching_jax.apps.label.opening import Opening
from coaching_jax.apps.label.routes import make_app
from coaching_jax.apps.label.sitting import Sitting, ending, fit_command
from coaching_jax.data import folders
from coaching_jax.data.account import say_what_was_read
from coaching_jax.data.table import measured_depth
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_THREADS = 8  # a browser asks for six images at once, and a label must not wait behind them
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_FOR_THE_LAST_ANSWER = 3


def serve(opening: Opening, port: int, opens_browser: bool) -> None:
    """Until the page has finished with a fit, or the user stops it."""
    opening = opening.with_absolute_paths()
    file = Path(opening.labels)
    check_is_a_sheet(file)
    classes = read_classes(opening.classes) if opening.classes is not None else {}
    if not Path(opening.folder).is_dir():
        raise UserError(f"{opening.folder} is not a folder.")
    table = folders.list_images(Path(opening.folder))
    table = dataclasses.replace(table, depth=measured_depth([table]))
    say_what_was_read("To label", table)

    with _alone_on(file), _listening(port) as listener:
        sitting = Sitting(opening, table, LabelStore(file, columns_in(opening.overrides)), classes)
        counts = ", ".join(f"{each['name']}: {each['count']:,}" for each in sitting.state()["classes"])
        logger.info("The labels are kept in %s%s.", file, f" ({counts})" * bool(counts))
        with contextlib.closing(Background(opening, table, sitting.dealer, sitting.hear)) as background:
            sitting.send = background.send
            sitting.keep_up()
            port = listener.getsockname()[1]
            token = secrets.token_urlsafe(24)
            was_told = threading.Event()
            logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request has to wait
            server = waitress.create_server(
                make_app(sitting, token, port, was_told.set), sockets=[listener], threads=_THREADS
            )
            threading.Thread(target=server.run, daemon=True).start()
            address = f"http://{_LOOPBACK}:{port}/?token={token}"
            print(address, flush=True)
            if opens_browser:
                threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
            _watch(sitting, opening)
            if was_told.wait(_SECONDS_FOR_THE_LAST_ANSWER):
                time.sleep(_SECONDS_BETWEEN_LOOKS)  # for that answer to leave
    assert sitting.finished
    last = ending(sitting.finished)
    print("\n".join([last["verdict"], "", f"The model is in {last['workdir']}. To use it:", *last["commands"]]))


def _watch(sitting: Sitting, opening: Opening) -> None:
    """A spreadsheet may save while no page is open."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while not sitting.finished:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with sitting.lock:
                sitting.keep_up()
    except KeyboardInterrupt as stop:
        with sitting.lock:
            sitting.keep_up()
        stop.add_note(f"The same command carries on. To fit them now:\n{fit_command(opening)}")
        raise


@contextlib.contextmanager
def _alone_on(file: Path) -> Iterator[None]:
    """The system drops the lock when a process dies."""
    real = file.resolve()
    lock = filelock.FileLock(real.with_name(f".{real.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another `coaching label` has {file} open. Open its address in a second tab instead."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UserError(f"Port {port} cannot be used: {error.strerror}. Leave out --port to get a free one.") from error
