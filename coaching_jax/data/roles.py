"""Decides what each part of the data is for, in every command. `separation.py` then removes what two roles share."""

import dataclasses
import logging
from collections.abc import Callable, Container, Sequence

import numpy as np

from coaching_jax.data import folders
from coaching_jax.data.collection import Collection
from coaching_jax.data.formats import Data, open_dataset
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, VALIDATION, DataSet, Part, ReadOptions
from coaching_jax.data.placeholders import has_true_labels, refuse_placeholders, without_placeholders
from coaching_jax.data.scales import check_scales
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

NOT_SCORED = "without a label"  # why an image of a validation or test part is skipped
_USES = {"labeled": "To learn from", "unlabeled": "For the pool", "validation": "To validate on", "test": "To score"}


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The data that the user gave for each role. A labeled data set may bring parts for the other roles too."""

    labeled: Sequence[Data] = ()
    unlabeled: Sequence[Data] = ()
    validation: Sequence[Data] = ()
    test: Sequence[Data] = ()
    scores_test: bool = True  # if not, a data set's test part may be given for another role, or be unreadable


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

    def with_training_classes(self) -> "Roles":
        """Gives the validation and test images the classes of the one labeled collection."""
        (train,) = self.labeled
        refuse_no_labels(train)
        validation = [part.with_classes(train.classes) for part in self.validation]
        test = [part.with_classes(train.classes) for part in self.test]
        return dataclasses.replace(self, validation=validation, test=test)

    def check_scales(self) -> None:
        for train in self.labeled:
            check_scales(train, [*self.unlabeled, *self.validation, *self.test])

    def log(self) -> None:
        for role, parts in self.by_role().items():
            for part in parts:
                part.log(_USES[role])
        for warning in self.warnings:
            logger.warning("Warning: %s", warning)


def assign_roles(inputs: Inputs, options: ReadOptions, chooses_steps: bool = True) -> Roles:
    """Opens all inputs and gives each of their parts a role. It loads no pixels.

    Data that is given for a role takes the place of a data set's own validation or test part. A command that
    `chooses_steps` validates on a validation part. Any other scores it, or learns from it if there is a test set.
    """
    reader = _Reader(options)
    datasets = [reader.open(data, TRAIN) for data in inputs.labeled]
    training = [reader.read(dataset.training_part()) for dataset in datasets]
    classes = {name for train in training for name in train.classes}
    validation = [reader.given_to_validate(data) for data in inputs.validation]
    test = [reader.given_to_score(data, classes) for data in inputs.test]
    pool = [part for data in inputs.unlabeled for part in reader.given_as_pool(data)]

    for dataset, train in zip(datasets, training, strict=True):
        folders.refuse_inside_classes(train, [*inputs.unlabeled, *inputs.validation, *inputs.test])
        pool += train.unlabeled_rows()
        if not inputs.validation:
            scored, pooled = _scored_or_pooled(reader.unused(dataset, VALIDATION), classes)
            validation += scored
            pool += pooled
        if not inputs.test:
            scored, pooled = _scored_or_pooled(reader.own_test(dataset, classes, inputs.scores_test), classes)
            test += scored
            pool += pooled
        pool += [part.without_labels() for part in reader.unused(dataset, UNLABELED)]

    labeled = [train.labeled_rows() for train in training]
    if chooses_steps:
        return Roles(labeled, pool, validation, test, reader.warnings())
    if test:
        return Roles(labeled + validation, pool, test=test, warnings=reader.warnings())
    return Roles(labeled, pool, test=validation, warnings=reader.warnings())


def open_to_score(data: Data, options: ReadOptions) -> Collection:
    """Returns the labeled images that `data` has for a score, as `--test` and `data.test` take them."""
    reader = _Reader(options)
    return reader.given_to_score(data, options.known_classes).with_warnings(*reader.warnings())


def open_pool(data: Data) -> Collection:
    """Returns the images of `data` without labels, as `data.unlabeled` takes them. Of two parts, it is the larger."""
    return max(_Reader(ReadOptions()).given_as_pool(data), key=len)


def refuse_no_labels(labeled: Collection) -> None:
    if not len(labeled):
        raise UserError(" ".join([f"No image of {labeled.origin} has a label.", *labeled.warnings]))


def _scored_or_pooled(
    parts: Sequence[Collection], training_classes: Container[str]
) -> tuple[list[Collection], list[Collection]]:
    """Divides validation or test parts into those that can be scored, and those that join the pool."""
    scored = [part.labeled_rows(NOT_SCORED) for part in parts if has_true_labels(part, training_classes)]
    pooled = [without_placeholders(part) for part in parts if not has_true_labels(part, training_classes)]
    return scored, pooled


class _Reader:
    """Chooses the parts of data sets for each role, and keeps track of which were used."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._datasets: list[DataSet] = []
        self._used: dict[str, Collection] = {}  # by origin

    def open(self, data: Data, given_as: str) -> DataSet:
        expects_parts = self._options.expects_parts and given_as == TRAIN
        options = dataclasses.replace(self._options, given_as=given_as, expects_parts=expects_parts)
        self._datasets.append(open_dataset(data, options, "data" if given_as == TRAIN else given_as))
        return self._datasets[-1]

    def read(self, part: Part) -> Collection:
        self._used[part.origin] = part.read()
        return self._used[part.origin]

    def given_to_validate(self, data: Data) -> Collection:
        """Returns the validation part of `data`, or its only one. It never picks a test part among several."""
        dataset = self.open(data, VALIDATION)
        return self._read_labeled(dataset.find(VALIDATION) or dataset.only_part(VALIDATION))

    def given_to_score(self, data: Data, training_classes: Container[str]) -> Collection:
        """Returns the first of the test, validation and training parts of `data` that has labels."""
        dataset = self.open(data, TEST)
        if len(dataset.parts) == 1 or dataset.chosen.get(TEST):
            return self._read_labeled(dataset.find(TEST) or dataset.only_part(TEST))
        for part in filter(None, map(dataset.find, (TEST, VALIDATION))):
            images = part.read()
            if has_true_labels(images, training_classes or images.classes):
                self._used[part.origin] = images
                return images.labeled_rows(NOT_SCORED)
        images = self._read_labeled(dataset.find(TRAIN) or dataset.only_part("labeled test"))
        return images.with_warnings(f"No other part of {dataset.origin} has labels, so its training part is scored.")

    def given_as_pool(self, data: Data) -> list[Collection]:
        """Returns the unlabeled part of `data`, or else its training part. Arrays give both."""
        dataset = self.open(data, UNLABELED)
        parts = [part for part in (dataset.find(TRAIN), dataset.find(UNLABELED)) if part]
        pool = []
        for part in (parts if dataset.pools_training_part else parts[-1:]) or [dataset.only_part(UNLABELED)]:
            images = part.read()
            if part.origin in self._used and not isinstance(images, ImageTable):  # files are compared by their paths
                images = images.without(np.ones(len(images), bool), "given twice")
            self._used.setdefault(part.origin, images)
            pool.append(images.without_labels())
        return pool

    def unused(self, dataset: DataSet, standard: str) -> list[Collection]:
        """Returns a data set's own part of this kind, unless it has none or the user gave that for another role."""
        part = dataset.find(standard)
        return [self.read(part)] if part and part.origin not in self._used else []

    def own_test(self, dataset: DataSet, training_classes: Container[str], is_scored: bool) -> list[Collection]:
        """Returns a data set's test part. If it is scored, it stays one whatever else the user gave it as."""
        if not is_scored:
            try:
                return self.unused(dataset, TEST)
            except UserError:  # it cannot be scored later either, and `warnings` names it
                return []
        part = dataset.find(TEST)
        if part and part.origin in self._used:
            images = part.read()
            return [images] if has_true_labels(images, training_classes) else []
        return self.unused(dataset, TEST)

    def warnings(self) -> list[str]:
        """Names the parts and the flags that were not used."""
        unused = dict.fromkeys(
            f"{part.origin}@{name}" if part.origin == dataset.origin else part.origin
            for dataset in self._datasets
            for name, part in dataset.parts.items()
            if part.origin not in self._used
        )
        found = [f"{part} is not read. To use it, give it itself." for part in unused]
        if any(self._options.columns) and not any("column" in part.labeled_by for part in self._used.values()):
            found.append("The names of the columns are not used, since no labels were read from a file with columns.")
        return found

    def _read_labeled(self, part: Part) -> Collection:
        images = self.read(part)
        refuse_placeholders(images)
        return images.labeled_rows(NOT_SCORED)
