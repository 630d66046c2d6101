"""The errors that end a command with one message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable


class UserError(ValueError):
    """Something the user can correct: a setting, a path, a file."""


class Diverged(ArithmeticError):
    """Training produced a NaN or an infinity."""

    def __init__(self, message: str = "", run: str = "", sound_step: int = 0) -> None:
        usual = "Training diverged: a NaN or an infinity arose. Lower the learning rate or set clip_norm."
        super().__init__(message or usual)
        self.run = run  # the directory of the run that was stopped, if it has one
        self.sound_step = sound_step  # of its last sound checkpoint, or 0
        self.rescue = ""  # how to go on from there, where a command can

    def __str__(self) -> str:
        return super().__str__() + self.rescue


class Collapsed(Diverged):
    """The numbers are finite, but the predictions have collapsed or stayed at chance. The last step was saved."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after the state was saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. The same command resumes.")
        self.signal_number = signal_number


def is_mistake(error: OSError) -> bool:
    """Returns whether the user must act. Any other I/O error, such as an outage, is worth another try."""
    kinds = FileNotFoundError | FileExistsError | PermissionError | IsADirectoryError | NotADirectoryError
    numbers = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG)
    return isinstance(error, kinds) or error.errno in numbers or str(error).startswith("Forbidden: ")  # gcsfs's 403


def unknown(what: str, given: str, known: Iterable[str]) -> UserError:
    """Returns the error for a mistyped name, which suggests the nearest known one."""
    names = list(known)
    nearest = difflib.get_close_matches(given.lower(), names, n=1, cutoff=0.5)
    advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if len(names) <= 20:
        advice += f" Choose from: {', '.join(names)}."
    return UserError(f"Unknown {what} {given!r}.{advice}")
