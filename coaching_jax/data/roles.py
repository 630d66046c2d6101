"""Decides what each part of the data is for, in every command, and keeps training, validation and test apart."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from coaching_jax.data import folders, labels
from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.copies import CopyFinder
from coaching_jax.data.formats import Data, arrays, open_dataset
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, VALIDATION, DataSet, Part, ReadOptions
from coaching_jax.data.table import ImageTable, Mark
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute

logger = logging.getLogger(__name__)

_FEWEST_PLACEHOLDERS = 3  # fewer images may well have one label by chance
_USES = {"labeled": "To learn from", "unlabeled": "For the pool", "validation": "To validate on", "test": "To score"}


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The data that the user gave for each role. A labeled data set may bring parts for the other roles too."""

    labeled: Sequence[Data] = ()
    unlabeled: Sequence[Data] = ()
    validation: Sequence[Data] = ()
    test: Sequence[Data] = ()
    reads_own_test: bool = True


@dataclasses.dataclass(frozen=True)
class Roles:
    """The images for each role. Only those of `unlabeled` lack labels."""

    labeled: Sequence[Collection] = ()
    unlabeled: Sequence[Collection] = ()
    validation: Sequence[Collection] = ()
    test: Sequence[Collection] = ()
    warnings: Sequence[str] = ()

    @property
    def pool_origin(self) -> str:
        return " and ".join(dict.fromkeys(part.origin for part in self.unlabeled))

    def by_role(self) -> dict[str, Sequence[Collection]]:
        return {role: getattr(self, role) for role in _USES}

    def map(self, change: Callable[[Collection], Collection]) -> "Roles":
        changed = {role: [change(part) for part in parts] for role, parts in self.by_role().items()}
        return dataclasses.replace(self, **changed)  # type: ignore[arg-type]

    def log(self) -> None:
        for role, parts in self.by_role().items():
            for part in parts:
                part.log(_USES[role])
        for warning in self.warnings:
            logger.warning("Warning: %s", warning)


def assign_roles(inputs: Inputs, options: ReadOptions, chooses_steps: bool = True) -> Roles:
    """Opens all inputs and gives each of their parts a role. `keep_apart` then removes what two roles share.

    Data that is given for a role takes the place of a data set's own validation or test part. A command that
    `chooses_steps` validates on a validation part. Any other scores it, or learns from it if there is a test set.
    """
    reader = _Reader(options)
    datasets = [reader.open(data, TRAIN) for data in inputs.labeled]
    training = [reader.read(training_part(dataset)) for dataset in datasets]
    classes = [name for train in training for name in train.classes]
    held_out = {
        VALIDATION: [reader.held_out(data, VALIDATION, classes) for data in inputs.validation],
        TEST: [reader.held_out(data, TEST, classes) for data in inputs.test],
    }
    pool = [part for data in inputs.unlabeled for part in reader.pool(data)]

    own_parts = [name for name, given in held_out.items() if not given and (name != TEST or inputs.reads_own_test)]
    labeled = []
    for dataset, train in zip(datasets, training, strict=True):
        refuse_inside_classes(train, [*inputs.unlabeled, *inputs.validation, *inputs.test])
        labeled.append(labeled_rows(train))
        pool += unlabeled_rows(train)
        for name in (*own_parts, UNLABELED):
            part = dataset.find(name)
            is_used = part is not None and part.origin in reader.used
            if part is None or (is_used and name != TEST):  # a test part stays one, whatever else it was given as
                continue
            images = reader.read(part)
            if name != UNLABELED and has_true_labels(images, classes):
                held_out[name].append(labeled_rows(images, "without a label"))
            elif not is_used:
                pool.append(_as_pool(images, name))

    validation, test = held_out[VALIDATION], held_out[TEST]
    for train in training:
        arrays.check_arrays(train, [*pool, *validation, *test])
    if not chooses_steps:
        (labeled if test else test).extend(validation)
        validation = []
    return Roles(labeled, without_repeated_files(pool, labeled), validation, test, reader.warnings())


def keep_apart(roles: Roles, validation_was_given: bool = False) -> Roles:
    """Leaves test images out of all other roles, and validation images out of training. Each is counted as skipped."""
    held_out = [(TEST, CopyFinder(part)) for part in roles.test]

    def without_held_out(part: Collection, role: str) -> Collection:
        finder = CopyFinder(part)
        for other_role, other in held_out:
            is_shared = finder.also_in(other)
            if is_shared.any():
                first = part.name(int(is_shared.argmax()))
                warning = (
                    f"{is_shared.sum():,} {role} images are {other_role} images too, and are left out: {first}, ..."
                )
                part = part.without(is_shared, f"{other_role} and {role}").with_warnings(warning)
                finder = CopyFinder(part)
        return part

    validation = [without_held_out(part, VALIDATION) for part in roles.validation]
    if validation_was_given and not all(map(len, validation)):
        raise UserError(
            f"All images of {validation[0].origin} are test images, and those never choose a step. Give other images "
            "as data.validation. To validate on these and have no test score, set data.test=none."
        )
    validation = [part for part in validation if len(part)]
    held_out += [(VALIDATION, CopyFinder(part)) for part in validation]
    labeled = [without_held_out(part, "labeled") for part in roles.labeled]
    unlabeled = [without_held_out(part, UNLABELED) for part in roles.unlabeled]

    kept_classes = {name for part in labeled for name in part.classes_present()}
    for part in roles.labeled:
        lost = [name for name in part.classes_present() if name not in kept_classes]
        if lost:
            raise UserError(
                f"Every image of the class {lost[0]!r} in {part.origin} is a test or validation image too. "
                "Those are never learned from, so give other images to train on."
            )
    return dataclasses.replace(roles, labeled=labeled, unlabeled=unlabeled, validation=validation)


def with_training_classes(roles: Roles) -> Roles:
    """Gives the validation and test images the classes of the one labeled collection."""
    (train,) = roles.labeled
    if not len(train):
        raise UserError(" ".join([f"No image of {train.origin} has a label.", *train.warnings]))
    validation = [part.with_classes(train.classes) for part in roles.validation]
    test = [part.with_classes(train.classes) for part in roles.test]
    return dataclasses.replace(roles, validation=validation, test=test)


def open_to_score(data: Data, options: ReadOptions) -> Collection:
    """Returns the labeled images that `data` has for a score, as `--test` and `data.test` take them."""
    reader = _Reader(options)
    return reader.held_out(data, TEST, list(options.known_classes)).with_warnings(*reader.warnings())


def open_pool(data: Data) -> Collection:
    """Returns the images of `data` without labels, as `data.unlabeled` takes them. Of two parts, it is the larger."""
    return max(_Reader(ReadOptions()).pool(data), key=len)


def has_true_labels(part: Collection, training_classes: Sequence[str]) -> bool:
    """A competition's test images have no labels, one placeholder for all, or one folder such as `unknown`."""
    present = part.classes_present()
    if len(present) != 1:
        return bool(present)
    return present[0] in training_classes and not _has_one_label_for_all(part)


def labeled_rows(part: Collection, reason_to_skip: str = "") -> Collection:
    """Returns the images that have a label, with only the classes that they have."""
    return part.without(part.labels == NO_LABEL, reason_to_skip).with_classes(part.classes_present())


def unlabeled_rows(part: Collection) -> list[Collection]:
    """Returns a collection of the images that have no label, if there are any."""
    indices = np.flatnonzero(part.labels == NO_LABEL)
    return [part.take(indices).without_labels()] if len(indices) else []


def refuse_inside_classes(train: Collection, others: Sequence[object]) -> None:
    """Refuses a path among `others` that lies in the class folders of `train`, unless in a folder for no label."""
    if not isinstance(train, ImageTable) or train.labeled_by != folders.CLASS_FOLDERS:
        return
    for other in others:
        path = Path(absolute(other)) if isinstance(other, str | os.PathLike) else train.root
        if train.root in path.parents and not path.is_file():
            folder = path.relative_to(train.root).parts[0]
            if not labels.is_no_label(folder) and not folders.is_hidden(folder):
                raise UserError(f"{other} lies inside {train.root}, and would be taken for a class. Keep them apart.")


class _Reader:
    """Opens data sets, and keeps track of which of their parts were used."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._datasets: list[DataSet] = []
        self.used: dict[str, Collection] = {}  # by origin

    def open(self, data: Data, given_as: str) -> DataSet:
        expects_parts = self._options.expects_parts and given_as == TRAIN
        options = dataclasses.replace(self._options, given_as=given_as, expects_parts=expects_parts)
        self._datasets.append(open_dataset(data, options, "data" if given_as == TRAIN else given_as))
        return self._datasets[-1]

    def read(self, part: Part) -> Collection:
        self.used[part.origin] = part.read()
        return self.used[part.origin]

    def pool(self, data: Data) -> list[Collection]:
        """Returns the unlabeled part of a data set, or else its training part. Arrays give both."""
        dataset = self.open(data, UNLABELED)
        parts = [part for part in (dataset.find(TRAIN), dataset.find(UNLABELED)) if part]
        pool = []
        for part in (parts if dataset.pools_training_part else parts[-1:]) or [_only_part(dataset, UNLABELED)]:
            images = part.read()
            if part.origin in self.used and not isinstance(images, ImageTable):  # files are compared by their paths
                images = images.without(np.ones(len(images), bool), "given twice")
            self.used.setdefault(part.origin, images)
            pool.append(images.without_labels())
        return pool

    def held_out(self, data: Data, role: str, training_classes: Sequence[str]) -> Collection:
        """Returns the labeled images of `data` to validate or to score on. A test part is never validated on."""
        dataset = self.open(data, role)
        if role == VALIDATION or len(dataset.parts) == 1 or dataset.chosen.get(role):
            return _as_given(self.read(dataset.find(role) or _only_part(dataset, role)))
        for part in filter(None, map(dataset.find, (TEST, VALIDATION))):
            images = part.read()
            if has_true_labels(images, training_classes or images.classes):
                self.used[part.origin] = images
                return labeled_rows(images, "without a label")
        images = _as_given(self.read(dataset.find(TRAIN) or _only_part(dataset, "labeled test")))
        return images.with_warnings(f"No other part of {dataset.origin} has labels, so its training part is scored.")

    def warnings(self) -> list[str]:
        """Names the parts and the flags that were not used."""
        origins = dict.fromkeys(part.origin for dataset in self._datasets for part in dataset.parts.values())
        found = [f"{origin} is not read. To use it, give it itself." for origin in origins if origin not in self.used]
        if any(self._options.columns) and not any("column" in part.labeled_by for part in self.used.values()):
            found.append("The names of the columns are not used, since no labels were read from a file with columns.")
        return found


def training_part(dataset: DataSet) -> Part:
    part = dataset.find(TRAIN)
    if part is None:
        raise UserError(
            f"No training data in {dataset.origin}, whose parts are: {', '.join(dataset.parts)}. "
            "To train on one of them, give it by its path or as PATH@NAME."
        )
    return part


def _only_part(dataset: DataSet, role: str) -> Part:
    if len(dataset.parts) != 1:
        raise UserError(
            f"{dataset.origin} has no {role} part. Its parts are: {', '.join(dataset.parts)}. "
            "To use one of them so, give it by its path or as PATH@NAME."
        )
    return next(iter(dataset.parts.values()))


def _as_given(part: Collection) -> Collection:
    """Returns the labeled images of a part that the user chose to score on, or refuses it."""
    present = part.classes_present()
    if not present:
        raise UserError(" ".join([f"No image in {part.origin} has a label to be scored against.", *part.warnings]))
    if _has_one_label_for_all(part) and present[0].isdecimal():
        raise UserError(
            f"Every label of {part.origin} is {present[0]!r}, which looks like a placeholder. Give those images as "
            "unlabeled ones. If they are all of that class, give them in a class folder."
        )
    return labeled_rows(part, "without a label")


def _has_one_label_for_all(part: Collection) -> bool:
    counts = part.class_counts()
    return not part.has_checked_labels and np.count_nonzero(counts) == 1 and counts.sum() >= _FEWEST_PLACEHOLDERS


def _as_pool(images: Collection, name: str) -> Collection:
    present = images.classes_present()
    if present and name != UNLABELED:
        images = images.with_warnings(
            f"Every label of {images.origin} is {present[0]!r}, so it is taken for unlabeled."
        )
    return images.without_labels()


def without_repeated_files(pool: Sequence[Collection], labeled: Sequence[Collection]) -> list[Collection]:
    """Returns the pool without files that are labeled, listed before, or marked as none of the classes."""
    if not any(isinstance(part, ImageTable) for part in pool):
        return list(pool)
    tables = [part for part in labeled if isinstance(part, ImageTable)]
    seen = {path for table in tables for path in table.whole_paths()}
    marks = {path: mark for table in tables for path, mark in table.marks.items()}
    kept = []
    for part in pool:
        if isinstance(part, ImageTable):
            paths = part.whole_paths()
            is_repeated = np.array([path in seen for path in paths], bool)
            seen.update(paths)
            part = part.without(is_repeated | dataclasses.replace(part, marks=marks).marked(Mark.NONE_OF_THESE))
        kept.append(part)
    return kept
