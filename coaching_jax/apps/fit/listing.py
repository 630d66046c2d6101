"""What a fit is given, as one table: the labeled rows, the test rows, then the unlabeled ones.

This reads no image and imports no JAX, so that most mistakes are refused at once.
"""

import dataclasses
import difflib
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coaching_jax.apps.fit.classes import Classes, read_classes, texts_of
from coaching_jax.data import folders, labels
from coaching_jax.data.account import say_what_was_read
from coaching_jax.data.collection import number_classes
from coaching_jax.data.label_file import read_label_file
from coaching_jax.data.label_formats import Columns
from coaching_jax.data.layouts import find_layout, read_part
from coaching_jax.data.locate import open_scored_files
from coaching_jax.data.splits import refuse_one_class
from coaching_jax.data.table import ImageTable, Mark, Role
from coaching_jax.support.errors import UserError, unknown
from coaching_jax.support.paths import PathLike, absolute, as_named, is_remote

logger = logging.getLogger(__name__)

Labeled = PathLike | tuple[Sequence[Any], Sequence[Any]]
Unlabeled = PathLike | Sequence[Any]

QUALITIES = ("fast", "best")
SIGLIP = "hf:google/siglip-base-patch16-224"


@dataclasses.dataclass(frozen=True)
class Images:
    """What `--labeled`, `--unlabeled` and `--test` name."""

    labeled: Labeled | None = None
    unlabeled: Unlabeled | None = None
    test: Labeled | None = None
    columns: Columns = Columns()  # noqa: RUF009


@dataclasses.dataclass(frozen=True, kw_only=True)
class Given:
    """As `coaching_jax.fit` takes them."""

    images: Images
    classes: Classes | None = None
    quality: str | None = None
    siglip: str = SIGLIP
    workdir: PathLike
    overrides: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Listed:
    table: ImageTable
    quality: str
    texts: list[str]  # for the text tower, one for each class. None if it has nothing to read


def list_inputs(given: Given) -> Listed:
    quality = _quality(given)
    descriptions = {} if given.classes is None else read_classes(given.classes)
    table = list_table(given.images, given.workdir, list(descriptions), needs_two_classes=True)
    texts = texts_of(table.classes, descriptions) if quality == "best" else []
    _check_classes_without_labels(table, texts)
    return Listed(table, quality, texts)


def list_table(
    images: Images,
    workdir: PathLike | None = None,
    named: Sequence[str] = (),
    needs_two_classes: bool = False,
    quietly: bool = False,
) -> ImageTable:
    """It says what it read. The classes are those of the labels, and those that are `named`."""
    _check_paths(images, workdir)
    learned, scored, pools = _list_labeled(images, workdir, needs_two_classes)
    if images.test is not None:
        scored = _list_test(images.test, images.columns)
    if images.unlabeled is not None:
        pools.insert(0, _list_unlabeled(images.unlabeled))
    for use, tables in {"To learn from": learned, "For the pool": pools, "To score": scored}.items():
        for table in () if quietly else tables:
            say_what_was_read(use, table)

    names = _in_one_spelling(learned, named)
    if not needs_two_classes:  # nor need the test images' classes have labels
        names += [name for table in scored for name in table.classes]
    classes, _ = number_classes(names)
    if needs_two_classes and len(classes) < 2 and learned:
        refuse_one_class(learned[0])
    return _joined(learned, scored, pools, classes)


def columns_in(overrides: Mapping[str, Any]) -> Columns:
    return Columns(*(str(overrides.get(f"data.{name}_column", "")) for name in Columns._fields))


def place_of(given: Any) -> str:
    """Blank for images that were given as a list."""
    return as_named(given) if _is_path(given) else ""


def _quality(given: Given) -> str:
    if given.images.labeled is None and given.classes is None:
        raise UserError("A fit needs --labeled images, or the names of the --classes, or both.")
    if given.quality not in (None, *QUALITIES):
        raise unknown("quality", str(given.quality), QUALITIES)
    needs_best = given.classes is not None or given.siglip != SIGLIP
    if needs_best and given.quality == "fast":
        raise UserError("Only --quality=best has SigLIP, which reads the --classes. Leave out one of the two flags.")
    return given.quality or ("best" if needs_best else "fast")


def _check_paths(images: Images, workdir: PathLike | None) -> None:
    for name, path in (vars(images) | {"workdir": workdir}).items():
        if _is_path(path) and (not str(path) or (is_remote(str(path)) and name != "workdir")):
            raise UserError(f"--{name} must be a local path, not {str(path)!r}.")


def _list_labeled(
    given: Images, workdir: PathLike | None, needs_labels: bool
) -> tuple[list[ImageTable], list[ImageTable], list[ImageTable]]:
    """The tables to learn from, to score, and for the pool. A validation part is scored only if nothing else is."""
    if given.labeled is None:
        return [], [], []
    if not isinstance(given.labeled, str | os.PathLike):
        return [_of_pair(given.labeled, "labeled")], [], []
    path = Path(as_named(given.labeled))
    columns = given.columns
    if path.is_file():
        return [read_label_file(path, columns, needs_labels=needs_labels)], [], []
    layout = find_layout(path)
    if "train" not in layout.parts:
        raise UserError(f"{given.labeled} has no training part. Give the folder that holds the classes as --labeled.")
    _refuse_inside(layout.parts["train"].folder, (given.unlabeled, given.test, workdir))
    taken_as_given = {Path(absolute(path)) for path in (given.unlabeled, given.test) if _is_path(path)}  # type: ignore[arg-type]
    parts = {name: part for name, part in layout.parts.items() if not {part.folder, part.file} & taken_as_given}
    train = read_part(layout.parts["train"], columns)
    unread = [folder for folder in layout.unread if folder not in taken_as_given and folders.has_images(folder)]
    if given.test is not None and "test" in parts:
        test = parts.pop("test")
        unread.append(test.folder or test.file)  # type: ignore[arg-type]
    others = {name: read_part(part, columns) for name, part in parts.items() if name != "train"}
    warnings = [f"{path} is not read. It can be given as --unlabeled or --test." for path in unread]
    empty = [table.origin for table in others.values() if not len(table)]
    train = train.with_warnings(
        *warnings, *(f"{file} has no labels. Give its images as --unlabeled." for file in empty)
    )

    pools = [_without_labels(others.pop(name)) for name in list(others) if not _has_labels(name, others[name], train)]
    scored = [] if given.test is not None else [others.pop(name) for name in ("test", "validation") if name in others]
    return [train, *others.values(), *scored[1:]], scored[:1], [pool for pool in pools if len(pool)]


def _has_labels(part: str, table: ImageTable, train: ImageTable) -> bool:
    """A competition's test images often lie in one folder, with a name such as `unknown`."""
    is_one_strange_folder = len(table.classes) == 1 and table.classes[0] not in train.classes
    return part != "unlabeled" and bool(table.classes) and not is_one_strange_folder


def _without_labels(table: ImageTable) -> ImageTable:
    return ImageTable.of_paths(table.origin, table.paths, root=table.root, skipped=table.skipped)


def _refuse_inside(class_folders: Path | None, others: Sequence[Any]) -> None:
    for path in others:
        if isinstance(path, str | os.PathLike) and class_folders in Path(absolute(path)).parents:
            raise UserError(f"{path} lies inside {class_folders}, and would be taken for a class. Keep them apart.")


def _list_test(test: Labeled, columns: Columns) -> list[ImageTable]:
    if isinstance(test, str | os.PathLike):
        return [open_scored_files(Path(as_named(test)), columns)]
    return [_of_pair(test, "test")]


def _list_unlabeled(unlabeled: Unlabeled) -> ImageTable:
    if not isinstance(unlabeled, str | os.PathLike):
        return ImageTable.of_list("unlabeled", unlabeled)
    root = Path(absolute(unlabeled))
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.")
    return folders.list_images(root)


def _of_pair(pair: Any, what: str) -> ImageTable:
    if len(pair) != 2 or not len(pair[0]) or len(pair[0]) != len(pair[1]):
        raise UserError(f"`{what}` must be a path, or a pair of images and as many labels.")
    names = labels.class_names_of(pair[1], f"`{what}`")
    if not any(names):
        raise UserError(f"No image of `{what}` has a label.")
    return ImageTable.of_list(what, pair[0], names).with_warnings(*labels.doubts(names, typed=True))


def _in_one_spelling(learned: list[ImageTable], named: Sequence[str]) -> list[str]:
    """The classes of all the labels, and those that are `named`. Each table has been checked on its own."""
    sources = [(table.origin, table.classes) for table in learned] + [("--classes", tuple(named))]
    names: list[str] = []
    for origin, classes in sources:
        known = {labels.plain(name): name for name in names}
        new = [name for name in classes if name not in names]
        for name in new if names else ():
            if labels.plain(name) in known:
                raise UserError(f"Is {name!r} of {origin} the class {known[labels.plain(name)]!r}? Spell it one way.")
            (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
            logger.warning(
                "Warning: %r of %s is taken for a new class. If it is %r, spell it so.", name, origin, nearest
            )
        names += new
    return names


def _joined(
    learned: list[ImageTable], scored: list[ImageTable], pools: list[ImageTable], classes: tuple[str, ...]
) -> ImageTable:
    """No path stands twice among the unlabeled rows, or among those and the labeled ones."""
    known = [table.labeled_part().with_classes(classes) for table in learned]
    test = [table.labeled_part("without a label").with_classes(classes) for table in scored]
    test = [dataclasses.replace(table.with_role(np.arange(len(table)), Role.TEST), marks={}) for table in test]
    nothing = ImageTable.of_paths("", [])
    unlabeled = ImageTable.joined("", [nothing, *pools, *(table.take(table.rows(Role.UNLABELED)) for table in learned)])
    left_out = {path for table in known for path in table.whole_paths()}
    left_out |= set(itertools.compress(unlabeled.paths, unlabeled.marked(Mark.NONE_OF_THESE)))
    paths = [path for path in dict.fromkeys(unlabeled.paths) if path not in left_out]
    pool = ImageTable.of_paths("", paths, arrays=unlabeled.arrays, skipped=unlabeled.skipped)
    return dataclasses.replace(ImageTable.joined("this fit", [*known, *test, pool]), classes=classes)


def _check_classes_without_labels(table: ImageTable, texts: list[str]) -> None:
    lacking = np.setdiff1d(np.arange(len(table.classes)), table.labels[table.rows(Role.LABELED)])
    if len(table.classes) < 2:
        raise UserError("--classes needs two names or more, such as --classes=glass,paper.")
    if len(lacking) and not texts:
        raise UserError(
            f"The class {table.classes[lacking[0]]!r} has no label, and the classes' names do not tell them apart in "
            "words. Give --classes a file with the columns label and description."
        )
    if len(lacking) > len(table.rows(Role.UNLABELED)):
        raise UserError("A class with no label is learned from the --unlabeled images, and there are too few of those.")


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)
