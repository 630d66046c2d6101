"""Opens the data of a stored run by the rules that it began with, up to commit bc9cc46. Nothing else uses those rules.

They left validation and unlabeled parts unread, let test images into training, and learned classes such as "-1". A run
that was split so must still resume on the same images, or its checkpoints would mean nothing.
"""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coaching_jax.data import folders, labels
from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.formats import Data, image_folders, open_dataset
from coaching_jax.data.location import absolute_location
from coaching_jax.data.parts import TEST, TRAIN, UNLABELED, VALIDATION, DataSet, ReadOptions, standard_part
from coaching_jax.data.roles import Inputs, Roles
from coaching_jax.data.separation import CopyFinder, without_repeated_files
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.shards.collection import Shards
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)


def is_old(record: Mapping[str, Any]) -> bool:
    """Every config.json lists all keys, and this one came with today's rules. A fork inherits the old ones."""
    return "labeled_imbalance" not in record["data"] or record["split"].get("old_rules", False)


def roles_of_run(
    data: Data, settings: DataSettings, options: ReadOptions, record: Mapping[str, Any], today: Callable[[], Roles]
) -> Roles:
    """Returns the roles that `train` gave. `today` gives those of a new run, to compare with."""
    options = _old_options(options, record)
    dataset, train = _open_training(data, options)
    has_arrays = dataset.pools_training_part
    labeled = [train.labeled_rows()]
    pool = _old_pool(settings.unlabeled, options) if settings.unlabeled else []
    only_marks = train.take(np.zeros(0, np.int64))  # labeled files stayed in the pool a second time
    pool = without_repeated_files([*pool, *train.unlabeled_rows()], [only_marks])
    pool += _own(dataset, UNLABELED) if has_arrays else []

    validation = _own(dataset, VALIDATION) if has_arrays and not settings.num_validation else []
    if settings.validation:
        validation = _old_held_out(settings.validation, options, (VALIDATION, TEST, TRAIN))
    test = [] if settings.test else [part for part in _own(dataset, TEST) if part.classes_present()]
    if settings.test not in ("", "none"):
        test = _old_held_out(settings.test, options, (TEST, VALIDATION, TRAIN))
    roles = Roles(labeled, pool, _labeled_rows(validation), _labeled_rows(test))
    _warn_if_different(roles, today)
    return roles


def recorded_counts(settings: DataSettings, record: Mapping[str, Any]) -> dict[str, Any]:
    """Such a run recorded the count of its arrays' validation images, even where it validated on training images."""
    if settings.validation or settings.split_file or settings.num_validation != record["data"]["num_validation"]:
        return {}
    return {"validation": record["split"]["validation"]}


def roles_of_fit(inputs: Inputs, options: ReadOptions, record: Mapping[str, Any], today: Callable[[], Roles]) -> Roles:
    """Returns the roles that `fit` and `distill` gave. `without_leaks` must follow, on their table."""
    options = _old_options(options, record)
    test = [part for data in inputs.test for part in _old_held_out(data, options, (TEST, VALIDATION, TRAIN))]
    pool = [part for data in inputs.unlabeled for part in _old_pool(data, options)]
    given = {part.origin for part in (*test, *pool)}
    learned: list[Collection] = []
    for data in inputs.labeled:
        dataset, train = _open_training(data, options)
        others = {}
        for name in (VALIDATION, UNLABELED) if inputs.test else (VALIDATION, TEST, UNLABELED):
            for part in _own(dataset, name):
                present = part.classes_present()
                is_one_unknown_folder = len(present) == 1 and present[0] not in train.classes
                if part.origin not in given and (name == UNLABELED or not present or is_one_unknown_folder):
                    pool.append(part.without_labels())
                elif part.origin not in given:
                    others[name] = part
        scored = [] if inputs.test else [others.pop(name) for name in (TEST, VALIDATION) if name in others]
        learned += [train, *others.values(), *scored[1:]]
        test += scored[:1]
    pool += [rows for part in learned for rows in part.unlabeled_rows()]
    labeled = _labeled_rows(learned)
    roles = Roles(labeled, without_repeated_files(pool, labeled), test=_labeled_rows(test))
    _warn_if_different(dataclasses.replace(roles, unlabeled=()), lambda: dataclasses.replace(today(), unlabeled=()))
    return roles  # its pool is not compared, since that still holds the test images


def without_leaks(table: ImageTable) -> ImageTable:
    """Such a fit learned from a labeled copy of a test image, and did not score it."""
    for role, other in ((Role.TEST, Role.LABELED), (Role.UNLABELED, Role.TEST)):
        rows = table.rows(role)
        is_shared = CopyFinder(table.take(rows)).also_in(CopyFinder(table.take(table.rows(other))))
        table = table.with_role(rows[is_shared], Role.COPY)
    return table


def _old_options(options: ReadOptions, record: Mapping[str, Any]) -> ReadOptions:
    known_classes = frozenset(record["split"]["classes"])
    return dataclasses.replace(options, known_classes=known_classes, for_old_run=True)


def _open_training(data: Data, options: ReadOptions) -> tuple[DataSet, Collection]:
    """Returns the data set and its training part, with the classes that the run has stored."""
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        root = image_folders.unwrap(Path(absolute_location(os.fspath(data))), needs_two_classes=True)
        names = {folder.name for folder in folders.subfolders(root)}
        if options.known_classes <= names and any(map(standard_part, options.known_classes)):
            return DataSet(str(root), {}), folders.list_class_folders(root, options.known_classes)  # such as `test`
    dataset = open_dataset(data, options)
    train = dataset.training_part().read()
    if isinstance(train, ImageTable) and options.known_classes.isdisjoint(train.classes):
        train = _with_fiftyone_numbers(train)
    return dataset, train


def _with_fiftyone_numbers(train: ImageTable) -> ImageTable:
    """A label such as [0] in FiftyOne's labels.json was read as the class "0"."""
    file = Path(train.origin) if Path(train.origin).is_file() else train.root / "labels.json"
    content = json.loads(file.read_bytes()) if file.suffix == ".json" and file.exists() else None
    declared = content.get("classes") if isinstance(content, dict) else None
    if not declared or not set(train.classes) <= set(declared):
        return train
    names = [None if label == NO_LABEL else str(declared.index(train.classes[label])) for label in train.labels]
    classes, indices = labels.number_classes(names)
    order = list(range(len(train)))
    if not Path(train.origin).is_file():
        order.sort(key=lambda row: (names[row] or "", Path(train.paths[row]).name))
    return dataclasses.replace(train, classes=classes, labels=indices).take(np.array(order))


def _labeled_rows(parts: Sequence[Collection]) -> list[Collection]:
    return [part.labeled_rows() for part in parts]


def _own(dataset: DataSet, name: str) -> list[Collection]:
    part = dataset.find(name)
    return [] if part is None else [part.read()]


def _old_pool(data: Data, options: ReadOptions) -> list[Collection]:
    """Of a data set with parts, the pool was the training part. Only arrays gave their unlabeled part too."""
    dataset = open_dataset(data, dataclasses.replace(options, given_as=UNLABELED))
    parts = _own(dataset, TRAIN)
    if dataset.pools_training_part or not parts:
        parts += _own(dataset, UNLABELED)
    return [part.without_labels() for part in parts]


def _old_held_out(data: Data, options: ReadOptions, wanted: Sequence[str]) -> list[Collection]:
    """Returns the first part that has labels. Shards gave their test part, even to validate on."""
    dataset = open_dataset(data, dataclasses.replace(options, given_as=TEST, expects_parts=False))
    for name in wanted:
        for part in _own(dataset, name):
            if part.classes_present():
                return (_own(dataset, TEST) or [part]) if isinstance(part, Shards) else [part]
    raise UserError(f"No image in {dataset.origin} has a label to be scored against.")


def _warn_if_different(roles: Roles, today: Callable[[], Roles]) -> None:
    def outline(roles: Roles) -> list[object]:
        counts = [sum(map(len, parts)) for parts in roles.by_role().values()]
        return [*counts, *(part.classes_present() for part in roles.labeled), *(p.origin for p in roles.validation)]

    try:
        difference = "" if outline(today()) == outline(roles) else "This release would split its data otherwise."
    except UserError as refusal:
        difference = f"This release would refuse its data: {refusal}"
    if difference:
        logger.warning(
            "Warning: an earlier release started this run, and it keeps the split that it began with, which may be "
            "wrong. %s For the right split, start a new run.",
            difference,
        )
