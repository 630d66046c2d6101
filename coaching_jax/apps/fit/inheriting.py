"""Joins the images of an earlier fit with those that are given. Images are matched by their bytes."""

import collections
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from coaching_jax.apps.fit import corrections
from coaching_jax.apps.fit.parent import Parent
from coaching_jax.data import folders, labels, listing, manifest
from coaching_jax.data.collection import Collection
from coaching_jax.data.listing import Images
from coaching_jax.data.manifest import Entry, LabelHistory
from coaching_jax.data.roles import Roles, refuse_no_labels
from coaching_jax.data.separation import keep_apart
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import NoLabels
from coaching_jax.data.table import USED, ImageTable, Mark, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike, past_links

logger = logging.getLogger(__name__)

_MAX_CHANGES_LOGGED = 20

NewerLabels = Mapping[tuple[Role, str], Entry]  # the labels that are given, by their role and their image's digest


class Changes(NamedTuple):
    """How a fit's images differ from its parent's. The verdict has these keys."""

    new_labels: int
    changed_labels: int
    withdrawn_labels: int  # of images that are now marked `none_of_these`
    new_classes: list[str]
    lost: dict[str, int]  # by role, the images whose files are gone or changed


class Lineage(NamedTuple):
    parent: Parent
    changes: Changes
    history: LabelHistory


def list_with_parent(
    parent: Parent, images: Images, workdir: PathLike, named_classes: Sequence[str]
) -> tuple[ImageTable, Lineage]:
    """Returns the table of the parent's images and the given ones. The parent's classes come first, in their order."""
    given = _given_roles(parent, images, workdir)
    given_labels = _entries(given.labeled, Role.LABELED)
    given_test = _entries(given.test, Role.TEST)
    given_pool = _entries(given.unlabeled, Role.UNLABELED)
    found, lost = parent.images.locate(parent.columns, elsewhere=[*given_pool, *given_labels, *given_test])
    needed = (Role.LABELED, Role.TEST) if given_pool else USED  # a new pool may well replace the old one
    parent.images.check_lost(lost, needed, _advice_if_lost(lost))

    newer = {(entry.role, entry.digest): entry for entry in (*given_labels, *given_test)}
    withdrawn = _withdrawn(found, given)
    kept = [entry for entry in found if (entry.role, entry.digest) not in newer and entry not in withdrawn]
    roles = keep_apart(_after_parent(given, parent, kept, _inherited_marks(parent, found, newer)))
    roles.log()

    names = listing.in_one_spelling(given.labeled, named_classes, parent.classes)
    new_classes, _ = labels.number_classes(names[len(parent.classes) :])
    table = listing.joined(roles, (*parent.classes, *new_classes))
    _refuse_emptied_classes(parent, table)

    replaced = _replaced_labels(found, newer)
    not_new = {entry.digest for entry in (*found, *given_test) if entry.label}
    changes = Changes(
        new_labels=len({entry.digest for entry in given_labels} - not_new),
        changed_labels=len(replaced),
        withdrawn_labels=len(withdrawn),
        new_classes=list(new_classes),
        lost=dict(collections.Counter(entry.role.value for entry in lost)),
    )
    history = corrections.history_after(parent, [*replaced, *withdrawn], images.locations("labeled"))
    return table, Lineage(parent, changes, history)


def _given_roles(parent: Parent, images: Images, workdir: PathLike) -> Roles:
    """Returns the given images, as tables. They may be few, and all of one class."""
    try:
        roles = listing.roles_of(images, parent.classes)
    except NoLabels:
        if images.columns != parent.columns:
            raise
        # The parent's columns are not those of a reviewed file of predictions.
        roles = listing.roles_of(dataclasses.replace(images, columns=Columns()), parent.classes)
    for part in roles.labeled:
        folders.refuse_inside_classes(part, [workdir])
        if not _marked_none_of_these([part]):
            refuse_no_labels(part)
    tables = roles.map(ImageTable.of_collection)
    roles.check_scales()
    labeled = [corrections.without_corrected(part, parent, images.locations("labeled")) for part in tables.labeled]
    return dataclasses.replace(tables, labeled=labeled)


def _entries(parts: Sequence[Collection], role: Role) -> list[Entry]:
    entries = (entry for part in parts for entry in manifest.entries_of(ImageTable.of_collection(part)))
    return [entry._replace(role=role) for entry in entries]


def _advice_if_lost(lost: Sequence[Entry]) -> str:
    if any(entry.digest == manifest.UNKNOWN_DIGEST for entry in lost):
        return "An earlier release made that fit, which cannot recognise them elsewhere. Move them back."
    return (
        "If they have moved, give their new place with --labeled, --unlabeled or --test. "
        f"To go on without them, remove their lines from that fit's {manifest.FILE}."
    )


def _marked_none_of_these(parts: Sequence[Collection]) -> set[str]:
    tables = [part for part in parts if isinstance(part, ImageTable)]
    return {path for table in tables for path, mark in table.marks.items() if mark == Mark.NONE_OF_THESE}


def _withdrawn(found: Sequence[Entry], given: Roles) -> set[Entry]:
    """Returns the parent's labels of images that are now marked as none of the classes."""
    marked = _marked_none_of_these(given.labeled)
    return {entry for entry in found if entry.role == Role.LABELED and past_links(entry.path) in marked}


def _inherited_marks(parent: Parent, found: Sequence[Entry], newer: NewerLabels) -> dict[str, Mark]:
    """A newer label does not change how its image was chosen. A mark that is given takes the place of these."""
    marks = {place: Mark.NONE_OF_THESE for path in parent.images.excluded for place in parent.images.places(path)}
    for entry in found:
        if entry.chosen:
            marks[past_links(newer.get((entry.role, entry.digest), entry).path)] = entry.chosen
    return marks


def _after_parent(given: Roles, parent: Parent, kept: Sequence[Entry], marks: Mapping[str, Mark]) -> Roles:
    """Puts the parent's images before the given ones of each role."""
    labeled, pool, test = (manifest.table_of(parent.path, kept, role) for role in USED)
    return dataclasses.replace(
        given,
        labeled=[dataclasses.replace(labeled, marks=marks), *given.labeled],
        unlabeled=[pool, *given.unlabeled] if len(pool) else given.unlabeled,
        test=[test, *given.test] if len(test) else given.test,
    )


def _refuse_emptied_classes(parent: Parent, table: ImageTable) -> None:
    had_labels = {entry.label for entry in parent.images.entries if entry.role == Role.LABELED}
    counts = np.bincount(table.labels[table.rows(Role.LABELED)], minlength=len(table.classes))
    for name, count in zip(table.classes, counts, strict=True):
        if name in had_labels and not count:
            raise UserError(
                f"The class {name!r} of {parent.path} would have no label left, and --from keeps every class in its "
                "place. Label an image of it, or fit without --from."
            )


def _replaced_labels(found: Sequence[Entry], newer: NewerLabels) -> list[Entry]:
    """Returns the parent's entries that are given another label, and logs the first of them."""
    pairs = [(entry, newer.get((entry.role, entry.digest), entry)) for entry in found]
    changed = [(old, new) for old, new in pairs if old.label != new.label]
    for old, new in changed[:_MAX_CHANGES_LOGGED]:
        logger.info("The newer label wins: %s was %r, and is now %r.", new.path, old.label, new.label)
    return [old for old, _ in changed]
