"""Finds the images of a fit that has no images.jsonl, as those up to commit bc9cc46 have not."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from coaching_jax.apps.fit import dataset
from coaching_jax.apps.fit.directory import PREDICTIONS
from coaching_jax.data import copies, labels, listing, migration
from coaching_jax.data.listing import Images
from coaching_jax.data.manifest import UNKNOWN_DIGEST, Entry, Manifest, entries_of
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import read_sheet, read_text
from coaching_jax.data.spreadsheet import from_text
from coaching_jax.data.table import Mark, Role
from coaching_jax.support.errors import UserError


def recovered_manifest(directory: str, record: dict[str, Any], has_test: bool) -> Manifest:
    """Lists the fit's own paths again if nothing there has changed, and otherwise reads its predictions.csv.

    `has_test` says that other test images are given, so that the fit's own may be gone.
    """
    for name in record["split"]["classes"]:
        if labels.is_no_label(name) and migration.is_old(record):
            raise UserError(f"{directory} learned the class {name!r}, which now means no label. Fit without --from.")
    manifest = _from_unchanged_inputs(directory, record) or _from_predictions(directory, record)
    if manifest is None:
        raise UserError(
            f"The images or labels of {directory} have changed or moved, and its {PREDICTIONS} no longer lists them "
            "all. An earlier release made it, which kept no other list. Restore either, or fit without --from."
        )
    test = _test_images(record)
    if record["split"]["test"] and not test and not has_test:
        raise UserError(f"The test images of {directory} are gone. Say where they are now with --test.")
    training = [entry for entry in manifest.entries if entry.role != Role.TEST]
    return dataclasses.replace(manifest, entries=training + test)


def _from_unchanged_inputs(directory: str, record: dict[str, Any]) -> Manifest | None:
    with contextlib.suppress(UserError, FileNotFoundError):
        table = copies.without_copies(copies.with_digests(listing.list_own_images(directory)))
        if dataset.fingerprint(table) == record["fit"]["fingerprints"]["images"]:
            return Manifest.of(directory, table)
    return None


def _from_predictions(directory: str, record: dict[str, Any]) -> Manifest | None:
    """A review changes `label` and `reviewed`. The fit's own labels are still the `suggested` with no `confidence`."""
    file = Path(directory, PREDICTIONS)
    if not file.is_file():
        return None
    sheet = read_sheet(file, read_text(file), Columns())
    if not {"path", "confidence", "suggested"} <= set(sheet.keys):
        return None
    entries = []
    for _, cells in sheet.lines:
        row = dict(zip(sheet.keys, cells, strict=True))
        path = os.path.normpath(Path(directory, row["path"]))
        digest = copies.content_digest(Path(path).read_bytes()).hex() if Path(path).is_file() else UNKNOWN_DIGEST
        if row["confidence"]:
            entries.append(Entry(path, Role.UNLABELED, None, None, digest))
        elif from_text(row["suggested"]) in record["split"]["classes"]:
            chosen = Mark(row["chosen"]) if row.get("chosen") in (Mark.RANDOM, Mark.SUGGESTED) else None
            entries.append(Entry(path, Role.LABELED, from_text(row["suggested"]), chosen, digest))
    roles = [entry.role for entry in entries]
    is_whole = all(roles.count(role) == record["split"][role] for role in (Role.LABELED, Role.UNLABELED))
    return Manifest(directory, directory, entries) if is_whole else None


def _test_images(record: dict[str, Any]) -> list[Entry]:
    """Returns what --test holds now, or else the test part of --labeled. It is empty if that is gone."""
    flag = "test" if listing.stored_locations(record, "test") else "labeled"
    locations = listing.stored_locations(record, flag)
    if not record["split"]["test"] or not locations or any(map(listing.is_gone, locations)):
        return []
    images = Images(**{flag: locations}, columns=listing.stored_columns(record))
    return [entry for entry in entries_of(listing.list_table(images, quietly=True)) if entry.role == Role.TEST]
