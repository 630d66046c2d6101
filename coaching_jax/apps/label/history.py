"""The one rule for every change to the labels and the classes.

The history is a list of steps, and a revision is the number of steps so far. Each change says which revision it saw.
It is refused if someone else has touched any of its images or classes since. A spreadsheet's save is a step too, and
so is an undo, which saw the revision of the step that it takes back.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from coaching_jax.apps.label.class_keys import Classes, KeyFile, keys_for, with_change
from coaching_jax.apps.label.label_sheet import BLANK, Entry
from coaching_jax.apps.label.label_store import LabelStore
from coaching_jax.data import labels
from coaching_jax.support.errors import UserError

_OTHER_PROGRAM = None  # as the author of a step


@dataclasses.dataclass(frozen=True)
class Edit:
    description: str  # such as "the label 'cat' for a.jpg"
    entries: Mapping[str, Entry] = dataclasses.field(default_factory=dict)  # by the images' absolute paths
    classes: Classes = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Step:
    revision: int  # the first that includes it
    tab: str | None
    edit: Edit
    inverse: Edit
    undoes: "Step | None" = None
    is_undone: bool = False
    can_be_undone: bool = True

    @functools.cached_property
    def class_names(self) -> set[str]:
        names = (*self.edit.classes.values(), *self.inverse.classes.values())
        return {labels.plain(name) for name in names if name}


class Outcome(NamedTuple):
    edit: Edit | None = None  # if it was saved
    refusal: str = ""


class History:
    """Every change to `store` and `classes` goes through here. It is not thread-safe."""

    def __init__(self, store: LabelStore, given_classes: Sequence[str]) -> None:
        self.store = store
        self._key_file = KeyFile(store.file, given_classes)
        classes = self._key_file.read(store.is_new)
        self.classes = with_change(classes, keys_for(classes, _names(store.entries)))
        self._key_file.write(self.classes)
        self._steps: list[Step] = []
        self._outcomes: dict[str, Outcome] = {}

    @property
    def revision(self) -> int:
        return len(self._steps)

    def once(self, request: str, change: Callable[[], Edit]) -> Outcome:
        """Makes the change that has this id. A repeated request gets the first one's outcome, even a refusal."""
        if request not in self._outcomes:
            try:
                self.catch_up()
                self._outcomes[request] = Outcome(change())
            except (UserError, OSError) as error:
                self._outcomes[request] = Outcome(refusal=str(error))
        return self._outcomes[request]

    def apply(self, tab: str, saw: int, edit: Edit) -> Edit:
        """A tab has seen its own steps, since it shows them before they are saved."""
        step = self._next_step(tab, edit)
        self._check(step, [other for other in self._since(saw) if other.tab != tab])
        self._save(step)
        return edit

    def undo(self, tab: str, revision: int | None) -> Edit:
        """Takes back the tab's last step, which must be the one of this revision."""
        last = self.last_step(tab)
        if last is None or last.revision != revision:
            raise UserError("This tab has no such change to take back.")
        step = self._next_step(tab, last.inverse)
        try:
            self._check(step, list(self._since(last.revision)))
        except UserError:
            last.can_be_undone = False  # or it would block the steps before it. After a failed write, it stays
            raise
        step.undoes = last
        self._save(step)
        last.is_undone = True
        last.can_be_undone = step.can_be_undone = False
        return last.inverse

    def last_step(self, tab: str) -> Step | None:
        return next((step for step in reversed(self._steps) if step.tab == tab and step.can_be_undone), None)

    def catch_up(self) -> None:
        """Records what another program has saved as a step."""
        before = self.store.entries
        self.store.merge_other_saves()
        after = self.store.entries
        if after is before:
            return
        changed = [image for image in {**before, **after} if before.get(image) != after.get(image)]
        entries = {image: after.get(image, BLANK) for image in changed}
        edit = Edit("another program's save", entries, keys_for(self.classes, _names(after)))
        self._record(self._next_step(_OTHER_PROGRAM, edit))  # its inverse is never used
        if edit.classes:
            self._key_file.write(self.classes)

    def _next_step(self, tab: str | None, edit: Edit) -> Step:
        entries = {image: self.store.entries.get(image, BLANK) for image in edit.entries}
        classes = {key: self.classes.get(key, "") for key in edit.classes}
        return Step(self.revision + 1, tab, edit, inverse=Edit(edit.description, entries, classes))

    def _since(self, revision: int) -> Iterator[Step]:
        """Yields the later steps. One that was both made and taken back since has changed nothing."""
        if not 0 <= revision <= self.revision:
            raise UserError(f"There is no revision {revision}.")
        for step in self._steps[revision:]:
            if not step.is_undone and not (step.undoes and step.undoes.revision > revision):
                yield step

    def _check(self, step: Step, unseen: Sequence[Step]) -> None:
        edit = step.edit
        for other in reversed(unseen):
            author = {_OTHER_PROGRAM: "Another program", step.tab: "This tab"}.get(other.tab, "Another tab")
            if images := other.edit.entries.keys() & edit.entries.keys():
                image = min(images)
                now = _in_words(self.store.entries.get(image, BLANK))
                raise UserError(f"{author} has changed {Path(image).name} meanwhile. It is now {now}.")
            if other.edit.classes.keys() & edit.classes.keys() or other.class_names & step.class_names:
                raise UserError(f"{author} has changed the classes meanwhile.")
        # Nor may a label be left without its class.
        kept = set(with_change(self.classes, edit.classes).values())
        entries = {**self.store.entries, **edit.entries} if edit.classes else edit.entries
        if orphaned := _names(entries).keys() - kept:
            name = min(orphaned)
            has_labels = name in self.classes.values()
            raise UserError(f"The class {name!r} has labels." if has_labels else f"There is no class {name!r} now.")

    def _save(self, step: Step) -> None:
        edit = step.edit
        if edit.classes:
            self._key_file.write(with_change(self.classes, edit.classes))
        try:
            if edit.entries:
                self.store.change(edit.entries)
        except (UserError, OSError):
            if edit.classes:
                self._key_file.write(self.classes)
            raise
        self._record(step)

    def _record(self, step: Step) -> None:
        self.classes = with_change(self.classes, step.edit.classes)
        self._steps.append(step)


def _names(entries: Mapping[str, Entry]) -> dict[str, None]:
    """Returns the classes that have labels, in the order of the file."""
    return dict.fromkeys(entry.label for entry in entries.values() if entry.label)


def _in_words(entry: Entry) -> str:
    if entry.label:
        return f"labeled {entry.label!r}"
    return {"": "unlabeled", "skipped": "skipped", "none_of_these": "marked 'none of these'"}[entry.status]
