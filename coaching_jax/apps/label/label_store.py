"""Keeps a session's labels on disk, and merges the changes of a spreadsheet that saves the same file."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

from coaching_jax.apps.label.label_sheet import BLANK, HEADER, Entry, LabelSheet
from coaching_jax.data import labels
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import read_text
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import write_whole

logger = logging.getLogger(__name__)

_SECONDS_TO_SETTLE = 0.3


class LabelStore:
    """It is not thread-safe. A stamp is the part of the file's status that changes with every save."""

    def __init__(self, file: Path, columns: Columns) -> None:
        self._file = file
        self._columns = columns
        self._stamp = self._stamp_now()
        is_new = not file.exists() or not file.stat().st_size
        self._sheet = LabelSheet.parse(file, HEADER if is_new else read_text(file), columns)
        self._held_out = self._sheet.held_out  # the page was listed without these
        self._ours: dict[str, Entry] = {}  # this session's changes
        self._replaced: dict[str, set[Entry]] = {}  # earlier entries, which an open spreadsheet may still hold
        self._unreadable: tuple[tuple[int, ...], str] | None = None  # the stamp of an unreadable save, and the error
        self.version = 0
        self.notices: list[str] = []
        if is_new:
            self._write(self._sheet)

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._sheet.entries

    def change(self, changes: Mapping[str, Entry]) -> dict[str, Entry]:
        """Writes the changes to disk, and returns the entries that they replaced."""
        self.merge_other_saves()
        before = {image: self.entries.get(image, BLANK) for image in changes}
        self._write(self._sheet.changed(changes))
        self._ours |= changes
        for image, entry in before.items():
            self._replaced.setdefault(image, {BLANK}).add(entry)
        return before

    def merge_other_saves(self) -> None:
        """Accepts another program's edits, and restores the session's labels that it lost by saving an older copy.

        Raises:
            UserError: while the file cannot be read. Nothing is written then.
        """
        if self._stamp_now() == self._stamp:
            return
        if self._unreadable and self._unreadable[0] == self._stamp_now():
            raise UserError(self._unreadable[1])
        stamp = self._settled_stamp()
        if stamp is None:
            self._write(self._sheet)
            self.notify(f"{self._file.name} had gone, and was written again.")
            return
        theirs = self._read_theirs(stamp)
        spelling = {labels.plain(entry.label): entry.label for entry in theirs.entries.values()}
        lost = {}
        for image, ours in list(self._ours.items()):
            ours = self._ours[image] = ours._replace(label=spelling.get(labels.plain(ours.label), ours.label))
            now = theirs.entries.get(image, BLANK)
            is_older = now in self._replaced[image] or (now.label, now.status) == (ours.label, ours.status)
            if now != ours and is_older and os.path.isfile(image):  # noqa: PTH113
                lost[image] = ours
            elif now != ours:
                del self._ours[image]
        if lost:
            self._write(theirs.changed(lost))
            self.notify(
                f"Another program saved {self._file.name} without {len(lost):,} of these labels. They are back."
            )
        else:
            self._sheet = theirs
            self._stamp = stamp
            self.version += 1

    def _read_theirs(self, stamp: tuple[int, ...]) -> LabelSheet:
        """Reads another program's save. If that fails, it first writes the session's labels to a second file."""
        try:
            theirs = LabelSheet.parse(self._file, read_text(self._file), self._columns)
            if not theirs.held_out <= self._held_out:
                raise UserError(f"{self._file} now holds more images out of training. Start `coaching label` again.")
            return theirs
        except UserError as error:
            rescue = self._file.with_name(f"{self._file.stem}_rescued_{time.strftime('%Y%m%d_%H%M%S')}.csv")
            write_whole(rescue, self._sheet.encode())
            self._unreadable = (stamp, f"{error} The labels as they were before that save are in {rescue}.")
            logger.warning("Warning: %s", self._unreadable[1])
            raise UserError(self._unreadable[1]) from error

    def _write(self, sheet: LabelSheet) -> None:
        write_whole(self._file.resolve(), sheet.encode())  # a link stays a link
        self._stamp = self._stamp_now()
        self._sheet = sheet
        self.version += 1

    def _settled_stamp(self) -> tuple[int, ...] | None:
        """Waits until the file has stopped changing, so that a half-written save is not read."""
        while True:
            stamp = self._stamp_now()
            time.sleep(_SECONDS_TO_SETTLE)
            if self._stamp_now() == stamp:
                return stamp

    def _stamp_now(self) -> tuple[int, ...] | None:
        try:
            status = self._file.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def notify(self, notice: str) -> None:
        logger.warning("%s", notice)
        self.notices.append(notice)


def check_label_path(file: Path) -> None:
    if file.suffix.lower() not in (".csv", ".tsv") or file.is_dir():
        raise UserError(f"--labels names a CSV file, such as labels.csv, and {file} is not one.")
    if not file.parent.is_dir():
        raise UserError(f"The folder {file.parent} does not exist.")
