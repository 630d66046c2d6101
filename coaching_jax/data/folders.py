"""Image files in folders. Every file is listed, or counted as skipped with a reason."""

import collections
import logging
import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from coaching_jax.data import images, labels
from coaching_jax.data.collection import Collection
from coaching_jax.data.table import ImageTable
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute

logger = logging.getLogger(__name__)

MAX_DEPTH = 64
_CLASS_FOLDERS = "class folders"
# What archivers, network drives and Windows keep beside a user's files.
_HIDDEN = frozenset(
    {"__MACOSX", "@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot"}
    | {"$RECYCLE.BIN", "System Volume Information", "lost+found"}
)
_BROKEN = "broken link"
_CIRCLE = "link to a folder above"
_TOO_DEEP = f"more than {MAX_DEPTH} folders deep"
_MAX_NAMED = 5


def list_images(root: Path) -> ImageTable:
    """Returns every image below `root`, without labels."""
    skipped = collections.Counter[str]()
    paths = list(walk_images(root, skipped))
    if not paths:
        raise UserError(f"No images in {root}.")
    return ImageTable.of_paths(str(root), paths, root=root, skipped=skipped)


def walk_images(root: Path, skipped: collections.Counter[str], names_faults: bool = True) -> Iterator[str]:
    """Yields the path of each image, relative to `root`. Other files are counted in `skipped`."""
    for parts, fault in _walk(str(root), (), frozenset()):
        reason = _reason_to_skip(parts, fault)
        if not reason:
            yield "/".join(parts)
            continue
        skipped[reason] += 1
        if names_faults and reason == fault and skipped[reason] <= _MAX_NAMED:
            logger.warning("Passed over: %s (%s)", root.joinpath(*parts), reason)


def has_images(root: Path) -> bool:
    return any(walk_images(root, collections.Counter(), names_faults=False))


def has_images_itself(root: Path) -> bool:
    return any(Path(name).suffix.lower() in images.SUFFIXES for name in visible_names(root))


def visible_names(root: Path) -> list[str]:
    return [name for name in os.listdir(root) if not is_hidden(name)]  # noqa: PTH208, which is slower


def filled_subfolders(root: Path) -> list[Path]:
    return [folder for folder in subfolders(root) if has_images(folder)]


def subfolders(root: Path) -> list[Path]:
    """Returns the folders in `root`, without hidden ones and links that lead back up."""
    above = {root.resolve(), *root.resolve().parents}
    visible = sorted(Path(entry) for entry in os.scandir(root) if not is_hidden(entry.name) and _is_folder(entry))
    return [folder for folder in visible if folder.resolve() not in above]


def list_class_folders(root: Path, known_classes: Container[str] = ()) -> ImageTable:
    """Returns the images of `root`/CLASS, at any depth."""
    found = list_images(root)
    paths = [path for path in found.paths if "/" in path]
    if not paths:
        raise UserError(
            f"{root} has no class folders: labeled images belong in {root / 'CLASS'}, or in a file of paths and labels."
        )
    filled = {path.partition("/")[0] for path in paths}
    name_of = {folder.name: _class_name(folder, known_classes) for folder in subfolders(root)}
    for folder, name in name_of.items():
        if name and folder not in filled:
            raise UserError(f"The class folder {root / folder} has no images. Fill it or remove it.")
    names = [name_of.get(path.partition("/")[0]) for path in paths]
    warnings = [*labels.doubts(names, typed=False), *_doubt_of_depth(root, paths)]
    if name_of.get("None", "") is None:
        warnings.append(f"{root / 'None'} is taken for images with no label. If it is a class, call it `none`.")
    return ImageTable.of_paths(
        str(root),
        paths,
        names,
        root=root,
        labeled_by=_CLASS_FOLDERS,
        has_checked_labels=True,
        skipped=found.skipped + collections.Counter({"outside the class folders": len(found) - len(paths)}),
        warnings=tuple(warnings),
    )


def refuse_inside_classes(train: Collection, others: Sequence[object]) -> None:
    """Refuses a path among `others` that lies in the class folders of `train`, unless in a folder for no label."""
    if not isinstance(train, ImageTable) or train.labeled_by != _CLASS_FOLDERS:
        return
    for other in others:
        path = Path(absolute(other)) if isinstance(other, str | os.PathLike) else train.root
        if train.root in path.parents and not path.is_file():
            folder = path.relative_to(train.root).parts[0]
            if not labels.is_no_label(folder) and not is_hidden(folder):
                raise UserError(f"{other} lies inside {train.root}, and would be taken for a class. Keep them apart.")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _HIDDEN


def _doubt_of_depth(root: Path, paths: list[str]) -> Iterator[str]:
    """Warns of class folders that all hold the same folders. They may be years or sites, with the classes inside."""
    inner = collections.defaultdict[str, set[str]](set)
    for path in paths:
        outer, second, *deeper = path.split("/", 2)
        if not deeper:
            return
        inner[outer].add(second)
    first, *others = inner.values()
    if len(first) > 1 and others and all(other == first for other in others):
        yield (
            f"Each class folder holds the same folders ({', '.join(sorted(first)[:_MAX_NAMED])}). If those are the "
            f"classes, give {root / min(inner)} itself, and another as the test images."
        )


def _walk(folder: str, parts: tuple[str, ...], ancestors: frozenset[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each file with its fault, if any, in an order that is the same on every machine. Follows links."""
    real = os.path.realpath(folder)
    if real in ancestors or len(parts) > MAX_DEPTH:
        yield parts, _CIRCLE if real in ancestors else _TOO_DEEP
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_folder(entry) and (not is_hidden(entry.name) or os.access(entry, os.R_OK)):  # such as a drive's .Trashes
            yield from _walk(entry.path, (*parts, entry.name), ancestors | {real})
        else:
            is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()  # noqa: PTH113
            yield (*parts, entry.name), "" if is_file else _BROKEN


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Unlike the entry's own method, this does not raise for a link to itself."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _reason_to_skip(parts: tuple[str, ...], fault: str) -> str | None:
    if any(map(is_hidden, parts)):
        return "hidden"
    if fault:
        return fault
    suffix = "." + parts[-1].rpartition(".")[2].lower()
    if suffix in images.UNREAD_SUFFIXES:
        return f"{suffix} is not read"
    return None if suffix in images.SUFFIXES else "not an image"


def _class_name(folder: Path, known_classes: Container[str]) -> str | None:
    text = os.fsencode(folder.name).decode(errors="backslashreplace")
    return labels.class_name(text, f"In {folder.parent}", known_classes)
