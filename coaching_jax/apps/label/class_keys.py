"""Keeps each class on its keyboard key from one session to the next. A class without labels is stored only here."""

import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from coaching_jax.data import labels
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_stored
from coaching_jax.support.paths import write_whole

FORMAT_VERSION = 1

Classes = Mapping[int, str]  # names by the number of their key. In a change, a blank name frees the key


class KeyFile:
    """A hidden file beside the label file. `given` are the names of --classes."""

    def __init__(self, label_file: Path, given: Sequence[str]) -> None:
        self._label_file = label_file.resolve()
        self._file = self._label_file.with_name(f".{self._label_file.name}.keys.json")
        self._given = list(given)

    def read(self, is_new: bool) -> Classes:
        """Returns the stored classes, unless the label file `is_new`, and those that are given for the first time."""
        classes: Classes = {}
        given_before = []
        if self._file.exists() and not is_new:
            try:
                stored = read_stored(self._file, FORMAT_VERSION)
                classes = {key: name for key, name in enumerate(stored["classes"]) if name}
                given_before = stored["given"]
            except UserError as error:
                raise UserError(f"{error} It holds only the classes' keys, and can be deleted.") from error
        known = {labels.plain(name) for name in (*classes.values(), *given_before)}  # some are renamed or removed now
        new = {labels.plain(name): name for name in self._given if labels.plain(name) not in known}
        self._given = list(dict.fromkeys([*given_before, *self._given]))
        return {**classes, **on_free_keys(classes, new.values())}

    def write(self, classes: Classes) -> None:
        names = [classes.get(key, "") for key in range(max(classes, default=-1) + 1)]
        content = {"format_version": FORMAT_VERSION, "classes": names, "given": self._given}
        write_whole(self._file, json.dumps(content).encode(), access_of=self._label_file)


def on_free_keys(classes: Classes, names: Iterable[str]) -> Classes:
    free = (key for key in itertools.count() if key not in classes)
    return dict(zip(free, names, strict=False))


def keys_for(classes: Classes, used: Collection[str]) -> Classes:
    """Returns the change that gives every name in `used` a key. A class that has been respelled keeps its own."""
    unused = {labels.plain(name): key for key, name in classes.items() if name not in used}
    known = set(classes.values())
    lacking = [name for name in used if name not in known]
    respelled = {unused[labels.plain(name)]: name for name in lacking if labels.plain(name) in unused}
    return {**respelled, **on_free_keys(classes, (name for name in lacking if name not in respelled.values()))}


def with_change(classes: Classes, change: Classes) -> Classes:
    return {key: name for key, name in sorted({**classes, **change}.items()) if name}
