"""Finds the image files that a label file names."""

import collections
import itertools
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from coaching_jax.data import folders
from coaching_jax.support.errors import UserError

_ELSEWHERE = re.compile(r"/|[A-Za-z]:/|\w+://")  # on another machine, or behind a tool's server
_LABEL_STUDIO = re.compile(r"(.*/)?((?P<upload>data/upload/|upload/\d+/)|data/local-files/\?d=)(?P<rest>.+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}((-[0-9a-f]{4}){3}-[0-9a-f]{12})?-")  # Label Studio gives one to each file


class SearchHint(NamedTuple):
    """The folder in which to seek bare names first."""

    folder: Path
    is_exclusive: bool  # whether to seek no further once any name is found in it


def find_images(file: Path, written: Sequence[str], hint: SearchHint | None = None) -> tuple[Path, list[str | None]]:
    """Returns a folder, and relative to it the image or None for each path that is `written` in `file`.

    Paths are relative to `file`. Only if none of them is found so are they sought by name below its folder: in a
    file that is otherwise right, a missing image must not be replaced by another of its name.
    """
    for root in dict.fromkeys([file.parent, file.resolve().parent]):  # beside a link first, then beside its target
        found = [_as_on_disk(root, path) for path in written]
        if any(found) or not written:
            return root, found
    is_below = hint is not None and file.parent in hint.folder.parents
    prefix = f"{hint.folder.relative_to(file.parent).as_posix()}/" if hint and is_below else ""
    index = _NameIndex(file, prefix)
    found = [index.find(path) for path in written]
    inside = [image if image and image.startswith(prefix) else None for image in found]
    if hint and hint.is_exclusive and any(inside):
        found = inside
    first_written: dict[str | None, str] = {}
    for path, image in zip(written, found, strict=True):
        if first_written.setdefault(image, path) != path and image:
            raise UserError(f"{file}: both {first_written[image]} and {path} would be {file.parent / image}.")
    return file.parent, found


def _as_on_disk(root: Path, written: str) -> str | None:
    """Tries Windows's slashes, macOS's accents, and our own \\udcXX for a byte that is no text."""
    slashed = written.replace("\\", "/")
    as_bytes = re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda escape: chr(int(escape[1], 16)), written)
    spellings = (written, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    for path in dict.fromkeys([*spellings, as_bytes]):
        if os.path.isfile(os.path.join(root, path)):  # noqa: PTH113, PTH118, which raise for a name that is too long
            return PurePosixPath(path).as_posix()
    return None


class _NameIndex:
    """The images below a label file's folder, by their names with and without the extension."""

    def __init__(self, file: Path, preferred_prefix: str) -> None:
        self._file = file
        self._preferred_prefix = preferred_prefix
        self._by_name = collections.defaultdict[str, list[str]](list)
        self._by_upload_name = collections.defaultdict[str, list[str]](list)
        for path in folders.walk_images(file.parent, collections.Counter(), names_faults=False):
            name = _parts(path)[-1]
            self._by_name[name].append(path)
            self._by_name[name.rpartition(".")[0]].append(path)
            self._by_upload_name[_as_uploaded(name)].append(path)

    def find(self, written: str) -> str | None:
        slashed = written.replace("\\", "/")
        served = _LABEL_STUDIO.fullmatch(slashed)
        *wanted_folders, name = _parts(urllib.parse.unquote(served["rest"]) if served else slashed)
        candidates = self._by_name.get(name, [])
        has_upload_prefix = _UPLOAD_PREFIX.match(name)
        was_uploaded = served["upload"] if served else has_upload_prefix and not wanted_folders
        if was_uploaded and not (candidates and has_upload_prefix):
            candidates = self._by_upload_name.get(_as_uploaded(_UPLOAD_PREFIX.sub("", name)), [])
            wanted_folders = []  # the number of the project, which tells nothing of the original's folder
        shared = {path: _shared_ending(_parts(path)[:-1], wanted_folders) for path in candidates}
        needed = max(shared.values(), default=0) if served or _ELSEWHERE.match(slashed) else len(wanted_folders)
        matches = [path for path, count in shared.items() if count == needed]
        matches = [path for path in matches if path.startswith(self._preferred_prefix)] or matches
        if len(matches) > 1:
            raise UserError(
                f"{self._file}: {written} could be {matches[0]} or {matches[1]}. "
                "Write more of its path, or move the file into the folder of its images."
            )
        return matches[0] if matches else None


def _as_uploaded(name: str) -> str:
    """Returns the name under which Label Studio stores a file, such as `leaf_4.jpg` for `leaf (4).jpg`."""
    return re.sub(r"[^\w.-]", "", name.strip().replace(" ", "_"))


def _parts(path: str) -> list[str]:
    return [part for part in unicodedata.normalize("NFC", path).split("/") if part != "."] or [""]


def _shared_ending(first: list[str], second: list[str]) -> int:
    """Returns how many folders at the ends of two paths are the same."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
