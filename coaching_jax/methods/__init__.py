"""One file for each training method. interface.py says what a method is."""

import dataclasses

from coaching_jax.methods.coaching import Coaching
from coaching_jax.methods.distillation import Distillation
from coaching_jax.methods.fixmatch import FixMatch
from coaching_jax.methods.freematch import FreeMatch
from coaching_jax.methods.ict import ICT
from coaching_jax.methods.interface import Method
from coaching_jax.methods.lga import LGA
from coaching_jax.methods.mean_teacher import MeanTeacher
from coaching_jax.methods.mixmatch import MixMatch
from coaching_jax.methods.pseudo_label import PseudoLabel
from coaching_jax.methods.self_training import SelfTraining
from coaching_jax.methods.supervised import Supervised
from coaching_jax.methods.temporal_ensemble import TemporalEnsemble
from coaching_jax.methods.uda import UDA
from coaching_jax.methods.vat import VAT
from coaching_jax.support import import_paths, schema
from coaching_jax.support.errors import UserError, unknown

METHODS: dict[str, type[Method]] = {
    "coaching": Coaching,
    "supervised": Supervised,
    "pseudo_label": PseudoLabel,
    "uda": UDA,
    "temporal_ensemble": TemporalEnsemble,
    "mean_teacher": MeanTeacher,
    "vat": VAT,
    "lga": LGA,
    "ict": ICT,
    "mixmatch": MixMatch,
    "self_training": SelfTraining,
    "fixmatch": FixMatch,
    "freematch": FreeMatch,
}
_NAMED = METHODS | {"distillation": Distillation}  # which only `coaching distill` can feed


def method_named(name: str) -> type[Method]:
    """Returns one of our methods, or the user's own by its import path."""
    if name in _NAMED:
        return _NAMED[name]
    if not import_paths.is_import_path(name):
        raise unknown("method", name, METHODS)
    method, arguments = import_paths.resolve(name)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise UserError(f"method.name={name} must be a subclass of coaching_jax.extend.Method.")
    if arguments:
        raise UserError(f"The fields of {method.__name__} are keys of their own: set method.{next(iter(arguments))}.")
    _check_own(method)
    return method


def name_of_method(method: type) -> str:
    for name, ours in _NAMED.items():
        if method is ours:
            return name
    return import_paths.name_of(method)


def _check_own(method: type[Method]) -> None:
    name = method.__name__
    try:
        method()
    except TypeError as error:
        raise UserError(f"{name} needs `views`, `step`, and a default for each field: {error}.") from error
    fields = {field.name for field in dataclasses.fields(method)}
    for key, annotation in schema.annotations(method).items():
        if key not in fields:
            raise UserError(f"For {key} to be a key, put @dataclasses.dataclass(frozen=True) above {name}.")
        if key == "name" or not schema.is_known(annotation):
            raise UserError(
                f"{name}.{key} cannot be a key. Those are bool, int, float, str or Literal, and not `name`."
            )
