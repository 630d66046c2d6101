"""Finds the parts in a folder of image files, in any of the layouts that docs/data.md lists.

A folder is one part, or holds a folder or a CSV file for each part. `folder_part.py` finds the labels of each.
"""

import re
from pathlib import Path

from coaching_jax.data import folders
from coaching_jax.data.folders import filled_subfolders, has_images, has_images_itself, subfolders
from coaching_jax.data.formats.folder_part import Place, find_label_file, parts_at, possible_label_files
from coaching_jax.data.location import Location
from coaching_jax.data.parts import (
    TEST,
    TRAIN,
    UNLABELED,
    VALIDATION,
    DataSet,
    Part,
    ReadOptions,
    find_name,
    standard_part,
)
from coaching_jax.support.errors import UserError

# Folders of bare images that are hardly classes, as `train`, `valid` and `test tube` may well be.
_HELD_OUT_NAME = re.compile(r"(test|testing|val|validation)[\W_\d]*(set|data|images|imgs)?", re.IGNORECASE)


def matches(location: Location) -> bool:
    return not location.is_remote and location.path.is_dir()


def read(location: Location, options: ReadOptions) -> DataSet:
    if options.given_as == UNLABELED:
        return DataSet.of(location.url, {UNLABELED: lambda: folders.list_images(location.path)})
    root = unwrap(location.path, needs_two_classes=options.given_as == TRAIN)
    is_expected = options.expects_parts and (root / TRAIN).is_dir() and bool(subfolders(root / TRAIN))
    if is_expected or _holds_parts(root):
        return DataSet(str(root), _find_parts(root, options))
    _refuse_possible_parts(root, options)
    place = _place_of_folder(TRAIN, root)
    return DataSet(str(root), parts_at(place, place, options))


def unwrap(folder: Path, needs_two_classes: bool) -> Path:
    """Passes through folders that hold just one more, as archives unpack. Such a folder may also be the only class."""
    for _ in range(folders.MAX_DEPTH):
        inside = subfolders(folder)
        if len(inside) != 1 or find_label_file(folder) or _part_sheets(folder) or has_images_itself(folder):
            break
        (inner,) = inside
        is_a_dataset = find_label_file(inner) or _holds_parts(inner)
        may_be_a_class = has_images_itself(inner) or not (needs_two_classes or inner.name.lower() == "images")
        if may_be_a_class and not is_a_dataset and inner.name.lower() != folder.name.lower():
            break
        folder = inner
    return folder


def _holds_parts(root: Path) -> bool:
    """Tells parts from classes, which may be called `train` or `test tube` too."""
    num_with_classes = len(_parts_with_classes(root))
    if num_with_classes > 1:
        return True
    others = [folder for folder in subfolders(root) if not standard_part(folder.name) and has_images(folder)]
    if TRAIN in map(standard_part, _part_sheets(root)) and len(others) < 2:  # `train.csv`, beside `images/`
        return True
    return not others and (num_with_classes == 1 or len(set(_named_folders(root).values())) > 1)


def _named_folders(root: Path) -> dict[Path, str]:
    """Returns the folders that are named after the training, validation or test part, each with that part."""
    part_of = {folder: standard_part(folder.name) for folder in subfolders(root)}
    return {folder: part for folder, part in part_of.items() if part and part != UNLABELED}


def _parts_with_classes(root: Path) -> set[str]:
    return {part for folder, part in _named_folders(root).items() if _holds_classes(folder)}


def _holds_classes(folder: Path) -> bool:
    return bool(subfolders(folder) or find_label_file(folder))


def _part_sheets(folder: Path) -> dict[str, Path]:
    """Returns the CSV files that are named after a part, by their stems."""
    sheets = [file for file in possible_label_files(folder) if file.suffix.lower() in (".csv", ".tsv")]
    return {file.stem: file for file in sheets if standard_part(file.stem)}


def _refuse_possible_parts(root: Path, options: ReadOptions) -> None:
    """Refuses class folders that may be parts, or may hold parts. Their test images would be learned from."""
    if find_label_file(root) or options.for_old_run:
        return
    for folder, part in _named_folders(root).items():
        looks_like_a_part = _holds_classes(folder) or _HELD_OUT_NAME.fullmatch(folder.name)
        if looks_like_a_part and folder.name not in options.known_classes:
            raise UserError(
                f"{folder} may be a class, or the {'training' if part == TRAIN else part} part of {root}. If it is "
                "the part, give each part itself: with --labeled, --unlabeled and --test, or as data.path, "
                "data.unlabeled and data.test. If it is a class, rename it."
            )
    for folder in subfolders(root):
        inner_parts = set(_named_folders(folder).values())
        if TRAIN in inner_parts and len(inner_parts) > 1:
            raise _holds_own_parts(folder)


def _holds_own_parts(folder: Path) -> UserError:
    return UserError(
        f"{folder} holds parts of its own. If it is the data set, give it itself. If it is a class, put the classes "
        "inside the parts, or give a label file with a column `split`."
    )


def _find_parts(root: Path, options: ReadOptions) -> dict[str, Part]:
    # An empty `train` is kept, so that the error names it.
    unclaimed = {folder.name: folder for folder in subfolders(root) if folder.name == TRAIN or has_images(folder)}
    places = {}
    for part in (TRAIN, VALIDATION, TEST, UNLABELED):
        folder = unclaimed.pop(find_name(unclaimed, part, root) or "", None)
        sheet = _sheet_of_part(part, root, folder)
        if folder:
            places[part] = _place_of_folder(part, folder, sheet, shared_file=find_label_file(root))
        elif sheet:
            places[part] = Place(part, None, sheet)
    training = places.get(TRAIN, Place(TRAIN, None))
    if training.folder and len(_parts_with_classes(training.folder)) > 1 and not options.for_old_run:
        raise _holds_own_parts(training.folder)
    if all(place.folder for place in places.values()):  # or else the other folders hold the images of a label file
        places = places | {name: Place(name, folder) for name, folder in unclaimed.items()}

    parts: dict[str, Part] = {}
    for place in places.values():
        for name, found in parts_at(place, training, options).items():
            if parts.setdefault(name, found).origin != found.origin:
                raise UserError(f"Both {parts[name].origin} and {found.origin} are the {name} part. Give one itself.")
    return parts


def _sheet_of_part(part: str, root: Path, folder: Path | None) -> Path | None:
    """Beside class folders, several sheets such as `train_a.csv` and `train_b.csv` are about something else."""
    sheets = {name: file for name, file in _part_sheets(root).items() if standard_part(name) == part}
    if len(sheets) > 1 and folder and len(subfolders(folder)) > 1:
        return None
    return sheets.get(find_name(sheets, part, root) or "")


def _place_of_folder(part: str, folder: Path, sheet: Path | None = None, shared_file: Path | None = None) -> Place:
    """A label file inside the folder comes first. Beside bare training images, it may have any name."""
    folder = unwrap(folder, needs_two_classes=False)
    any_name = part == TRAIN and not sheet and not shared_file and not filled_subfolders(folder)
    file = find_label_file(folder, any_name) or sheet
    return Place(part, folder, file) if file else Place(part, folder, shared_file, shares_file=True)
