"""Image files in folders. Every file is listed, or counted as skipped with a reason."""

import collections
import dataclasses
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from coaching_jax.data import images
from coaching_jax.data.collection import NO_LABEL, Encoded
from coaching_jax.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Files(Encoded):
    paths: Sequence[str]  # relative to `origin`

    def read(self, indices: Sequence[int]) -> list[bytes]:
        return [Path(self.name(index)).read_bytes() for index in indices]

    def name(self, index: int) -> str:
        return str(Path(self.origin, self.paths[index]))


def list_images(root: Path) -> Files:
    """Every image below `root`, without labels."""
    paths, skipped = [], collections.Counter[str]()
    for parts in _walk(str(root), (), frozenset()):
        if any(map(_is_hidden, parts)):
            skipped["hidden"] += 1
        elif Path(parts[-1]).suffix.lower() not in images.SUFFIXES:
            skipped["not an image"] += 1
        else:
            paths.append("/".join(parts))
    if not paths:
        raise UserError(f"No images in {root}.")
    return Files(origin=str(root), classes=(), labels=np.full(len(paths), NO_LABEL, np.int32), skipped=skipped, paths=paths)


def list_class_folders(root: Path) -> Files:
    """The images of `root`/CLASS, at any depth."""
    found = list_images(root)
    paths = [path for path in found.paths if "/" in path]
    if not paths:
        raise UserError(f"{root} has no class folders: labeled images belong in {root / 'CLASS'}.")
    names = [_class_name(path.partition("/")[0]) for path in paths]
    classes = sorted(set(names), key=lambda name: (int(name) if name.isdecimal() else float("inf"), name))
    for folder in root.iterdir():
        if folder.is_dir() and not _is_hidden(folder.name) and _class_name(folder.name) not in classes:
            raise UserError(f"The class folder {folder} has no images. Fill it or remove it.")
    label_of = {name: label for label, name in enumerate(classes)}
    return dataclasses.replace(
        found,
        classes=tuple(classes),
        labels=np.array([label_of[name] for name in names], np.int32),
        skipped=found.skipped + collections.Counter({"outside the class folders": len(found) - len(paths)}),
        paths=paths,
    )


def _walk(folder: str, parts: tuple[str, ...], ancestors: frozenset[str]) -> Iterator[tuple[str, ...]]:
    """Files in an order that is the same on every machine. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _walk(entry.path, (*parts, entry.name), ancestors | {real})
        else:
            yield (*parts, entry.name)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _class_name(folder_name: str) -> str:
    return unicodedata.normalize("NFC", folder_name)  # macOS stores accents apart from their letters
