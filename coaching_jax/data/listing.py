"""Lists the images of `fit`, `distill` and `suggest` as one table: labeled rows, test rows, then unlabeled rows.

This decodes no image and imports no JAX, so that most mistakes are refused at once.
"""

import dataclasses
import logging
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from coaching_jax.data import folders, labels, manifest, migration
from coaching_jax.data.collection import Collection
from coaching_jax.data.formats import Data, arrays, hugging_face, open_dataset
from coaching_jax.data.location import TFDS_PREFIX, absolute_location, split_part
from coaching_jax.data.parts import TRAIN, UNLABELED, ReadOptions
from coaching_jax.data.roles import Inputs, Roles, assign_roles, refuse_no_labels
from coaching_jax.data.separation import keep_apart, keep_apart_as_tables
from coaching_jax.data.settings import Columns
from coaching_jax.data.splits import refuse_one_class
from coaching_jax.data.table import USED, ImageTable, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_json
from coaching_jax.support.paths import PathLike, absolute, is_remote

logger = logging.getLogger(__name__)

_FLAGS = ("labeled", "unlabeled", "test")


class Locations(tuple[str, ...]):
    """The values of a flag that may be repeated. A plain list of paths would stand for single image files."""


@dataclasses.dataclass(frozen=True)
class Images:
    """What `--labeled`, `--unlabeled` and `--test` name, or the arguments of those names in Python."""

    labeled: Data | None = None
    unlabeled: Data | None = None
    test: Data | None = None
    columns: Columns = Columns()  # noqa: RUF009

    def locations(self, flag: str) -> list[str]:
        """Returns the absolute paths that were given for a flag. Data that was given in Python has none."""
        return [absolute_location(os.fspath(data)) for data in _each(getattr(self, flag)) if _is_path(data)]

    def location(self, flag: str) -> str:
        """Returns the first of `locations`, or a blank."""
        return next(iter(self.locations(flag)), "")

    def to_record(self) -> dict[str, Any]:
        """Returns what a fit's config.json keeps under `fit`, beside `data.unlabeled` and `data.test`."""
        repeated = {flag: self.locations(flag) for flag in _FLAGS if len(self.locations(flag)) > 1}
        return {"labeled": self.location("labeled")} | repeated


def list_table(
    images: Images,
    workdir: PathLike | None = None,
    named_classes: Sequence[str] = (),
    needs_two_classes: bool = False,
    quietly: bool = False,
) -> ImageTable:
    """Returns the table, and logs what it read. Its classes are those of the labels, and the `named_classes`."""
    if workdir is not None and not str(workdir):
        raise UserError("--workdir must be a path, not ''.")
    record = fit_record(workdir) if workdir is not None else None
    old_record = record if record and migration.is_old(record) else None
    known_classes = old_record["split"]["classes"] if old_record else ()
    inputs = _inputs(images, known_classes)
    options = ReadOptions(images.columns)

    def by_todays_rules() -> Roles:
        return keep_apart_as_tables(assign_roles(inputs, options, chooses_steps=False))

    roles = migration.roles_of_fit(inputs, options, old_record, by_todays_rules) if old_record else by_todays_rules()
    for part in roles.labeled:
        folders.refuse_inside_classes(part, [workdir])
        if needs_two_classes:
            refuse_no_labels(part)
    if not quietly:
        roles.log()

    names = in_one_spelling(roles.labeled, named_classes)
    if not needs_two_classes:  # a teacher may know classes that only the test images have
        names += [name for part in roles.test for name in part.classes]
    classes, _ = labels.number_classes(names)
    if needs_two_classes and len(classes) < 2 and roles.labeled:
        refuse_one_class(roles.labeled[0])
    table = joined(roles, classes)
    return migration.without_leaks(table) if old_record else table


def roles_of(images: Images, known_classes: Sequence[str]) -> Roles:
    """Returns the images by role, with any copies among them. `known_classes` are classes whatever they look like."""
    options = ReadOptions(images.columns, known_classes=frozenset(known_classes))
    return assign_roles(_inputs(images, known_classes), options, chooses_steps=False)


def list_own_images(fit: str) -> ImageTable:
    """Returns the table that the fit in this directory was made from."""
    images = with_own_images(Images(), fit)
    if images.labeled is None and images.unlabeled is None:
        raise UserError(f"{fit} was made from images that were given in Python.")
    return list_table(images, fit, quietly=True)


def without_held_out_rows(pool: ImageTable, label_file: PathLike, columns: Columns) -> ImageTable:
    """Returns the images that the labeling page may show: none that its file puts into a part other than training."""
    parts = open_dataset(label_file, ReadOptions(columns)).parts
    held_out = [part.read() for name, part in parts.items() if name not in (TRAIN, UNLABELED)]
    (kept,) = keep_apart(Roles(unlabeled=[pool], test=held_out)).unlabeled
    if not len(kept):
        raise UserError(f"{label_file} holds every image of {pool.origin} out of training, so none is left to label.")
    return ImageTable.of_collection(kept)


def with_own_images(images: Images, model: str) -> Images:
    """Fills in each flag that `images` leaves out with the model's own, if that is a fit of files."""
    record = None if model.startswith("hf:") else fit_record(model)
    if record is None:
        return images
    if "parent" in record["fit"]:
        return _with_listed_images(images, absolute(model), stored_columns(record))
    left_out = [flag for flag in _FLAGS if getattr(images, flag) is None]
    own: dict[str, Any] = {flag: stored_locations(record, flag) for flag in left_out if stored_locations(record, flag)}
    for flag, locations in own.items():
        for location in locations:
            if is_gone(location):
                raise UserError(f"{model} was made with --{flag}={location}, which is gone. Say where it is now.")
    if not any(images.columns) and own.keys() & {"labeled", "test"}:
        own["columns"] = stored_columns(record)
    images = dataclasses.replace(images, **own)

    # A student has no path for the images that it took from its teacher's list.
    teacher = fit_record(record["fit"]["teacher"]) if "teacher" in record["fit"] else None
    return with_own_images(images, record["fit"]["teacher"]) if teacher and "parent" in teacher["fit"] else images


def fit_record(directory: PathLike) -> dict[str, Any] | None:
    """Returns the config.json of the fit in `directory`, if it holds one."""
    file = epath.Path(absolute(directory)) / "config.json"
    record = read_json(file) if file.parent.is_dir() and file.exists() else {}
    return record if "fit" in record else None


def stored_locations(record: dict[str, Any], flag: str) -> Locations:
    """Returns the paths that a fit was given for a flag."""
    stored = record["fit"].get(flag) or record["data"].get(flag)
    if stored in (None, "", "none"):
        return Locations()
    return Locations([stored] if isinstance(stored, str) else stored)


def stored_columns(record: dict[str, Any]) -> Columns:
    return Columns(record["data"].get("path_column", ""), record["data"].get("label_column", ""))


def is_gone(location: str) -> bool:
    return not location.startswith(TFDS_PREFIX) and not Path(split_part(location)[0]).exists()


def _with_listed_images(images: Images, fit: str, columns: Columns) -> Images:
    """The flags of a fit with --from name only the images that it added. Its manifest has them all."""
    listed = manifest.Manifest.read(fit)
    if listed is None:
        raise UserError(f"{fit} has no {manifest.FILE}, so it cannot find its images.")
    roles = [role for role in USED if getattr(images, role) is None]
    listed = dataclasses.replace(listed, entries=[entry for entry in listed.entries if entry.role in roles])
    found, lost = listed.locate(columns)
    listed.check_lost(lost, roles, "Say where they are now.")
    tables = {role.value: manifest.table_of(f"the {role} images of {fit}", found, role) for role in roles}
    own: dict[str, Any] = {flag: table for flag, table in tables.items() if len(table)}
    return dataclasses.replace(images, **own)


def _each(given: Data | None) -> Sequence[Data]:
    if given is None:
        return ()
    return given if isinstance(given, Locations) else (given,)


def _inputs(images: Images, known_classes: Container[str]) -> Inputs:
    labeled, unlabeled, test = (_as_inputs(getattr(images, flag), flag, known_classes) for flag in _FLAGS)
    return Inputs(labeled, unlabeled, test=test)


def _as_inputs(given: Data | None, flag: str, known_classes: Container[str]) -> list[Data]:
    """Checks a flag's paths, and reads a list of images or a pair of lists, whose images may have many sizes."""
    inputs = []
    for data in _each(given):
        if _is_path(data) and (not str(data) or is_remote(data)):
            raise UserError(f"--{flag} must be a local path, not {str(data)!r}.")
        if _is_path(data) or isinstance(data, dict | Collection) or hugging_face.is_dataset(data):
            inputs.append(data)
        elif flag == "unlabeled":
            inputs.append(arrays.read_list(data, None, flag, known_classes))
        elif len(data) != 2 or _is_path(data[0]) or not len(data[0]) or len(data[0]) != len(data[1]):
            raise UserError(f"`{flag}` must be a path, or a pair of images and as many labels.")
        else:
            inputs.append(arrays.read_list(data[0], data[1], flag, known_classes))
    return inputs


def in_one_spelling(
    labeled: Sequence[Collection], named_classes: Sequence[str], earlier_classes: Sequence[str] = ()
) -> list[str]:
    """Returns the earlier classes, then those of the labels and the named ones. Each has been checked on its own."""
    sources = [(part.origin, part.classes) for part in labeled] + [("--classes", tuple(named_classes))]
    names = list(earlier_classes)
    for origin, classes in sources:
        known = {labels.plain(name): name for name in names}
        new = [name for name in classes if name not in names]
        for name in new if names else ():
            if labels.plain(name) in known:
                raise UserError(f"Is {name!r} of {origin} the class {known[labels.plain(name)]!r}? Spell it one way.")
            hint = labels.spelling_hint(name, names)
            logger.warning("Warning: %r of %s is taken for a new class.%s", name, origin, hint)
        names += new
    return names


def joined(roles: Roles, classes: tuple[str, ...]) -> ImageTable:
    """Returns one table of all roles, whose labels index `classes`."""
    labeled = [ImageTable.of_collection(part).with_classes(classes) for part in roles.labeled]
    test = [ImageTable.of_collection(part).with_classes(classes) for part in roles.test]
    test = [table.with_role(np.arange(len(table)), Role.TEST) for table in test]
    pool = [ImageTable.of_collection(part) for part in roles.unlabeled]
    others = [dataclasses.replace(table, marks={}) for table in (*test, *pool)]  # only the labels' marks count
    return dataclasses.replace(ImageTable.joined("this fit", [*labeled, *others]), classes=classes)


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)
