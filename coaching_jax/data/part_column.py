"""Finds the column that says which part each row of a table belongs to, in a label file or a Hugging Face data set."""

import collections
import re
from collections.abc import Mapping

from coaching_jax.data.parts import PART_OF_WORD, TEST, TRAIN, UNLABELED_WORDS, VALIDATION, standard_part
from coaching_jax.data.sheets import column_key
from coaching_jax.support.errors import UserError

_USUAL_NAME = re.compile(r".*split.*|set|subset|dataset|partition|part|phase|stage|usage")
_FLAG_NAME = re.compile(r"is(?P<part>train|training|val|valid|validation|test)(image|set)?")
_TRUE = ("true", "1", "1.0", "yes")


def has_usual_name(name: str) -> bool:
    return any(pattern.fullmatch(column_key(name)) for pattern in (_USUAL_NAME, _FLAG_NAME))


def find_part_column(
    cells: Mapping[str, collections.Counter[str]], origin: object
) -> tuple[str, dict[str, str]] | None:
    """Returns the column's name and the part for each of its values, if there is one. `cells` counts every column's."""
    found = {name: parts for name, counts in cells.items() if (parts := _parts_of_values(name, counts))}
    called_split = [name for name in found if column_key(name) == "split"]
    dividing = [name for name, parts in found.items() if set(parts.values()) != {TRAIN}]
    if len(called_split or dividing) > 1:
        first, second, *_ = called_split or dividing
        raise UserError(f"Both {first!r} and {second!r} of {origin} may give the parts. Have one column `split`.")
    return next(((name, found[name]) for name in called_split or dividing or found), None)


def _parts_of_values(name: str, counts: collections.Counter[str]) -> dict[str, str] | None:
    """Returns None for a column that is about something else. A blank cell means training."""
    flag = _FLAG_NAME.fullmatch(column_key(name))
    if flag:
        return _parts_of_flag(PART_OF_WORD[flag["part"]], counts)
    values = [value for value in counts if value]
    if not has_usual_name(name) and any(value.lower() not in (*PART_OF_WORD, *UNLABELED_WORDS) for value in values):
        return None
    named = {standard_part(value) for value in values}
    has_only_parts = has_usual_name(name) and None not in named
    holds_some_out = TRAIN in named and not named.isdisjoint((VALIDATION, TEST))
    if column_key(name) == "split" or has_only_parts or holds_some_out:
        return {value: standard_part(value) or value or TRAIN for value in counts}
    return None


def _parts_of_flag(part: str, counts: collections.Counter[str]) -> dict[str, str] | None:
    """Reads a column such as fastai's `is_valid` or CUB's `is_training_image`."""
    if_true, if_false = (TRAIN, TEST) if part == TRAIN else (part, TRAIN)
    parts = {value: if_true if value.lower() in _TRUE else if_false for value in counts} | {"": TRAIN}
    num_validation = sum(count for value, count in counts.items() if parts[value] == VALIDATION)
    return None if 2 * num_validation > counts.total() else parts  # if most rows are "valid", it means "sound"
