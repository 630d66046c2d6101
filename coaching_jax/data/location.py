"""A file or a folder of data, on this machine or in a bucket."""

import dataclasses
import functools
import os
from pathlib import Path

import fsspec

from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute, as_named, is_remote

TFDS_PREFIX = "tfds:"


@dataclasses.dataclass(frozen=True)
class Location:
    url: str  # an absolute path, or the URL of a bucket

    @property
    def is_remote(self) -> bool:
        return is_remote(self.url)

    @property
    def path(self) -> Path:
        return Path(self.url)

    @property
    def system(self) -> fsspec.AbstractFileSystem:
        return fsspec.core.url_to_fs(self.url)[0] if self.is_remote else fsspec.filesystem("file")

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The names of the files and folders in it. A file has none."""
        if self.is_remote:
            return frozenset(self.details)
        return frozenset(os.listdir(self.url) if self.path.is_dir() else ())  # noqa: PTH208, which is slower

    @functools.cached_property
    def details(self) -> dict[str, dict]:
        """The size and the time of each file in it, by name. A bucket is asked once."""
        try:
            entries = self.system.ls(self.url, detail=True)
        except FileNotFoundError:
            raise UserError(f"The folder {self.url} does not exist.") from None
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}

    def join(self, name: str) -> str:
        return f"{self.url}/{name}"


def split_part(text: str) -> tuple[str, str]:
    """Divides LOCATION@PART. A path that exists is taken as it is, and has a blank part."""
    location, _, part = text.rpartition("@")
    if not location or "/" in part:
        return text, ""
    exists = not text.startswith(TFDS_PREFIX) and Location(text).system.exists(absolute(text))
    return (text, "") if exists else (location, part)


def absolute_location(text: str) -> str:
    """Returns a value of a `data.` key that means the same from any directory."""
    if text in ("", "none") or text.startswith(TFDS_PREFIX):
        return text
    location, part = split_part(text)
    location = absolute(location) if location.lower().endswith(".npz") else as_named(location)
    return f"{location}@{part}" if part else location
