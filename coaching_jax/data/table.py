"""A table of images with a path, a label and a role for each. Readers of files give one, and `fit` works on one."""

import collections
import dataclasses
import enum
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from coaching_jax.data import images
from coaching_jax.data.collection import CHECKSUM_TAIL, NO_LABEL, Arrays, Collection, checksum
from coaching_jax.data.labels import number_classes
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links


class Role(enum.StrEnum):
    LABELED = "labeled"
    UNLABELED = "unlabeled"
    TEST = "test"
    # Images that are passed over. These words are keys of `split.skipped` in config.json.
    COPY = "copy"
    DAMAGED = "damaged"


class Mark(enum.StrEnum):
    """What a label file says of an image, in its columns `chosen` and `status`."""

    RANDOM = "random"
    SUGGESTED = "suggested"
    SKIPPED = "skipped"
    NONE_OF_THESE = "none_of_these"


USED = (Role.LABELED, Role.UNLABELED, Role.TEST)
_ROLE_TYPE = f"U{max(map(len, Role))}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTable(Collection):
    """It has a row for each image. Files that are no images are only counted, in `skipped`."""

    root: Path = Path()
    paths: Sequence[str]  # relative to `root`. An image that is no file has a name such as "labeled[3]"
    roles: np.ndarray
    embedded: Mapping[str, Callable[[], bytes]] = dataclasses.field(default_factory=dict)  # readers of those, by name
    marks: Mapping[str, Mark] = dataclasses.field(default_factory=dict)  # by `past_links`, of images without a row too
    # These two columns are empty until the files have been read.
    digests: Sequence[bytes] = ()
    originals: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))  # first row of its bytes

    @classmethod
    def of_paths(
        cls, origin: str, paths: Sequence[str], names: Sequence[str | None] | None = None, **others: Any
    ) -> Self:
        """`names` holds the class of each image, or None for an unlabeled one."""
        classes, labels = number_classes([None] * len(paths) if names is None else names)
        return cls(origin=origin, classes=classes, labels=labels, paths=paths, roles=_roles_of(labels), **others)

    @classmethod
    def of_list(cls, origin: str, items: Sequence[Any], names: Sequence[str | None] | None = None) -> Self:
        """Each item is a path or a uint8 array."""
        paths = []
        embedded = {}
        for index, item in enumerate(items):
            if isinstance(item, str | os.PathLike):
                paths.append(os.path.abspath(item))  # noqa: PTH100, which would follow links
            else:
                paths.append(f"{origin}[{index}]")
                embedded[paths[-1]] = functools.partial(images.as_file, images.checked_array(item))
        return cls.of_paths(origin, paths, names, embedded=embedded)

    @classmethod
    def of_collection(cls, collection: Collection) -> "ImageTable":
        """Returns a table that reads its images from a collection of any format."""
        if isinstance(collection, ImageTable):
            return collection
        if isinstance(collection, Arrays) and not collection.holds_pictures():
            raise UserError(
                f"{collection.origin} holds {collection.array.dtype} with {collection.channels} channels. Only "
                "`train` takes such arrays: this command needs uint8, with 1 or 3 channels."
            )
        paths = [f"{collection.origin}[{position}]" for position in collection.positions(np.arange(len(collection)))]
        embedded = {path: functools.partial(_read_one, collection, index) for index, path in enumerate(paths)}
        shared = {field.name: getattr(collection, field.name) for field in dataclasses.fields(Collection)}
        return cls(**shared, paths=paths, roles=_roles_of(collection.labels), embedded=embedded)

    @classmethod
    def joined(cls, origin: str, tables: Sequence["ImageTable"]) -> Self:
        """Returns all their rows, with whole paths. All labels must index the classes of the first table."""
        return cls(
            origin=origin,
            classes=tables[0].classes,
            labels=np.concatenate([table.labels for table in tables]),
            paths=[path for table in tables for path in table.whole_paths()],
            roles=np.concatenate([table.roles for table in tables]),
            embedded={path: read for table in tables for path, read in table.embedded.items()},
            marks={path: mark for table in tables for path, mark in table.marks.items()},
            skipped=sum((table.skipped for table in tables), collections.Counter()),
        )

    def rows(self, *roles: Role) -> np.ndarray:
        return np.flatnonzero(np.isin(self.roles, roles))

    def with_role(self, rows: np.ndarray, role: Role) -> Self:
        roles = self.roles.copy()
        roles[rows] = role
        return dataclasses.replace(self, roles=roles)

    def take(self, indices: np.ndarray) -> Self:
        """The new table has no digests, since `originals` would name rows that are gone."""
        paths = [self.paths[row] for row in indices]
        chosen = dataclasses.replace(super().take(indices), paths=paths, roles=self.roles[indices])
        return dataclasses.replace(chosen, digests=(), originals=self.originals[:0])

    def without_labels(self) -> Self:
        return super().without_labels().with_role(np.arange(len(self)), Role.UNLABELED)

    def marked(self, mark: Mark) -> np.ndarray:
        """Returns a mask of the rows that have this mark."""
        if not self.marks:
            return np.zeros(len(self), bool)
        return np.array([self.marks.get(past_links(path)) == mark for path in self.whole_paths()], bool)

    def deep_sample(self, indices: Sequence[int] | np.ndarray) -> Iterator[np.ndarray]:
        def has_deep_format(path: str) -> bool:
            return path in self.embedded or path.lower().endswith(images.DEEP_SUFFIXES)

        return super().deep_sample([int(row) for row in indices if has_deep_format(self.paths[row])])

    def whole_paths(self) -> list[str]:
        return [
            path if path in self.embedded else os.path.normpath(self.name(row)) for row, path in enumerate(self.paths)
        ]

    def name(self, index: int) -> str:
        return os.path.join(self.root, self.paths[index]) if self.root.parts else self.paths[index]  # noqa: PTH118

    def read(self, indices: Sequence[int]) -> list[bytes]:
        return [self._content(index) for index in indices]

    def checksums(self) -> np.ndarray:
        """Reads only the end of each file."""
        if self.embedded:
            return super().checksums()
        return np.fromiter((_checksum_of_file(self.name(row)) for row in range(len(self))), np.uint64)

    def _content(self, index: int) -> bytes:
        if self.paths[index] in self.embedded:
            return self.embedded[self.paths[index]]()
        with open(self.name(index), "rb") as file:  # noqa: PTH123, whose objects cost as much as a small file does
            return file.read()


def _roles_of(labels: np.ndarray) -> np.ndarray:
    return np.where(labels == NO_LABEL, Role.UNLABELED, Role.LABELED).astype(_ROLE_TYPE)


def _read_one(collection: Collection, index: int) -> bytes:
    return collection.read([index])[0]


def _checksum_of_file(path: str) -> int:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - CHECKSUM_TAIL))
        return checksum(size, file.read())
