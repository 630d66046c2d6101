"""What a reader in `formats/` is told, and what it gives: the named parts of a data set."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from coaching_jax.data.collection import Collection
from coaching_jax.data.settings import Columns, DataSettings
from coaching_jax.support.errors import UserError, unknown

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
UNLABELED = "unlabeled"
MAX_ARRAY_BYTES = 2**31 - 1  # of a file that is loaded whole, and of the images that live on a device

# Hugging Face's words for the parts, which cover the other tools' too.
PART_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
UNLABELED_WORDS = frozenset({"unlabeled", "unlabelled"})


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    columns: Columns = Columns()  # noqa: RUF009
    num_classes: int = DataSettings.num_classes  # for shards that do not record their classes
    given_as: str = TRAIN  # the part that the user gave this data for
    expects_parts: bool = False  # whether a folder `train` with classes is a part, whatever stands beside it
    known_classes: frozenset[str] = frozenset()  # a stored model's, which are classes whatever they look like
    for_old_run: bool = False  # see migration.py: no column gives parts, and doubtful layouts and arrays pass

    def check_size(self, size: int, origin: object) -> None:
        """Refuses arrays that would be too large in memory. A reader takes `size` from a header."""
        if size > MAX_ARRAY_BYTES and not self.for_old_run:
            raise UserError(
                f"{origin} unpacks to {size / 2**30:.1f} GiB, and arrays are limited to 2 GiB. "
                "Larger data is streamed from image files, shards or Parquet."
            )


class Part(NamedTuple):
    """One part of a data set. It is read only if it is used."""

    origin: str  # where it is. Two parts with one origin are the same images
    reader: Callable[[], Collection]

    def read(self) -> Collection:
        return dataclasses.replace(self.reader(), origin=self.origin)


@dataclasses.dataclass(frozen=True)
class DataSet:
    """Parts by the names that their format gives them, such as `seg_test` or `extra`."""

    origin: str
    parts: Mapping[str, Part]
    chosen: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # overrides what the names say
    pools_training_part: bool = False  # whether, as a pool, it gives its training images beside its unlabeled ones

    @classmethod
    def of(cls, origin: object, readers: Mapping[str, Callable[[], Collection]]) -> Self:
        """Makes a data set from a function for each part. A user can name such a part as ORIGIN@NAME."""
        parts = {}
        for name, reader in readers.items():
            is_plain = name == TRAIN or len(readers) == 1
            parts[name] = Part(str(origin) if is_plain else f"{origin}@{name}", functools.cache(reader))
        return cls(str(origin), parts)

    def find(self, standard: str) -> Part | None:
        """Returns the part that serves as TRAIN, VALIDATION, TEST or UNLABELED, if there is one."""
        name = self.chosen[standard] if standard in self.chosen else find_name(self.parts, standard, self.origin)
        return None if name is None else self.parts[name]

    def training_part(self) -> Part:
        part = self.find(TRAIN)
        if part is None:
            raise UserError(f"No training data in {self.origin}. {self._advice()}")
        return part

    def only_part(self, role: str) -> Part:
        """Returns the data set's one part, whatever it is called, for a `role` that no part is named after."""
        if len(self.parts) != 1:
            raise UserError(f"{self.origin} has no {role} part. {self._advice()}")
        return next(iter(self.parts.values()))

    def with_part_as(self, name: str, standard: str) -> Self:
        """Returns the data set in which the user has chosen the part `name`, which then serves as nothing else."""
        if name not in self.parts:
            raise unknown(f"part of {self.origin}", name, self.parts)
        chosen = {other: None if taken == name else taken for other, taken in self.chosen.items()}
        if standard_part(name):
            chosen.setdefault(str(standard_part(name)), None)
        return dataclasses.replace(self, chosen=chosen | {standard: name})

    def with_validation_as_test(self, options: ReadOptions, is_imagenet: bool = False) -> Self:
        """Follows ImageNet, whose test labels are secret: without test labels, the validation part is the test set."""
        validation = find_name(self.parts, VALIDATION, self.origin)
        if validation is None or options.given_as in (VALIDATION, UNLABELED):
            return self
        chosen = {TEST: validation, VALIDATION: None}
        if TEST in self.parts and not is_imagenet:  # published results on ImageNet do not learn from its test images
            if self.parts[TEST].read().classes_present():
                return self
            chosen[UNLABELED] = find_name(self.parts, UNLABELED, self.origin) or TEST
        return dataclasses.replace(self, chosen=chosen)

    def _advice(self) -> str:
        return f"Its parts are: {', '.join(self.parts)}. To use one of them so, give it by its path or as PATH@NAME."


def standard_part(name: str) -> str | None:
    """Returns the part that a name such as `Training`, `seg_test`, `trainLabels` or `unlabelled` stands for."""
    words = re.split(r"[\W_\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if UNLABELED_WORDS.intersection(words):
        return UNLABELED
    parts = {PART_OF_WORD.get(word.removesuffix("set")) for word in words} - {None}
    if not parts and ("labeled" in words or "labelled" in words):
        return TRAIN
    return parts.pop() if len(parts) == 1 else None


def find_name(names: Iterable[str], standard: str, origin: object) -> str | None:
    """Returns the name that stands for a part. `train` comes before `training`, and that before `train_masks`."""
    candidates = [name for name in names if standard_part(name) == standard]
    candidates = [name for name in candidates if name.lower() in (*PART_OF_WORD, *UNLABELED_WORDS)] or candidates
    candidates = [name for name in candidates if name == standard] or candidates
    if len(candidates) > 1:
        raise UserError(
            f"Both {candidates[0]} and {candidates[1]} may be the {standard} part of {origin}. Give the right one by "
            "its path or as PATH@NAME: with --labeled or --test, or as data.path, data.validation or data.test."
        )
    return candidates[0] if candidates else None
