"""Imports and calls a function of the user's own that becomes part of the compiled step."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import resolve

_last_imported: dict[str, Any] = {}


def own_function(name: str, *parameters: str) -> Callable[..., Any]:
    """Returns the function that `name` names, with the name's arguments. It must take `parameters`, by position."""
    function, arguments = resolve(name)
    try:
        inspect.signature(function).bind(*parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be a function of ({', '.join(parameters)}): {error}.") from error
    if _last_imported.get(name, function) != function:  # a notebook redefined it, and compiled steps know only names
        jax.clear_caches()
    _last_imported[name] = function
    return functools.partial(function, **arguments)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns an error in the user's code into a message that names that code."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{name} failed ({type(error).__name__}: {reason}).") from error
