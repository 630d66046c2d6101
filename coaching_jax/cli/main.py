"""The entry point. It logs to stderr, and turns each expected error into one message and an exit status."""

import logging
import signal
import sys
from collections.abc import Sequence

from coaching_jax.cli import commands
from coaching_jax.cli.arguments import parse
from coaching_jax.cli.early_checks import check_inputs
from coaching_jax.support import import_paths, process
from coaching_jax.support.errors import Diverged, Interrupted, UserError, is_mistake

FAILED = 1
MISTAKE = 2
DIVERGED = 3
SIGNALLED = 128


def main(argv: Sequence[str] | None = None) -> int:
    process.configure_command_line()
    logger = logging.getLogger("coaching_jax")
    handler = _TqdmHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False  # libraries give the root logger handlers of their own
    logger.addHandler(handler)
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        check_inputs(arguments)
        with import_paths.trusting(arguments.trust_code), process.quiet_orbax():
            getattr(commands, arguments.command)(arguments)
        return 0
    except BrokenPipeError:  # as after `| head`
        return FAILED
    except (UserError, OSError) as error:
        logger.error("error: %s%s", error, _notes(error))
        return MISTAKE if isinstance(error, UserError) or is_mistake(error) else FAILED
    except Diverged as error:
        logger.error("error: %s", error)
        return DIVERGED
    except Interrupted as stop:
        logger.warning("%s", stop)
        return SIGNALLED + stop.signal_number
    except KeyboardInterrupt as stop:
        logger.warning("Interrupted.%s", _notes(stop))
        return SIGNALLED + signal.SIGINT
    finally:
        logger.removeHandler(handler)


def _notes(error: BaseException) -> str:
    return "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))


class _TqdmHandler(logging.Handler):
    """Writes above any progress bar. On several hosts, only the first process writes more than warnings and errors."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if record.levelno > logging.INFO or commands.is_first_process():
            tqdm.write(record.getMessage(), file=sys.stderr)
