"""Opens a run's data from its `data.` keys, and decides whether it lives on the device or is streamed to it."""

import dataclasses
import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from coaching_jax.data import folders, formats, migration
from coaching_jax.data.collection import Arrays, Collection, measured_depth
from coaching_jax.data.depth import Depth
from coaching_jax.data.formats import Data, arrays, digits, hugging_face, image_folders, tfds, webdataset
from coaching_jax.data.in_memory import ResidentSource
from coaching_jax.data.location import TFDS_PREFIX, Location, absolute_location, split_part
from coaching_jax.data.parts import MAX_ARRAY_BYTES, TEST, TRAIN, VALIDATION, ReadOptions
from coaching_jax.data.placeholders import has_true_labels
from coaching_jax.data.roles import NOT_SCORED, Inputs, Roles, assign_roles, open_to_score
from coaching_jax.data.scales import with_levels
from coaching_jax.data.separation import keep_apart
from coaching_jax.data.settings import GIVEN_IN_PYTHON, GIVEN_TO_FIT, Columns, DataSettings
from coaching_jax.data.source import Source
from coaching_jax.data.split_file import choose_split
from coaching_jax.data.streamed import StreamedSource
from coaching_jax.support import import_paths
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

Record = Mapping[str, Any]  # the config.json of a run that has started
# Work that needs only the data's shapes. It is given a blank source, and its context lasts while images are decoded.
WhileDecoding = Callable[[Source], AbstractContextManager[None]]


def open_source(
    settings: DataSettings,
    inception: bool = False,
    given: Data | None = None,
    record: Record | None = None,
    while_decoding: WhileDecoding | None = None,
) -> Source:
    """Returns the data to train on. `given` is data that was passed in Python, in place of `data.path`."""
    roles = open_roles(settings, given, record, inception)
    roles.log()
    (train,) = roles.labeled
    depth = Depth.of_stored(record["split"].get("depth")) if record else measured_depth([train, *roles.unlabeled])
    roles = dataclasses.replace(roles, labeled=[dataclasses.replace(train, depth=depth)])
    source = source_of(roles, settings, inception, while_decoding)
    if record and migration.is_old(record):
        counts = migration.recorded_counts(settings, record)
        source.summary = dataclasses.replace(source.summary, old_rules=True, **counts)

    if roles.validation and settings.num_validation:
        logger.info("data.num_validation is not used: no training image is set aside.")
    unused_labels = len(train) - source.summary.labeled - (0 if roles.validation else source.summary.validation)
    if unused_labels and settings.num_labeled != "all" and any(part.origin == train.origin for part in roles.unlabeled):
        logger.warning(
            "data.num_labeled=%s leaves %d labels unused. `all` uses them.", settings.num_labeled, unused_labels
        )
    return source


def open_roles(
    settings: DataSettings, given: Data | None = None, record: Record | None = None, inception: bool = False
) -> Roles:
    """Returns a run's images by role, with one labeled collection that is still to be split."""
    data = _training_data(settings) if given is None else given
    by_todays_rules = functools.partial(_roles_of_new_run, data, settings, inception)
    if record and migration.is_old(record):
        roles = migration.roles_of_run(data, settings, _options(settings), record, by_todays_rules)
    else:
        roles = by_todays_rules()
    roles = roles.with_training_classes()
    return dataclasses.replace(roles, labeled=[with_levels(roles.labeled[0], roles.unlabeled)])


def source_of(
    roles: Roles, settings: DataSettings, inception: bool, while_decoding: WhileDecoding | None = None
) -> Source:
    reason = _reason_to_stream(roles, settings, inception, has_floats=roles.labeled[0].levels is not None)
    _refuse_to_stream_arrays(roles, reason)
    if reason:
        return StreamedSource(roles, settings, inception)
    is_decoded = all(isinstance(part, Arrays) for part in (*roles.labeled, *roles.unlabeled))
    if is_decoded or while_decoding is None:
        return ResidentSource.of(roles, settings)
    with while_decoding(ResidentSource.blank(roles, settings)):
        return ResidentSource.of(roles, settings)


def open_test(settings: DataSettings, classes: tuple[str, ...], record: Record | None = None) -> Collection | None:
    """Returns the test images of a run that learned these `classes`, without reading its other parts."""
    if settings.test == "none":
        return None
    options = dataclasses.replace(_options(settings), known_classes=frozenset(classes))
    if record and migration.is_old(record):
        return next(iter(open_roles(settings, record=record).test), None)
    if settings.test:
        return open_to_score(settings.test, options)
    part = formats.open_dataset(_training_data(settings), options).find(TEST)
    test = None if part is None else part.read()
    return test.labeled_rows(NOT_SCORED) if test and has_true_labels(test, classes) else None


def has_validation(settings: DataSettings) -> bool:
    """Returns whether a run with these settings would have validation images."""
    if settings.split_file:
        roles = open_roles(settings)
        return bool(roles.validation) or len(choose_split(roles, settings).validation) > 0
    if settings.validation or settings.num_validation:
        return True
    part = formats.open_dataset(_training_data(settings), _options(settings)).find(VALIDATION)
    return part is not None and len(part.read().classes_present()) > 1


def _roles_of_new_run(data: Data, settings: DataSettings, inception: bool) -> Roles:
    inputs = Inputs(
        labeled=[data],
        unlabeled=[settings.unlabeled] if settings.unlabeled else [],
        validation=[settings.validation] if settings.validation else [],
        test=[settings.test] if settings.test not in ("", "none") else [],
        scores_test=settings.test != "none",
    )
    assigned = assign_roles(inputs, _options(settings))
    # The limit is checked before any pixels load, so every type but uint8 is counted as the floats that it may become.
    (train,) = assigned.labeled
    may_have_floats = isinstance(train, Arrays) and train.array.dtype != "uint8"
    _refuse_to_stream_arrays(assigned, _reason_to_stream(assigned, settings, inception, may_have_floats))
    assigned.check_scales()
    roles = keep_apart(assigned)
    if not inputs.scores_test:  # its images stay out all the same, so that the run can be scored on them later
        validation = assigned.validation if settings.validation else roles.validation  # the user may choose those
        roles = dataclasses.replace(roles, test=(), validation=validation)
    if settings.validation and not roles.validation:
        raise UserError(
            f"All images of {assigned.validation[0].origin} are test images, and those never choose a step. Give other "
            "images as data.validation. To validate on these and have no test score, set data.test=none."
        )
    if (settings.unlabeled_imbalance or settings.num_unlabeled != "all") and any(map(len, roles.unlabeled)):
        raise UserError(
            "data.unlabeled_imbalance and data.num_unlabeled choose among training images, whose classes are "
            f"known. They cannot shape a pool that has the unlabeled images of {roles.pool_origin}."
        )
    return roles


def _reason_to_stream(roles: Roles, settings: DataSettings, inception: bool, has_floats: bool) -> str:
    """Returns why the training images cannot live on the device, or a blank if they can."""
    if inception:
        return "augment.crop=inception crops each image from its original"
    (train,) = roles.labeled
    count = len(train) + sum(map(len, roles.unlabeled))
    size = count * settings.image_size**2 * train.channels * (4 if has_floats else 1)
    if size <= MAX_ARRAY_BYTES:
        return ""
    return (
        f"At data.image_size={settings.image_size}, the images take {size / 2**30:.1f} GiB "
        f"in {'float32' if has_floats else 'uint8'}, and the device holds 2 at most"
    )


def _refuse_to_stream_arrays(roles: Roles, reason: str) -> None:
    for part in (*roles.labeled, *roles.unlabeled):
        if reason and isinstance(part, Arrays):
            raise UserError(
                f"{reason}. But {part.origin} cannot be streamed: only image files, shards and Parquet can."
            )


def _options(settings: DataSettings) -> ReadOptions:
    return ReadOptions(Columns(settings.path_column, settings.label_column), settings.num_classes, expects_parts=True)


def _training_data(settings: DataSettings) -> Data:
    """Returns what `data.name` and `data.path` stand for together."""
    if settings.name == GIVEN_TO_FIT:
        raise UserError("This config is a fit's, and only `coaching fit` can read its images.")
    if import_paths.is_import_path(settings.name):
        return _call_source(settings.name, settings.path)
    if settings.path:
        return _inside_data_directory(settings)
    if settings.name == GIVEN_IN_PYTHON:
        raise UserError(
            "This run's images were given in Python, and it keeps no copy. Pass them to coaching_jax.train as `data`, "
            "or save them with numpy.savez and set data.path."
        )
    return digits.read() if settings.name == "digits" else TFDS_PREFIX + settings.name


def _call_source(name: str, path: str) -> Data:
    """Calls the user's own function. If it takes an argument, that is `data.path`."""
    function, arguments = import_paths.resolve(name)
    if not callable(function):
        raise UserError(f"data.name={name} must be a function, and is a {type(function).__name__}.")
    positional = [path] if path else []
    try:
        inspect.signature(function).bind(*positional, **arguments)
    except TypeError as error:
        raise UserError(f"data.name={name} is called with data.path if that is set, else without: {error}.") from None
    return function(*positional, **arguments)


def _inside_data_directory(settings: DataSettings) -> str:
    """Returns `data.path`, or the folder inside it that is named after the data set, as in TFDS's data directory."""
    path = absolute_location(settings.path)
    if path.startswith(TFDS_PREFIX) or split_part(path)[1] or arrays.matches(Location(path)):
        return path
    location = Location(path)
    name, _, part = settings.name.partition("@")
    folder = re.split("[/:]", name)[0]  # without TFDS's config and version
    if folder in location.names and not _is_a_dataset(location, ignored=(hugging_face, webdataset)):
        inner = location.join(folder)
        found = inner if _is_a_dataset(Location(inner)) else tfds.prepare(name, path)
        return f"{found}@{part}" if part else found
    if formats.detect(location) is image_folders and not folders.has_images(location.path):
        raise UserError(
            f"No training data in {path}. It should hold train/CLASS folders, shards, Parquet files, IDX files, or the "
            "binary version of CIFAR, STL-10 or SVHN. CIFAR's python version is not read."
        )
    return path


def _is_a_dataset(location: Location, ignored: tuple[ModuleType, ...] = ()) -> bool:
    """Any folder may be class folders, so a folder of image files counts only if it has `train`."""
    readers = [reader for reader in formats.FORMATS if reader not in (image_folders, *ignored)]
    return TRAIN in location.names or any(reader.matches(location) for reader in readers)
