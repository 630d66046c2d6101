"""What counts as no label, how classes are named and ordered, and which names look like two spellings of one class."""

import collections
import difflib
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from coaching_jax.data.collection import NO_LABEL, numbered
from coaching_jax.support.errors import UserError

_LIST = re.compile(r"""(\{"|\[["']).*|\[[\d\s,-]*\]""")  # as tools write several labels into one cell
_NUMBER = re.compile(r"'?(?P<sign>[+-]?)(?=[.,]?\d)0*(?P<whole>\d*)([.,](?=\d)(?P<fraction>\d*?)0*)?")
_MISSING_VALUE = re.compile(r"|-1([.,]0+)?|None|nan|NaN|<NA>|NaT|null|NULL|#?N/A|n/a")  # as programs print one
_NO_LABEL_NAMES = ("no_label", "_unlabeled", "unlabeled", "unlabelled")  # CVAT's, FiftyOne's and Roboflow's
_PERHAPS_NO_LABEL = ("none", "nan", "na", "null", "?", "-", "-2")  # but "NA" is North America too
_STAND_IN = re.compile(r"NA|-9+|-10+")  # for a missing number: R's, a survey's, and PyTorch's ignore_index
_SHORTEST_FOR_A_TYPO = 4
_MAX_DOUBTS = 10


def is_no_label(value: Any) -> bool:
    """Returns whether a value stands for "no label". This is the one rule for files, arrays and lists."""
    text = _as_text(value).strip()
    return bool(_MISSING_VALUE.fullmatch(text)) or text.casefold() in _NO_LABEL_NAMES


def is_list(name: str) -> bool:
    return bool(_LIST.fullmatch(name))


def class_name(text: str, where: object, known: Container[str] = ()) -> str | None:
    """Returns the class that `text` names, or None. `known` are names that are classes whatever they look like."""
    name = unicodedata.normalize("NFC", text.strip())  # macOS stores accents apart from their letters
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise UserError(f"{where}: the label {name!r} holds a line break or another control character.")
    return None if is_no_label(name) and name not in known else name


def class_names(values: Any, where: str, known: Container[str] = ()) -> list[str | None]:
    """Returns the class or None for each label of an array or a list."""
    texts = [_spelling(_only_value(value, where), known) for value in values]
    name_of = {text: class_name(text, where, known) for text in dict.fromkeys(texts)}
    first_spelling: dict[str, str] = {}
    for name in filter(None, name_of.values()):
        first = first_spelling.setdefault(_plain_number(name), name)
        if first != name and name not in known:
            raise UserError(f"{where}: is {name!r} the class {first!r}? Spell it one way.")
    refuse_stand_ins(name_of.values(), where, known)
    return [name_of[text] for text in texts]


def names_of_indices(indices: Iterable[str | None], classes: Sequence[Any], where: str) -> list[str | None]:
    """Returns the names of labels that index a declared list of `classes`, in which "None" is a class."""
    name_of: dict[str | None, str | None] = {None: None}
    name_of |= {str(index): class_name(_as_text(name), where, ["None"]) for index, name in enumerate(classes)}
    try:
        return [name_of[index] for index in indices]
    except KeyError as stray:
        raise UserError(f"{where} holds {stray.args[0]}, which is no index into its {len(classes)} classes.") from None


def refuse_stand_ins(names: Iterable[str | None], where: object, known: Container[str] = ()) -> None:
    """Refuses a label such as NA or -100 where all others are the numbers of classes."""
    classes = set(filter(None, names))
    stand_ins = {name for name in classes if _STAND_IN.fullmatch(name) and name not in known}
    others = classes - stand_ins
    if stand_ins and others and all(name.isdecimal() for name in others):
        raise UserError(
            f"{where} holds {min(stand_ins)} among numbers. Give -1 for no label. If it is a class, rename it."
        )


def refuse_cast_minus_one(values: Any, where: str, known: Container[str] = ()) -> None:
    """Refuses a 255 far above a run of small labels, unless they are an array of a type that could hold -1."""
    array = np.asarray(values)
    has_no_type = not hasattr(values, "dtype") and array.dtype.kind == "i" and (array >= 0).all()
    if array.dtype.kind != "u" and not has_no_type:
        return
    unsigned = np.dtype(np.uint8) if has_no_type else array.dtype
    largest = np.iinfo(unsigned).max
    others = np.unique(array[array != largest])
    are_small = len(others) > 1 and others.max() < min(largest - 1, 10 * len(others))
    if are_small and largest in array and str(largest) not in known:
        raise UserError(
            f"{where} holds {largest} beside labels up to {others.max()}, as if -1 had been cast to {unsigned}. "
            f"Give -1 for no label. If {largest} is a class, rename it, or give the labels as an array of int64."
        )


def number_classes(names: Sequence[str | None]) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the sorted classes, with numbers in the order of their values, and each name's index among them."""
    named = {name for name in names if name is not None}
    classes = sorted(named, key=lambda name: (int(name) if name.isdecimal() else float("inf"), name))
    label_of = {name: label for label, name in enumerate(classes)}
    labels = [NO_LABEL if name is None else label_of[name] for name in names]
    return without_wordnet_ids(classes), np.array(labels, np.int32)


def without_wordnet_ids(classes: Sequence[str]) -> tuple[str, ...]:
    """Names ImageNet's classes by their index, wherever they come from."""
    is_imagenet = len(classes) == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in classes)
    return numbered(1000) if is_imagenet else tuple(classes)


def spelling_hint(name: str, classes: Iterable[str]) -> str:
    """Returns a sentence to add to a warning, if this new name looks like a mistyped class."""
    similar = difflib.get_close_matches(name, sorted(classes), n=1)
    return f" If it is {similar[0]!r}, spell it so." if similar else ""


def plain(name: str) -> str:
    """Returns a key that is the same for two spellings that a label file may not mix."""
    return _plain_number(unicodedata.normalize("NFKC", name).casefold().rstrip("."))


def doubts(names: Iterable[str | None], typed: bool) -> tuple[str, ...]:
    """Returns warnings of classes that may be none, or may be one. Names that were `typed` by hand may have typos."""
    counts = collections.Counter(filter(None, names))
    found = [
        f"{name!r} is taken for a class. For an image with no label, give a blank or -1."
        for name in counts
        if name.casefold() in _PERHAPS_NO_LABEL or _STAND_IN.fullmatch(name)
    ]
    pairs = dict.fromkeys([*_respellings(counts), *(_typos(counts) if typed else ())])
    found += [
        f"{rare!r} ({counts[rare]:,}) and {usual!r} ({counts[usual]:,}) are taken for two classes. "
        "If they are one, spell it one way."
        for rare, usual in pairs
    ]
    return tuple(found[:_MAX_DOUBTS])


def _respellings(counts: collections.Counter[str]) -> Iterator[tuple[str, str]]:
    """Yields pairs of names that differ only in case, accents, separators or leading zeros."""
    commonest: dict[str, str] = {}
    for name, _ in counts.most_common():
        letters = "".join(c for c in unicodedata.normalize("NFD", plain(name)) if not unicodedata.combining(c))
        key = re.sub(r"(?<=\D)[\s_-]+(?=\D)|^0+(?=\d)", "", letters)
        if commonest.setdefault(key, name) != name:
            yield name, commonest[key]


def _typos(counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Yields names one letter away from a commoner one. Two such names are equal once each loses a letter or none."""
    commonest: dict[str, str] = {}
    for name in sorted(counts, key=counts.__getitem__, reverse=True):
        word = name.casefold()
        keys = {word, *(word[:index] + word[index + 1 :] for index, letter in enumerate(word) if letter.isalpha())}
        for key in sorted(keys) if len(word) >= _SHORTEST_FOR_A_TYPO else [word]:
            usual = commonest.setdefault(key, name)
            if 2 * counts[name] <= counts[usual]:
                yield name, usual


def _plain_number(name: str) -> str:
    """A spreadsheet turns 01 into 1 and 0.50 into 0.5, and pandas turns 1 into 1.0 in a column that has a blank."""
    number = _NUMBER.fullmatch(name)
    if not number:
        return name
    return f"{number['sign'].strip('+')}{number['whole'] or 0}.{number['fraction'] or ''}".rstrip(".")


def _only_value(label: Any, where: str) -> Any:
    """Takes the label out of a tensor, or of a row of a column."""
    if np.isscalar(label) or not (isinstance(label, list) or hasattr(label, "shape")):
        return label
    values = np.ma.asarray(label).ravel().tolist()  # a masked one becomes None
    if len(values) != 1:
        raise UserError(f"{where} must hold one class for each image, not {label}.")
    return values[0]


def _spelling(label: Any, known: Container[str]) -> str:
    """Spells 1.0 as 1, since one NaN turns a column of labels into floats."""
    is_whole = isinstance(label, float | np.floating) and label.is_integer()
    return str(int(label)) if is_whole and str(label) not in known else _as_text(label)


def _as_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
