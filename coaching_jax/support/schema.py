"""Turns what users type into the values that a dataclass's annotations allow."""

import dataclasses
import functools
import math
import numbers
import os
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.import_paths import is_import_path

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    in_words: str


_INT32_MAX = 2**31 - 1
Count = Annotated[int, Range(0, _INT32_MAX, "a whole number from 0 to 2147483647")]
PositiveCount = Annotated[int, Range(1, _INT32_MAX, "a whole number from 1 to 2147483647")]
NonNegative = Annotated[float, Range(0, math.inf, "a number, 0 or more")]
Positive = Annotated[float, Range(math.ulp(0), math.inf, "a number above 0")]
Fraction = Annotated[float, Range(0, 1, "a number from 0 to 1")]
PositiveFraction = Annotated[float, Range(math.ulp(0), 1, "a number above 0, at most 1")]
ProperFraction = Annotated[float, Range(0, math.nextafter(1, 0), "a number from 0 to below 1")]
Percentage = Annotated[str, Range(math.ulp(0), 100, "a percentage such as 10%")]
ImportPath = Annotated[str, "module:Name"]

_ANY_NUMBER = {
    int: Annotated[int, Range(-_INT32_MAX, _INT32_MAX, "a whole number")],
    float: Annotated[float, Range(-math.inf, math.inf, "a number")],
}
ImageSize = Annotated[int, Range(4, 2048, "a whole number of pixels from 4 to 2048")]
OptionalImageSize = Annotated[int, Range(0, 0, "0")] | ImageSize

_TRACED = "traced"
Traced = Annotated[T, _TRACED]  # marks a traced hyperparameter: see core/traced.py

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def annotations(kind: type) -> dict[str, Any]:
    """The annotation of each field of a dataclass, without any `Traced` around it."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {name: _untraced(hint) for name, hint in hints.items() if typing.get_origin(hint) is not typing.ClassVar}


@functools.cache
def traced_fields(kind: type) -> tuple[str, ...]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return tuple(name for name, hint in hints.items() if _is_traced(hint))


def _is_traced(annotation: Any) -> bool:
    return _TRACED in getattr(annotation, "__metadata__", ())


def _untraced(annotation: Any) -> Any:
    if not _is_traced(annotation):
        return annotation
    number_type, *limits, _ = typing.get_args(annotation)
    return Annotated[number_type, *limits] if limits else number_type


def is_known(annotation: Any) -> bool:
    """Whether `convert` can make such a value."""
    origin = typing.get_origin(annotation)
    if origin is typing.Union:
        return all(map(is_known, typing.get_args(annotation)))
    if origin is Annotated:
        return isinstance(typing.get_args(annotation)[1], Range)
    return origin is Literal or annotation in (str, bool, *_ANY_NUMBER)


def replace(instance: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """A copy of a dataclass with `values`, whose dotted keys reach into the dataclasses that it holds."""
    changes = {}
    for name, annotation in annotations(type(instance)).items():
        section = f"{name}."
        inner = {key.removeprefix(section): value for key, value in values.items() if key.startswith(section)}
        if name in values:
            changes[name] = convert(prefix + name, values[name], annotation)
        elif inner:
            changes[name] = replace(getattr(instance, name), inner, prefix + section)
    return dataclasses.replace(instance, **changes)  # type: ignore[type-var]


def convert(key: str, value: Any, annotation: Any) -> Any:
    """`value`, which may be text from a command line, as the type that `annotation` names."""
    annotation = _ANY_NUMBER.get(annotation, annotation)
    is_union = typing.get_origin(annotation) is typing.Union
    options = typing.get_args(annotation) if is_union else (annotation,)
    for option in options:
        converted = _convert_or_none(value, option)
        if converted is not None:
            return converted
    if typing.get_origin(annotation) is Literal:
        raise unknown(key, str(value), map(str, typing.get_args(annotation)))
    if ImportPath in options and all(typing.get_args(options[0])):
        raise unknown(key, str(value), (*typing.get_args(options[0]), "module:Name"))
    raise UserError(f"{key} must be {' or '.join(map(_describe, options))}, not {value!r}.")


def _convert_or_none(value: Any, annotation: Any) -> Any:
    if annotation is str:
        return os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if annotation is bool:
        return _BOOLEANS.get(str(value).lower())
    if typing.get_origin(annotation) is Literal:
        return next((choice for choice in typing.get_args(annotation) if str(choice) == str(value)), None)
    if annotation == ImportPath:
        return value if isinstance(value, str) and is_import_path(value) else None
    number_type, allowed = typing.get_args(annotation)
    if number_type is str:
        match = re.fullmatch(r"(\d+(\.\d+)?)%", str(value))
        return value if match and allowed.low <= float(match[1]) <= allowed.high else None
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = float(value)  # so that 1e6 is a whole number too
    except (ValueError, OverflowError):
        return None
    fits = math.isfinite(number) and allowed.low <= number <= allowed.high and number == number_type(number)
    return number_type(number) if fits else None


def _describe(annotation: Any) -> str:
    if annotation in (str, bool):
        return "text" if annotation is str else "true or false"
    if typing.get_origin(annotation) is Literal:
        return " or ".join(map(repr, typing.get_args(annotation)))
    return "module:Name" if annotation == ImportPath else typing.get_args(annotation)[1].in_words
