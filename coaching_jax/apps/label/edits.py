"""Says what each kind of change would do to the labels and the classes. `History` decides whether it may."""

import itertools
from collections.abc import Mapping, Sequence

from coaching_jax.apps.label.class_keys import Classes, on_free_keys
from coaching_jax.apps.label.folder import Folder
from coaching_jax.apps.label.history import Edit
from coaching_jax.apps.label.label_sheet import CONFIRMED, Entry
from coaching_jax.data import labels
from coaching_jax.data.table import Mark
from coaching_jax.support.errors import UserError

MAX_NAME = 200  # characters
_STATUSES = {Mark.SKIPPED.value: "the skip of", Mark.NONE_OF_THESE.value: "'none of these' for"}


def label(folder: Folder, images: Sequence[int], name: str, view: str) -> Edit:
    """`view` is the one in which the user saw the images."""
    if not name:
        raise UserError("A label needs a class.")
    entries: dict[int, Entry] = {}
    for image in images:
        now = folder.entry(image)
        is_drawn = view == "label" and image in folder.strategy.reserved
        if is_drawn:
            entries = _passed_draws(folder, image) | entries
        chosen = now.chosen if now.label else Mark.RANDOM.value if is_drawn else Mark.SUGGESTED.value
        is_confirmed = view == "suspects" or now.label == name
        entries[image] = Entry(name, chosen, CONFIRMED if is_confirmed else "")
    description = f"the label {name!r} for {_named(folder, images)}"
    return Edit(description, {folder.paths[image]: entry for image, entry in entries.items()})


def mark(folder: Folder, images: Sequence[int], status: str) -> Edit:
    if status not in _STATUSES:
        raise UserError(f"There is no status {status!r}.")
    description = f"{_STATUSES[status]} {_named(folder, images)}"
    return Edit(description, {folder.paths[image]: Entry(status=status) for image in images})


def add_class(classes: Classes, text: str) -> Edit:
    name = _class_name(text)
    if (key := _key_like(classes, name)) is not None:
        raise UserError(f"There is a class {classes[key]!r} already.")
    return Edit(f"the new class {name!r}", classes=on_free_keys(classes, [name]))


def remove_class(classes: Classes, name: str) -> Edit:
    return Edit(f"the removal of the class {name!r}", classes={_key_of(classes, name): ""})


def rename_class(classes: Classes, entries: Mapping[str, Entry], old: str, text: str) -> Edit:
    """Renames a class, or merges it into the other class that `text` names."""
    key = _key_of(classes, old)
    new = _class_name(text)
    target = _key_like({other: name for other, name in classes.items() if other != key}, new)
    if target is None:
        description = f"the renaming of {old!r} to {new!r}"
        keys = {key: new}
    else:
        new = classes[target]
        description = f"the merge of {old!r} into {new!r}"
        keys = {key: "", target: new}  # the target is listed so that an unseen change to it counts
    return Edit(
        description, {path: entry._replace(label=new) for path, entry in entries.items() if entry.label == old}, keys
    )


def _passed_draws(folder: Folder, drawn: int) -> dict[int, Entry]:
    """Returns the earlier draws that were labeled in a grid before their turn, now marked as random.

    They are the unusual images. To count them all at once, or never, would bias the accuracy.
    """
    earlier = itertools.takewhile(lambda image: image != drawn, folder.strategy.draws)
    entries = {image: folder.entry(image) for image in earlier}
    passed = {image: entry for image, entry in entries.items() if entry.chosen == Mark.SUGGESTED}
    return {image: entry._replace(chosen=Mark.RANDOM.value) for image, entry in passed.items()}


def _named(folder: Folder, images: Sequence[int]) -> str:
    return folder.names[images[0]] if len(images) == 1 else f"{len(images):,} images"


def _class_name(text: str) -> str:
    name = labels.class_name(text, "The class")
    if name is None or len(name) > MAX_NAME or labels.is_list(name):
        raise UserError(f"{text[:MAX_NAME]!r} cannot name a class.")
    return name


def _key_of(classes: Classes, name: str) -> int:
    for key, other in classes.items():
        if other == name:
            return key
    raise UserError(f"There is no class {name!r} now.")


def _key_like(classes: Classes, name: str) -> int | None:
    """Finds the class that a label file could not tell from this one, such as Cat for cat."""
    return next((key for key, other in classes.items() if labels.plain(other) == labels.plain(name)), None)
