"""Keeps a session's labels on disk, and merges the changes of a spreadsheet that saves the same file."""

import heapq
import itertools
import logging
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from coaching_jax.apps.label.label_sheet import BLANK, HEADER, Cells, Entry, LabelSheet
from coaching_jax.data import labels
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import read_text
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import write_whole

logger = logging.getLogger(__name__)

_SECONDS_TO_SETTLE = 0.3
_MAX_NAMED = 5

Stamp = tuple[int, ...] | None  # the part of the file's status that changes with every save. None if it has gone


class LabelStore:
    """It is not thread-safe."""

    def __init__(self, file: Path, columns: Columns) -> None:
        self.file = file
        self.is_new = not file.exists() or not file.stat().st_size
        self.version = 0
        self.notices: list[str] = []
        self._columns = columns
        self._stamp = self._stamp_now()
        self._sheet = LabelSheet.parse(file, HEADER if self.is_new else read_text(file), columns)
        self._held_out = self._sheet.held_out  # the page was listed without these
        self._ours: dict[str, Entry] = {}  # this session's changes
        self._replaced: dict[str, set[Entry]] = {}  # earlier entries, which an open spreadsheet may still hold
        self._blank_cells: dict[str, Cells] = {}  # of each line before it had an entry, for an undo
        self._unreadable: tuple[Stamp, str] | None = None  # the stamp of an unreadable save, and the error
        if self.is_new:
            self._write(self._sheet, self._stamp)
        self.mark_missing()

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._sheet.entries

    @property
    def missing(self) -> frozenset[str]:
        return self._sheet.missing

    def change(self, changes: Mapping[str, Entry]) -> None:
        before = {image: self.entries.get(image, BLANK) for image in changes}
        self._blank_cells |= self._sheet.cells_of({image for image, entry in before.items() if entry == BLANK})
        self._write(self._sheet.changed(changes, self._blank_cells), self._stamp)
        self._ours |= changes
        for image, entry in before.items():
            self._replaced.setdefault(image, {BLANK}).add(entry)

    def mark_missing(self) -> None:
        self._adopt(self._sheet.with_missing_marked(), on_disk=self._sheet, stamp=self._stamp)

    def warnings(self) -> list[str]:
        """Describes the labels that do not count at present."""
        found = []
        if self.missing:
            found.append(
                f"These labeled images are missing: {self._listed(self.missing)}. "
                f"Their rows stay in {self.file.name}, and a fit leaves them out."
            )
        if unreviewed := self._sheet.unreviewed.difference(self.entries):
            found.append(
                f"The labels of {self._listed(unreviewed)} do not count, since 'reviewed' is not yes. "
                "If that column means something else, rename it."
            )
        return found

    def merge_other_saves(self) -> None:
        """Accepts another program's edits, and restores the session's labels that it lost by saving an older copy.

        Raises:
            UserError: while the file cannot be read. Nothing is written then.
        """
        if self._stamp_now() == self._stamp:
            if any(map(os.path.isfile, itertools.islice(self.missing, _MAX_NAMED))):
                self.mark_missing()
            return
        if self._unreadable and self._unreadable[0] == self._stamp_now():
            raise UserError(self._unreadable[1])
        stamp = self._settled_stamp()
        if stamp is None:
            self._write(self._sheet, stamp)
            self._notify(f"{self.file.name} had gone, and was written again.")
            return
        theirs = self._read_theirs(stamp)
        lost, edited = self._compare(theirs)
        self._adopt(theirs.changed(lost, self._blank_cells).with_missing_marked(), on_disk=theirs, stamp=stamp)
        for image in edited:
            del self._ours[image]
        if lost:
            self._notify(
                f"Another program saved {self.file.name} without {len(lost):,} of these labels. They are back."
            )
        if edited:
            self._notify(f"Another program changed what the page had saved for {self._listed(edited)}.")

    def _compare(self, theirs: LabelSheet) -> tuple[dict[str, Entry], set[str]]:
        """Returns the entries to restore in their save, and the images of this session's changes that they edited."""
        lost = self._agree_on_spelling(theirs)
        edited = set()
        for image, ours in self._ours.items():
            now = lost.get(image, theirs.entries.get(image, BLANK))
            if now == ours:
                continue
            if now in self._replaced[image] or ours.label == now.label != "":
                lost[image] = ours
            else:
                edited.add(image)
        return lost, edited

    def _agree_on_spelling(self, theirs: LabelSheet) -> dict[str, Entry]:
        """Takes over a new spelling of a class, such as Cat for cat. Returns their entries that have an older one."""
        older = {entry.label for entries in self._replaced.values() for entry in entries}
        spelling = {labels.plain(entry.label): entry.label for entry in self._ours.values()}
        their_names = {entry.label for entry in theirs.entries.values()}
        spelling |= {labels.plain(name): name for name in their_names - older}

        def respelled(entry: Entry) -> Entry:
            return entry._replace(label=spelling.get(labels.plain(entry.label), entry.label))

        self._ours = {image: respelled(entry) for image, entry in self._ours.items()}
        outdated = {image: entry for image, entry in theirs.entries.items() if entry.label in older}
        return {image: respelled(entry) for image, entry in outdated.items() if respelled(entry) != entry}

    def _read_theirs(self, stamp: Stamp) -> LabelSheet:
        """Reads another program's save. If that fails, it first writes the session's labels to a second file."""
        try:
            theirs = LabelSheet.parse(self.file, read_text(self.file), self._columns)
            if not theirs.held_out <= self._held_out:
                raise UserError(f"{self.file} now holds more images out of training. Start `coaching label` again.")
            return theirs
        except UserError as error:
            rescue = self.file.with_name(f"{self.file.stem}_rescued_{time.strftime('%Y%m%d_%H%M%S')}.csv")
            write_whole(rescue, self._sheet.encode(), access_of=self.file)
            self._unreadable = (stamp, f"{error} The labels as they were before that save are in {rescue}.")
            logger.warning("Warning: %s", self._unreadable[1])
            raise UserError(self._unreadable[1]) from error

    def _adopt(self, sheet: LabelSheet, on_disk: LabelSheet, stamp: Stamp) -> None:
        """Goes on with `sheet`, and writes it unless the file, which has this stamp, holds the same lines."""
        if sheet.lines != on_disk.lines:
            self._write(sheet, stamp)
        else:
            self._sheet = sheet
            self._stamp = stamp
            self.version += 1

    def _write(self, sheet: LabelSheet, stamp: Stamp) -> None:
        """Replaces the version of the file that has this stamp, and no other."""
        if self._stamp_now() != stamp:
            raise UserError(f"Another program has just saved {self.file.name}.")
        if stamp and not os.access(self.file, os.W_OK):
            raise UserError(f"{self.file} is read-only.")
        write_whole(self.file.resolve(), sheet.encode(), access_of=self.file)  # a link stays a link
        self._stamp = self._stamp_now()
        self._sheet = sheet
        self.version += 1

    def _settled_stamp(self) -> Stamp:
        """Waits until the file has stopped changing, so that a half-written save is not read."""
        while True:
            stamp = self._stamp_now()
            time.sleep(_SECONDS_TO_SETTLE)
            if self._stamp_now() == stamp:
                return stamp

    def _stamp_now(self) -> Stamp:
        try:
            status = self.file.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _listed(self, images: Collection[str]) -> str:
        rest = len(images) - _MAX_NAMED
        names = ", ".join(map(self._sheet.name, heapq.nsmallest(_MAX_NAMED, images)))
        return f"{names} and {rest:,} more" if rest > 0 else names

    def _notify(self, notice: str) -> None:
        logger.warning("%s", notice)
        self.notices.append(notice)


def check_label_path(file: Path) -> None:
    if file.suffix.lower() not in (".csv", ".tsv") or file.is_dir():
        raise UserError(f"--labels names a CSV file, such as labels.csv, and {file} is not one.")
    if not file.parent.is_dir():
        raise UserError(f"The folder {file.parent} does not exist.")
