"""A fit's list of its images, each with its role, its label and a digest of its bytes.

Label files and folders change after a fit. With this list, a later command still knows what the fit learned from.
"""

import collections
import dataclasses
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from etils import epath

from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.copies import content_digest
from coaching_jax.data.formats import open_dataset
from coaching_jax.data.location import split_part
from coaching_jax.data.parts import ReadOptions
from coaching_jax.data.settings import Columns
from coaching_jax.data.table import USED, ImageTable, Mark, Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import check_format
from coaching_jax.support.paths import is_remote, past_links, write_whole

logger = logging.getLogger(__name__)

FILE = "images.jsonl"
FORMAT_VERSION = 1
UNKNOWN_DIGEST = ""  # of a file that was gone before its fit got such a list
_EMBEDDED_NAME = re.compile(r"(?P<origin>.+)\[\d+\]")


class Entry(NamedTuple):
    path: str  # absolute, or a name such as "labeled[3]" or "/data.npz[3]" for an image that is no file
    role: Role
    label: str | None
    chosen: Mark | None
    digest: str
    read: Callable[[], bytes] | None = None  # for an image that is no file. It is not stored


class LabelHistory(NamedTuple):
    """What a fit with --from knows of the labels of the fits before it."""

    sources: Sequence[str] = ()  # the files and folders that hold those labels
    corrected: Sequence[tuple[str, str, str]] = ()  # an image's digest, its former label, and a source of that


def entries_of(table: ImageTable) -> list[Entry]:
    """Returns an entry for each row that is used. It reads the images, unless the table has their digests."""
    paths = table.whole_paths()
    entries = []
    for row in table.rows(*USED).tolist():
        path = paths[row]
        label = None if table.labels[row] == NO_LABEL else table.classes[table.labels[row]]
        chosen = table.marks.get(past_links(path)) if label and table.marks else None
        digest = table.digests[row] if table.digests else content_digest(table.read([row])[0])
        entries.append(Entry(path, Role(table.roles[row]), label, chosen, digest.hex(), table.embedded.get(path)))
    return entries


def table_of(origin: str, entries: Iterable[Entry], role: Role) -> ImageTable:
    """Returns the entries of one role, as a reader would give them."""
    by_path = {entry.path: entry for entry in entries if entry.role == role}
    return ImageTable.of_paths(
        origin,
        list(by_path),
        [entry.label for entry in by_path.values()],
        embedded={path: entry.read for path, entry in by_path.items() if entry.read},
        marks={past_links(path): entry.chosen for path, entry in by_path.items() if entry.chosen},
        has_checked_labels=True,
    )


@dataclasses.dataclass(frozen=True)
class Manifest:
    directory: str  # of the fit
    written_in: str  # where that directory was when the paths were recorded
    entries: Sequence[Entry]
    excluded: Sequence[str] = ()  # the paths that a label file marked `none_of_these`
    history: LabelHistory = LabelHistory()  # noqa: RUF009

    @classmethod
    def of(cls, directory: str, table: ImageTable, history: LabelHistory | None = None) -> Self:
        marked = {path for path, mark in table.marks.items() if mark == Mark.NONE_OF_THESE}
        entries = entries_of(table)
        labeled = {past_links(entry.path) for entry in entries if marked and entry.label}
        return cls(directory, directory, entries, sorted(marked - labeled), history or LabelHistory())

    @classmethod
    def read(cls, directory: str) -> Self | None:
        """Returns None for a fit of an earlier release, which has no such file."""
        file = epath.Path(directory) / FILE
        if not file.exists():
            return None
        try:
            header, *lines = (json.loads(line) for line in file.read_bytes().splitlines() if line.strip())
            check_format(dict(header), FORMAT_VERSION, file)
            entries = [
                Entry(line["path"], Role(line["role"]), line["label"], _mark(line["chosen"]), line["digest"])
                for line in lines
            ]
            return cls(directory, header["directory"], entries, header["excluded"], LabelHistory(**header["history"]))
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is damaged ({error!r}).") from error

    def write(self) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "directory": self.written_in,
            "excluded": self.excluded,
            "history": self.history._asdict(),
        }
        stored = [{key: value for key, value in entry._asdict().items() if key != "read"} for entry in self.entries]
        text = "".join(f"{json.dumps(line)}\n" for line in (header, *stored))
        write_whole(epath.Path(self.directory) / FILE, text.encode())

    def places(self, path: str) -> list[str]:
        """Returns where a recorded path may be now: moved or copied together with the fit, or where it was."""
        is_movable = Path(path).is_absolute() and not is_remote(self.directory) and not is_remote(self.written_in)
        if not is_movable or self.directory == self.written_in:
            return [path]
        return [os.path.normpath(Path(self.directory, os.path.relpath(path, self.written_in))), path]

    def locate(self, columns: Columns, elsewhere: Iterable[Entry] = ()) -> tuple[list[Entry], list[Entry]]:
        """Returns the entries whose bytes are found, in their own places or `elsewhere`, and the entries that are lost.

        A file with other bytes may be another picture, so it never takes over a label.
        """
        by_digest = {entry.digest: entry for entry in elsewhere}
        readers_in = functools.cache(functools.partial(_embedded_readers, columns=columns))

        def found_at(path: str, entry: Entry) -> Entry | None:
            embedded = _EMBEDDED_NAME.fullmatch(path)
            read = readers_in(embedded["origin"]).get(path) if embedded else None
            if not read and not (Path(path).is_absolute() and Path(path).is_file()):
                return None
            content = read() if read else Path(path).read_bytes()
            return entry._replace(path=path, read=read) if content_digest(content).hex() == entry.digest else None

        found = []
        lost = []
        for entry in self.entries:
            in_place = filter(None, (found_at(path, entry) for path in self.places(entry.path)))
            image = next(in_place, by_digest.get(entry.digest))
            if image:
                found.append(entry._replace(path=image.path, read=image.read))
            else:
                lost.append(entry)
        return found, lost

    def check_lost(self, lost: Sequence[Entry], needed: Collection[Role], advice: str) -> None:
        """Refuses a folder that has lost all its images of a `needed` role, since it has probably moved.

        Single files are deleted or replaced on purpose, so those only get a warning.
        """
        sizes = collections.Counter((entry.role, _container(entry.path)) for entry in self.entries)
        for (role, container), count in collections.Counter((e.role, _container(e.path)) for e in lost).items():
            if role not in needed or not 1 < count == sizes[role, container]:
                continue
            if not Path(container).is_absolute():
                raise UserError(
                    f"The {role} images of {self.directory} were given in Python, and a fit keeps no copy. "
                    "Give them again."
                )
            raise UserError(
                f"All {count:,} {role} images that {self.directory} had in {container} are gone or changed. {advice}"
            )
        for role in USED:
            paths = [entry.path for entry in lost if entry.role == role]
            if paths:
                message = "Warning: %s %s images of %s are gone or changed, and are left out: %s, ..."
                logger.warning(message, f"{len(paths):,}", role, self.directory, paths[0])


def _mark(word: str | None) -> Mark | None:
    return None if word is None else Mark(word)


def _container(path: str) -> str:
    """Returns the folder, the data set or the argument that holds an image."""
    embedded = _EMBEDDED_NAME.fullmatch(path)
    return embedded["origin"] if embedded else str(Path(path).parent)


def _embedded_readers(origin: str, columns: Columns) -> dict[str, Callable[[], bytes]]:
    """Returns a reader for each image of a part such as an .npz file's, by the image's name."""
    location = split_part(origin)[0]
    if not Path(location).is_absolute() or not Path(location).exists():
        return {}
    parts = [part for part in open_dataset(location, ReadOptions(columns)).parts.values() if part.origin == origin]
    return {name: read for part in parts for name, read in ImageTable.of_collection(part.read()).embedded.items()}
