"""Image files in folders. Every file is listed, or counted as skipped with a reason."""

import collections
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from coaching_jax.data import images
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError


def list_images(root: Path) -> ImageTable:
    """Every image below `root`, without labels."""
    skipped = collections.Counter[str]()
    paths = list(walk_images(root, skipped))
    if not paths:
        raise UserError(f"No images in {root}.")
    return ImageTable.of_paths(str(root), paths, root=root, skipped=skipped)


def walk_images(root: Path, skipped: collections.Counter[str]) -> Iterator[str]:
    """The path of each image, relative to `root`. Other files are counted in `skipped`."""
    for parts, is_file in _walk(str(root), (), frozenset()):
        reason = _reason_to_skip(parts, is_file)
        if reason:
            skipped[reason] += 1
        else:
            yield "/".join(parts)


def has_images(root: Path) -> bool:
    return any(walk_images(root, collections.Counter()))


def list_class_folders(root: Path) -> ImageTable:
    """The images of `root`/CLASS, at any depth."""
    found = list_images(root)
    paths = [path for path in found.paths if "/" in path]
    if not paths:
        raise UserError(f"{root} has no class folders: labeled images belong in {root / 'CLASS'}.")
    names = [_class_name(path.partition("/")[0]) for path in paths]
    filled = set(names)
    for folder in root.iterdir():
        if folder.is_dir() and not _is_hidden(folder.name) and _class_name(folder.name) not in filled:
            raise UserError(f"The class folder {folder} has no images. Fill it or remove it.")
    skipped = found.skipped + collections.Counter({"outside the class folders": len(found) - len(paths)})
    return ImageTable.of_paths(str(root), paths, names, root=root, skipped=skipped)


def _walk(folder: str, parts: tuple[str, ...], ancestors: frozenset[str]) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Files in an order that is the same on every machine. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir() and (not _is_hidden(entry.name) or os.access(entry, os.R_OK)):  # such as a drive's .Trashes
            yield from _walk(entry.path, (*parts, entry.name), ancestors | {real})
        else:
            yield (*parts, entry.name), entry.is_file()


def _reason_to_skip(parts: tuple[str, ...], is_file: bool) -> str | None:
    if any(map(_is_hidden, parts)):
        return "hidden"
    if not is_file:
        return "broken link"
    suffix = "." + parts[-1].rpartition(".")[2].lower()
    if suffix in images.UNREAD_SUFFIXES:
        return f"{suffix} is not read"
    return None if suffix in images.SUFFIXES else "not an image"


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _class_name(folder_name: str) -> str:
    name = os.fsencode(folder_name).decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters
