"""Imports the user's own code by its import path, `module:Name`, and finds that path for an object.

Importing a module runs it. So a name that was read from a stored file is imported only if the caller trusts that file,
or has given the same name in the same call.
"""

import ast
import contextlib
import contextvars
import dataclasses
import functools
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

# An identifier must follow the colon, so that TFDS's `cifar10:3.0.2` is no import path. Nor is its `huggingface:NAME`.
_IMPORT_PATH = re.compile(r"(?!huggingface:)(?P<path>[^\W\d][\w.]*:[^\W\d][\w.]*)(?P<arguments>\(.*\))?")
_OBJECT = "object:"  # begins the name of an object that only this process has


@dataclasses.dataclass(frozen=True)
class _Trust:
    trusts_stored_names: bool = False
    given: set[str] = dataclasses.field(default_factory=set)  # the names that the caller has given


_trust: contextvars.ContextVar[_Trust] = contextvars.ContextVar("trust")
_unimportable: dict[str, Any] = {}  # objects that were defined in a script or inside a function, by their names


@contextlib.contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """Sets what is trusted during one command, or one call of the Python interface."""
    outer = _current_trust()
    token = _trust.set(_Trust(trust_code or outer.trusts_stored_names, outer.given))
    try:
        yield
    finally:
        _trust.reset(token)


def is_import_path(name: str) -> bool:
    return _IMPORT_PATH.fullmatch(name) is not None


def note_given(name: str) -> None:
    """Records that the caller has given this name, which makes it trusted in stored files too."""
    _current_trust().given.add(name)


def given_files() -> list[Path]:
    """Returns the files of the imported modules that the caller has named."""
    imported = {_main_name(): sys.modules["__main__"]} | sys.modules
    files = (getattr(imported.get(module), "__file__", None) for module in sorted(given_modules()))
    return [Path(file) for file in files if file]


def is_trusted(name: str) -> bool:
    """Whether a name that was read from a stored file may be imported."""
    trust = _current_trust()
    return name in trust.given or (trust.trusts_stored_names and not name.startswith(_OBJECT))


def given_modules() -> set[str]:
    """Returns the modules of the import paths that the caller has given so far."""
    return {name.partition(":")[0] for name in _current_trust().given if is_import_path(name)}


def check_trusted(name: str, origin: object) -> None:
    """Refuses an import path that was read from the stored file `origin`, unless it is trusted."""
    if is_import_path(name) and not is_trusted(name):
        raise UserError(
            f"{origin} names the Python code {name}, which opening it would import and run. "
            "If you trust where it came from, add --trust-code (trust_code=True in Python)."
        )


def resolve(name: str) -> tuple[Any, dict[str, Any]]:
    """Imports `module:Name` or `module:Name(key=value, ...)`. Returns the object and the arguments."""
    parts = _IMPORT_PATH.fullmatch(name)
    assert parts, name
    note_given(name)
    arguments = _read_arguments(name, parts["arguments"] or "()")
    if parts["path"] in _unimportable:
        return _unimportable[parts["path"]], arguments
    sys.path.append(os.curdir)  # `python -m` looks there, and the `coaching` command would not
    try:
        return pkgutil.resolve_name(parts["path"]), arguments
    except Exception as error:  # the user's own code
        raise UserError(
            f"{name} could not be imported ({type(error).__name__}: {error}). "
            "Its module must be installed, on PYTHONPATH, or in the current directory."
        ) from error
    finally:
        sys.path.remove(os.curdir)
        sys.path_importer_cache.pop(os.curdir, None)


def name_of(thing: Any, arguments: dict[str, Any] | None = None) -> str:
    """Returns the name that `resolve` turns back into this class or function, and these arguments."""
    if isinstance(thing, functools.partial) and not thing.args:
        return name_of(thing.func, thing.keywords)
    qualified = getattr(thing, "__qualname__", "<unnamed>").replace(".<locals>", "")
    name = f"{_module_name(thing)}:{qualified}"
    if not is_import_path(name):
        raise UserError(f"A run stores the names of its code, and {thing!r} has none. Use a class, or a `def`.")
    if getattr(sys.modules.get(name.partition(":")[0]), qualified, None) is not thing:
        if "<locals>" in thing.__qualname__ and name not in _unimportable:
            logger.warning("%s is defined inside a function, so only this process can open its runs.", name)
        _unimportable[name] = thing
    else:
        _unimportable.pop(name, None)  # an earlier class of this name must not stand in for this one
    if arguments:
        name += "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
        _read_arguments(name, name[name.index("(") :])
    note_given(name)
    return name


def name_of_object(thing: Any) -> str:
    """Returns a name that `resolve` turns back into this very object, in this process only."""
    name = _OBJECT + type(thing).__name__
    _unimportable[name] = thing
    return name


def _current_trust() -> _Trust:
    return _trust.get(_Trust())


def _module_name(thing: Any) -> str:
    module = getattr(thing, "__module__", "")
    return _main_name() if module == "__main__" else module


def _main_name() -> str:
    """Returns the name that another program would import the running script under."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None):  # as under `python -m`
        return main.__spec__.name  # type: ignore[union-attr]
    script = Path(getattr(main, "__file__", "")).stem
    return script if script.isidentifier() else "__main__"


def _read_arguments(name: str, text: str) -> dict[str, Any]:
    with contextlib.suppress(SyntaxError, ValueError):
        call = ast.parse(f"build{text}", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    raise UserError(
        f"The arguments of {name} must be key=value, with numbers, text or tuples as values. "
        "For any others, write a class that has them as its defaults."
    )
