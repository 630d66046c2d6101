"""One sitting: the images, their labels, and the learner's newest advice. Each public method answers a request."""

import collections
import itertools
import logging
import secrets
import shlex
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from coaching_jax.apps.label.background import News
from coaching_jax.apps.label.dealing import Dealer
from coaching_jax.apps.label.label_sheet import BLANK, Entry
from coaching_jax.apps.label.label_store import LabelStore
from coaching_jax.apps.label.messages import Advice, Failed, Finish, Finished, Snapshot
from coaching_jax.apps.label.opening import Opening
from coaching_jax.data import labels
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.table import ImageTable, Mark
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links

logger = logging.getLogger(__name__)

PAGE_SIZE = 48
MAX_NAME = 200  # characters
_DEALT = 12


class Sitting:
    """Its caller holds `lock`."""

    def __init__(self, opening: Opening, table: ImageTable, store: LabelStore, classes: Iterable[str]) -> None:
        self.lock = threading.RLock()
        self.name = secrets.token_hex(8)  # an image's number means nothing in another sitting
        self.table = table
        self.dealer = Dealer(table.paths)
        self.send: Callable[[Snapshot | Finish], None] = lambda _: None
        self.finished: Finished | None = None
        self._opening = opening
        self._store = store
        self._paths = [past_links(path) for path in table.whole_paths()]
        self._number_of = {path: image for image, path in enumerate(self._paths)}
        self._classes: list[str] = []  # in the order of their keys, and with those that have no label yet
        self._advice = Advice()
        self._sent_version = -1
        self._file_trouble = ""
        self._learner_trouble = ""
        self._has_learner = True
        self._is_fitting = False
        self._note_classes()
        self._classes = list(dict.fromkeys([*map(self.add_class, classes), *self._classes]))

    def keep_up(self) -> None:
        """With what other programs have saved. And the learner gets the labels, if they have changed."""
        try:
            self._store.take_in_other_saves()
            self._file_trouble = ""
        except (UserError, OSError) as error:
            self._file_trouble = f"No label can be saved until this is mended: {error}"
        if self._store.version != self._sent_version:
            self._sent_version = self._store.version
            self._note_classes()
            self.send(self._snapshot())

    def hear(self, news: News | None) -> None:
        with self.lock:
            if isinstance(news, Advice):
                self._advice = news
                return
            self._is_fitting = False
            if isinstance(news, Finished):
                self.finished = news
            elif isinstance(news, Failed):
                logger.warning("Warning: %s", news.reason)
                self._learner_trouble = news.reason
            else:
                self._has_learner = False

    def state(self) -> dict[str, Any]:
        entries = self._store.entries.values()
        counts = collections.Counter(entry.label for entry in entries)
        advice = self._advice
        trouble = self._learner_trouble
        if not self._has_learner:
            trouble = f"The model has stopped learning, and your labels are still saved. {trouble}"
        return {
            "sitting": self.name,
            "file": self._opening.labels,
            "images": len(self.table),
            "encoded": advice.encoded + len(advice.passed_over),
            "labeled": len(entries) - counts[""],
            "turn": len(entries),
            "learned_from": advice.labels,
            "classes": [{"name": name, "count": counts[name]} for name in self._classes],
            "accuracy": advice.accuracy,
            "changed_share": advice.changed_share,
            "suspects": len(self._suspects()),
            "notices": self._store.notices,
            "trouble": self._file_trouble or trouble,
            "is_fitting": self._is_fitting,
            "finished": self.finished and ending(self.finished),
        }

    def next_cards(self, held: Iterable[int], turn: int) -> list[dict[str, Any]]:
        """`held` are those that the page has already."""
        taken = {*self._entries(), *self._advice.passed_over, *held}
        cards = self.dealer.deal(self._advice.suggestions, taken, turn)
        return [self._card(card.image) for card in itertools.islice(cards, _DEALT)]

    def cards(self, images: Iterable[int]) -> list[dict[str, Any]]:
        return [self._card(self._checked(image)) for image in images]

    def view(self, name: str, of_class: str, offset: int) -> dict[str, Any]:
        """One page of a grid."""
        entries = self._entries()
        if name == "guesses":
            images = self._guessed(of_class, entries)
        elif name == "labels":
            images = [image for image in reversed(entries) if of_class in ("", entries[image].label)]
        elif name == "suspects":
            images = self._suspects()
        elif name == "unlike":
            images = [
                image for image in self._advice.unlike if image not in entries and image not in self.dealer.reserved
            ]
        else:
            raise UserError(f"There is no view {name!r}.")
        return {"total": len(images), "cards": self.cards(images[offset : offset + PAGE_SIZE])}

    def label(self, changes: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Each has an `image`, and a `label` or a `status` or neither. Returns the changes that would undo them.

        One that says what the label `was` on the page leaves alone another label that the image has got since.
        """
        self._store.take_in_other_saves()
        wanted = {}
        for change in changes:
            path = self._paths[self._checked(change["image"])]
            now = self._store.entries.get(path, BLANK)
            entry = self._entry_of(change, now)
            if now.label in ("", entry.label, change.get("was", now.label)):
                wanted[path] = entry
            else:
                self._store.tell(
                    f"{self.table.paths[change['image']]} was labeled {now.label!r} elsewhere, and stays so."
                )
        return self._change(wanted)

    def add_class(self, name: str) -> str:
        name = self._spelled(name)
        self._classes += [name] * (name not in self._classes)
        return name

    def rename(self, old: str, new: str) -> dict[str, Any]:
        """Onto the name of another class, it merges the two. Returns the name, and the changes that would undo it."""
        if old not in self._classes:
            raise UserError(f"There is no class {old!r}.")
        self._store.take_in_other_saves()
        new = self._spelled(new, but=old)
        entries = self._store.entries.items()
        undoing = self._change({path: entry._replace(label=new) for path, entry in entries if entry.label == old})
        place = self._classes.index(old)
        self._classes[place : place + 1] = [new] * (new == old or new not in self._classes)
        return {"name": new, "undo": undoing}

    def finish(self) -> None:
        if not self._has_learner:
            raise UserError(f"The model has stopped learning. Stop this command, and run: {fit_command(self._opening)}")
        if len({entry.label for entry in self._store.entries.values()} - {""}) < 2:
            raise UserError("Label images of two classes first.")
        if not self._is_fitting and not self.finished:
            self._is_fitting = True
            self._learner_trouble = ""
            self.send(Finish(self._opening.new_workdir()))

    def _entry_of(self, change: Mapping[str, Any], now: Entry) -> Entry:
        status = change.get("status") or ""
        if status not in ("", Mark.SKIPPED, Mark.NONE_OF_THESE):
            raise UserError(f"There is no status {status!r}.")
        if status or not change.get("label"):
            return Entry(status=status)
        chosen = now.chosen if now.label else Mark.RANDOM if change["image"] in self.dealer.reserved else Mark.SUGGESTED
        if change.get("chosen") in ("", Mark.RANDOM, Mark.SUGGESTED):  # as it was, in an undoing
            chosen = change["chosen"]
        return Entry(self._spelled(change["label"]), str(chosen))

    def _change(self, wanted: Mapping[str, Entry]) -> list[dict[str, Any]]:
        if self._is_fitting or self.finished:
            raise UserError("The fit has begun, and would not have it.")
        before = self._store.change(wanted)
        known = {path: entry for path, entry in before.items() if path in self._number_of}
        return [{"image": self._number_of[path], **entry._asdict()} for path, entry in known.items()]

    def _entries(self) -> dict[int, Entry]:
        """Of the images in this folder. The file may have others."""
        return {self._number_of[path]: entry for path, entry in self._store.entries.items() if path in self._number_of}

    def _snapshot(self) -> Snapshot:
        entries = self._entries()

        def marked(mark: Mark) -> frozenset[int]:
            return frozenset(image for image, entry in entries.items() if mark in (entry.chosen, entry.status))

        named = {image: entry.label for image, entry in entries.items() if entry.label}
        return Snapshot(named, marked(Mark.RANDOM), marked(Mark.SKIPPED), marked(Mark.NONE_OF_THESE))

    def _card(self, image: int) -> dict[str, Any]:
        entry = self._store.entries.get(self._paths[image], BLANK)
        is_random = image in self.dealer.reserved and not entry.label
        card = {"image": image, "name": self.table.paths[image], "is_random": is_random, **entry._asdict()}
        advice = self._advice
        if image in advice.suspects and entry.label:
            return card | {"guess": advice.suspects[image]}
        if is_random or entry.label or advice.guesses is None or advice.guesses[image] == NO_LABEL:
            return card
        assert advice.confidences is not None
        guess = advice.classes[advice.guesses[image]]
        return card | (
            {"guess": guess, "confidence": float(advice.confidences[image])} if guess in self._classes else {}
        )

    def _guessed(self, name: str, entries: Mapping[int, Entry]) -> list[int]:
        """The surest first."""
        advice = self._advice
        if advice.guesses is None or advice.confidences is None or name not in advice.classes:
            return []
        images = np.flatnonzero(advice.guesses == advice.classes.index(name))
        surest_first = images[np.argsort(-advice.confidences[images], kind="stable")].tolist()
        return [image for image in surest_first if image not in entries and image not in self.dealer.reserved]

    def _suspects(self) -> list[int]:
        entries = self._store.entries
        suspects = self._advice.suspects.items()
        return [image for image, guess in suspects if entries.get(self._paths[image], BLANK).label not in ("", guess)]

    def _note_classes(self) -> None:
        """One that a spreadsheet has spelled anew keeps its key."""
        used = dict.fromkeys(entry.label for entry in self._store.entries.values() if entry.label)
        spelling = {labels.plain(name): name for name in used}
        known = (spelling.get(labels.plain(name), name) for name in self._classes)
        self._classes = list(dict.fromkeys([*known, *used]))

    def _spelled(self, text: str, but: str = "") -> str:
        """As a class that it differs from only in case, since a label file may not have both."""
        name = labels.class_name(text, "The class")
        if name is None or len(name) > MAX_NAME or name.startswith(labels.OPENS_A_LIST):
            raise UserError(f"{text[:MAX_NAME]!r} cannot name a class.")
        others = (other for other in self._classes if other != but)
        return next((other for other in others if labels.plain(other) == labels.plain(name)), name)

    def _checked(self, image: Any) -> int:
        if type(image) is not int or not 0 <= image < len(self.table):
            raise UserError(f"There is no image {image!r}.")
        return image


def ending(finished: Finished) -> dict[str, Any]:
    model = shlex.quote(finished.workdir)
    commands = [
        f"coaching predict {model} IMAGES > predicted.csv",
        f"coaching distill {model} --workdir={shlex.quote(f'{finished.workdir}_small')}",
        f"coaching export {model} --format=onnx --output=classifier.onnx",
    ]
    return {"workdir": finished.workdir, "verdict": finished.verdict, "commands": commands}


def fit_command(opening: Opening) -> str:
    flags = {"labeled": opening.labels, "unlabeled": opening.folder, "workdir": opening.new_workdir()}
    flags |= {f"config.{key}": value for key, value in opening.overrides.items()}
    return shlex.join(["coaching", "fit", *(f"--{name}={value}" for name, value in flags.items())])
