"""Runs `coaching label`: it starts the server and the worker, and waits for the final fit."""

import contextlib
import dataclasses
import logging
import secrets
import signal
import socket
import threading
import time
import webbrowser
from pathlib import Path

import filelock
import waitress

from coaching_jax.apps.fit.classes import read_classes
from coaching_jax.apps.label.arguments import LabelArguments
from coaching_jax.apps.label.history import History
from coaching_jax.apps.label.label_store import LabelStore, check_label_path
from coaching_jax.apps.label.routes import make_app
from coaching_jax.apps.label.session import LabelingSession
from coaching_jax.apps.label.worker_process import WorkerProcess
from coaching_jax.data.collection import measured_depth
from coaching_jax.data.listing import without_held_out_rows
from coaching_jax.data.roles import open_pool
from coaching_jax.data.settings import Columns
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_THREADS = 8  # a browser asks for six images at once, and a label must not wait behind them
_POLL_SECONDS = 0.5
_FINAL_ANSWER_SECONDS = 3


def serve(arguments: LabelArguments, port: int, opens_browser: bool) -> None:
    """Serves the page until its fit has finished, or the user stops the command."""
    arguments = arguments.with_absolute_paths()
    file = Path(arguments.labels)
    check_label_path(file)
    with _locked(file), _listening(port) as listener:
        session = open_session(arguments)
        worker = WorkerProcess(arguments, session.table, session.folder.strategy, session.receive)
        with contextlib.closing(worker):
            session.send = worker.send
            session.sync()
            port = listener.getsockname()[1]
            token = secrets.token_urlsafe(24)
            final_answer = threading.Event()
            logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request has to wait
            app = make_app(session, token, port, final_answer.set)
            server = waitress.create_server(app, sockets=[listener], threads=_THREADS)
            threading.Thread(target=server.run, daemon=True).start()
            address = f"http://{_LOOPBACK}:{port}/?token={token}"
            print(address, flush=True)
            if opens_browser:
                threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
            _wait_for_fit(session, arguments)
            if final_answer.wait(_FINAL_ANSWER_SECONDS):
                time.sleep(_POLL_SECONDS)  # so that the answer reaches the page
    assert session.finished
    workdir, verdict = session.finished
    print(f"{verdict}\n\nThe model is in {workdir}.", *arguments.next_commands(workdir), sep="\n")


def open_session(arguments: LabelArguments) -> LabelingSession:
    """Lists the folder and reads the label file, which it makes if there is none."""
    file = Path(arguments.labels)
    classes = read_classes(arguments.classes) if arguments.classes is not None else {}
    columns = Columns.of_overrides(arguments.overrides)
    pool = open_pool(arguments.folder) if Path(arguments.folder).is_dir() else None
    if not isinstance(pool, ImageTable):
        raise UserError(f"{arguments.folder} is not a folder of image files.")
    store = LabelStore(file, columns)
    table = without_held_out_rows(pool, file, columns)
    table = dataclasses.replace(table, depth=measured_depth([table]))
    table.log("To label")
    session = LabelingSession(arguments, table, History(store, list(classes)))
    counts = ", ".join(f"{each['name']}: {each['count']:,}" for each in session.views.classes())
    logger.info("The labels are kept in %s%s.", file, f" ({counts})" * bool(counts))
    for warning in store.warnings():
        logger.warning("Warning: %s", warning)
    return session


def _wait_for_fit(session: LabelingSession, arguments: LabelArguments) -> None:
    """Keeps checking the label file meanwhile, since a spreadsheet may save it while no page is open."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while not session.finished:
            time.sleep(_POLL_SECONDS)
            with session.lock:
                session.sync()
    except KeyboardInterrupt as stop:
        with session.lock, contextlib.suppress(UserError, OSError):
            session.sync()
            session.store.mark_missing()  # so that the command below runs
        stop.add_note(f"The same command carries on. To fit them now:\n{arguments.fit_command()}")
        raise


def _locked(file: Path) -> filelock.AcquireReturnProxy:
    """Keeps a second server off the label file. The system releases the lock if this process dies."""
    real = file.resolve()
    try:
        return filelock.FileLock(real.with_name(f".{real.name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        advice = "Open its address in a second tab instead."
        raise UserError(f"Another `coaching label` has {file} open. {advice}") from None


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UserError(f"Port {port} cannot be used: {error.strerror}. Leave out --port to get a free one.") from error
