"""The state of a labeling session: the images, their labels, and the worker's latest predictions."""

import collections
import itertools
import logging
import secrets
import shlex
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from coaching_jax.apps.label.arguments import LabelArguments
from coaching_jax.apps.label.label_sheet import BLANK, Entry
from coaching_jax.apps.label.label_store import LabelStore
from coaching_jax.apps.label.query_strategy import QueryStrategy
from coaching_jax.apps.label.worker_process import Failed, FitFinished, ModelState, Snapshot, StartFit, WorkerMessage
from coaching_jax.data import labels
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.table import ImageTable, Mark
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import past_links

logger = logging.getLogger(__name__)

PAGE_SIZE = 48
MAX_NAME = 200  # characters
_CARDS_PER_REQUEST = 12


class LabelingSession:
    """Each public method answers a request of the page, and its caller must hold `lock`."""

    def __init__(self, arguments: LabelArguments, table: ImageTable, store: LabelStore, classes: Iterable[str]) -> None:
        self.lock = threading.RLock()
        self.name = secrets.token_hex(8)  # the page sends it back, since image numbers differ between sessions
        self.table = table
        self.strategy = QueryStrategy(table.paths)
        self.send: Callable[[Snapshot | StartFit], None] = lambda _: None
        self.finished: FitFinished | None = None
        self._arguments = arguments
        self._store = store
        self._paths = [past_links(path) for path in table.whole_paths()]
        self._number_of = {path: image for image, path in enumerate(self._paths)}
        self._classes: list[str] = []  # in the order of their keyboard keys. Some may have no label yet
        self._model = ModelState()
        self._sent_version = -1
        self._file_error = ""
        self._worker_error = ""
        self._has_worker = True
        self._is_fitting = False
        self._update_classes()
        self._classes = list(dict.fromkeys([*map(self.add_class, classes), *self._classes]))

    def sync(self) -> None:
        """Reads what other programs have saved, and sends the labels to the worker if they have changed."""
        try:
            self._store.merge_other_saves()
            self._file_error = ""
        except (UserError, OSError) as error:
            self._file_error = f"No label can be saved until this is fixed: {error}"
        if self._store.version != self._sent_version:
            self._sent_version = self._store.version
            self._update_classes()
            self.send(self._snapshot())

    def receive(self, message: WorkerMessage | None) -> None:
        """Takes a message from the worker. It runs on another thread, and takes the lock itself."""
        with self.lock:
            if isinstance(message, ModelState):
                self._model = message
                return
            self._is_fitting = False
            if isinstance(message, FitFinished):
                self.finished = message
            elif isinstance(message, Failed):
                logger.warning("Warning: %s", message.reason)
                self._worker_error = message.reason
            else:
                self._has_worker = False

    def state(self) -> dict[str, Any]:
        entries = self._store.entries.values()
        counts = collections.Counter(entry.label for entry in entries)
        model = self._model
        error = self._worker_error
        if not self._has_worker:
            error = f"The model has stopped learning, and your labels are still saved. {error}"
        return {
            "session": self.name,
            "file": self._arguments.labels,
            "images": len(self.table),
            "encoded": model.num_encoded + len(model.unusable),
            "labeled": len(entries) - counts[""],
            "turn": len(entries),
            "learned_from": model.num_labels,
            "classes": [{"name": name, "count": counts[name]} for name in self._classes],
            "accuracy": model.accuracy,
            "changed_share": model.changed_share,
            "suspects": len(self._suspects()),
            "notices": self._store.notices,
            "error": self._file_error or error,
            "is_fitting": self._is_fitting,
            "finished": self.finished and fit_summary(self.finished),
        }

    def next_cards(self, held: Iterable[int], turn: int) -> list[dict[str, Any]]:
        """Returns the next images to label, apart from those that the page already holds."""
        taken = {*self._entries(), *self._model.unusable, *held}
        queries = self.strategy.queries(self._model.suggestions, taken, turn)
        return self.cards(itertools.islice(queries, _CARDS_PER_REQUEST))

    def cards(self, images: Iterable[int]) -> list[dict[str, Any]]:
        return [self._card(self._checked(image)) for image in images]

    def view(self, name: str, of_class: str, offset: int) -> dict[str, Any]:
        """Returns one page of a grid."""
        entries = self._entries()
        if name == "guesses":
            images = self._unanswered(self._predicted_as(of_class))
        elif name == "labels":
            images = [image for image in reversed(entries) if of_class in ("", entries[image].label)]
        elif name == "suspects":
            images = self._suspects()
        elif name == "outliers":
            images = self._unanswered(self._model.outliers)
        else:
            raise UserError(f"There is no view {name!r}.")
        return {"total": len(images), "cards": self.cards(images[offset : offset + PAGE_SIZE])}

    def label(self, changes: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Applies the changes, and returns the changes that would undo them.

        A change has an `image`, and a `label`, a `status` or neither. It may say what the label `was` on the page.
        It is then dropped if the image has been given another label since.
        """
        self._store.merge_other_saves()
        wanted = {}
        for change in changes:
            image = self._checked(change["image"])
            path = self._paths[image]
            now = self._store.entries.get(path, BLANK)
            entry = self._entry_of(change, now)
            if now.label in ("", entry.label, change.get("was", now.label)):
                wanted[path] = entry
            else:
                self._store.notify(f"{self.table.paths[image]} was labeled {now.label!r} elsewhere, and stays so.")
        return self._change(wanted)

    def add_class(self, name: str) -> str:
        name = self._class_name(name)
        if name not in self._classes:
            self._classes.append(name)
        return name

    def rename(self, old: str, new: str) -> dict[str, Any]:
        """Renames a class, or merges it into the class `new`. Returns the name, and the changes that would undo it."""
        if old not in self._classes:
            raise UserError(f"There is no class {old!r}.")
        self._store.merge_other_saves()
        new = self._class_name(new, ignoring=old)
        entries = self._store.entries.items()
        undo = self._change({path: entry._replace(label=new) for path, entry in entries if entry.label == old})
        if new != old and new in self._classes:
            self._classes.remove(old)
        else:
            self._classes[self._classes.index(old)] = new
        return {"name": new, "undo": undo}

    def finish(self) -> dict[str, Any]:
        if not self._has_worker:
            command = self._arguments.fit_command()
            raise UserError(f"The model has stopped learning. Stop this command, and run: {command}")
        if len({entry.label for entry in self._store.entries.values()} - {""}) < 2:
            raise UserError("Label images of two classes first.")
        if not self._is_fitting and not self.finished:
            self._is_fitting = True
            self._worker_error = ""
            self.send(StartFit(self._arguments.new_workdir()))
        return {}

    def _entry_of(self, change: Mapping[str, Any], now: Entry) -> Entry:
        status = change.get("status") or ""
        if status not in ("", Mark.SKIPPED, Mark.NONE_OF_THESE):
            raise UserError(f"There is no status {status!r}.")
        if status or not change.get("label"):
            return Entry(status=status)
        if change.get("chosen") in ("", Mark.RANDOM, Mark.SUGGESTED):  # an undo restores the earlier mark
            chosen = change["chosen"]
        elif now.label:
            chosen = now.chosen
        else:
            chosen = Mark.RANDOM if change["image"] in self.strategy.reserved else Mark.SUGGESTED
        return Entry(self._class_name(change["label"]), str(chosen))

    def _change(self, wanted: Mapping[str, Entry]) -> list[dict[str, Any]]:
        if self._is_fitting or self.finished:
            raise UserError("The fit has begun, so the labels can no longer change.")
        before = self._store.change(wanted)
        known = {path: entry for path, entry in before.items() if path in self._number_of}
        return [{"image": self._number_of[path], **entry._asdict()} for path, entry in known.items()]

    def _entries(self) -> dict[int, Entry]:
        """Returns the entries of the images in this folder. The file may have others."""
        return {self._number_of[path]: entry for path, entry in self._store.entries.items() if path in self._number_of}

    def _snapshot(self) -> Snapshot:
        entries = self._entries()

        def marked(mark: Mark) -> frozenset[int]:
            return frozenset(image for image, entry in entries.items() if mark in (entry.chosen, entry.status))

        named = {image: entry.label for image, entry in entries.items() if entry.label}
        return Snapshot(named, marked(Mark.RANDOM), marked(Mark.SKIPPED), marked(Mark.NONE_OF_THESE))

    def _card(self, image: int) -> dict[str, Any]:
        """Returns what the page shows of an image. A random draw has no guess, which could bias its label."""
        entry = self._store.entries.get(self._paths[image], BLANK)
        is_random = image in self.strategy.reserved and not entry.label
        card = {"image": image, "name": self.table.paths[image], "is_random": is_random, **entry._asdict()}
        model = self._model
        if entry.label and image in model.suspects:
            card["guess"] = model.suspects[image]
        elif not entry.label and not is_random and model.classes and model.predictions[image] != NO_LABEL:
            guess = model.classes[model.predictions[image]]
            if guess in self._classes:  # it may have been renamed since the model was trained
                card |= {"guess": guess, "confidence": float(model.confidences[image])}
        return card

    def _predicted_as(self, name: str) -> list[int]:
        """Returns the images that the model takes for this class, the most confident first."""
        model = self._model
        if name not in model.classes:
            return []
        images = np.flatnonzero(model.predictions == model.classes.index(name))
        return images[np.argsort(-model.confidences[images], kind="stable")].tolist()

    def _unanswered(self, images: Iterable[int]) -> list[int]:
        """Leaves out the images that have an entry, and those reserved for random draws."""
        excluded = self.strategy.reserved.union(self._entries())
        return [image for image in images if image not in excluded]

    def _suspects(self) -> list[int]:
        entries = self._store.entries
        suspects = self._model.suspects.items()
        return [image for image, guess in suspects if entries.get(self._paths[image], BLANK).label not in ("", guess)]

    def _update_classes(self) -> None:
        """Adds the label file's classes. A class that a spreadsheet has respelled keeps its keyboard key."""
        used = dict.fromkeys(entry.label for entry in self._store.entries.values() if entry.label)
        spelling = {labels.plain(name): name for name in used}
        known = (spelling.get(labels.plain(name), name) for name in self._classes)
        self._classes = list(dict.fromkeys([*known, *used]))

    def _class_name(self, text: str, ignoring: str = "") -> str:
        """Checks a class's name. If a known class differs from it only in case, it returns that class's name."""
        name = labels.class_name(text, "The class")
        if name is None or len(name) > MAX_NAME or labels.is_list(name):
            raise UserError(f"{text[:MAX_NAME]!r} cannot name a class.")
        others = (other for other in self._classes if other != ignoring)
        return next((other for other in others if labels.plain(other) == labels.plain(name)), name)

    def _checked(self, image: Any) -> int:
        if type(image) is not int or not 0 <= image < len(self.table):
            raise UserError(f"There is no image {image!r}.")
        return image


def fit_summary(finished: FitFinished) -> dict[str, Any]:
    """Returns what the page and the terminal show at the end: the verdict, and commands that use the model."""
    model = shlex.quote(finished.workdir)
    commands = [
        f"coaching predict {model} IMAGES > predicted.csv",
        f"coaching distill {model} --workdir={shlex.quote(f'{finished.workdir}_small')}",
        f"coaching export {model} --format=onnx --output=classifier.onnx",
    ]
    return {"workdir": finished.workdir, "verdict": finished.verdict, "commands": commands}
