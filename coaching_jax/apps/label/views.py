"""What the page shows: its queue, its grids and its classes, from the labels and the worker's latest predictions."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

from coaching_jax.apps.label.folder import Folder
from coaching_jax.apps.label.history import History
from coaching_jax.apps.label.label_sheet import BLANK, CONFIRMED, Entry
from coaching_jax.apps.label.query_strategy import TabQueues
from coaching_jax.apps.label.worker_process import ModelState
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.table import Mark
from coaching_jax.support.errors import UserError

PAGE_SIZE = 48
_IN_THE_POOL = (BLANK, Entry(status=Mark.SKIPPED))
_STOPPED = "The model has stopped learning."


class Views:
    """An answer with no cards says why in `empty`."""

    def __init__(self, folder: Folder, history: History) -> None:
        self.model = ModelState()
        self.has_worker = True
        self._folder = folder
        self._history = history
        self._queues = TabQueues(folder.strategy)

    def classes(self) -> list[dict[str, Any]]:
        counts = collections.Counter(entry.label for entry in self._history.store.entries.values())
        return [{"key": key, "name": name, "count": counts[name]} for key, name in self._history.classes.items()]

    def queue(self, tab: str, held: Iterable[int], unsaved: Iterable[int]) -> dict[str, Any]:
        """Returns the next images to label. The tab has answered the `unsaved` ones, and their changes will follow."""
        answered = {*self._folder.entries(), *map(self._folder.checked, unsaved)}
        taken = answered | self.model.unusable
        held = [self._folder.checked(image) for image in held]
        images = self._queues.refill(tab, held, self.model.suggestions, taken, turn=len(answered))
        empty = "No image is left to label. Finish and fit, or look over your labels."
        if len(taken) < len(self._folder.paths):
            empty = "The last images to label are open in another tab."
        return {"cards": self.cards(images), "empty": empty}

    def leave_queue(self, tab: str) -> dict[str, Any]:
        self._queues.release(tab)
        return {}

    def grid(self, name: str, of_class: str, offset: int) -> dict[str, Any]:
        """Returns one page of a grid."""
        entries = self._folder.entries()
        no_model = self.why_no_model()
        if name == "guesses":
            excluded = self._folder.strategy.reserved.union(entries)
            images = [image for image in self._predicted_as(of_class) if image not in excluded]
            empty = no_model or self._why_no_guesses(of_class)
        elif name == "labels":
            images = [image for image in reversed(entries) if of_class in ("", entries[image].label)]
            empty = f"No image in this folder has {f'the label {of_class!r}' if of_class else 'a label'}."
        elif name == "suspects":
            images = self.suspects()
            empty = no_model or "No label is suspect."
        elif name == "outliers":
            images = [image for image in self.model.outliers if entries.get(image, BLANK) in _IN_THE_POOL]
            is_behind = bool(self.model.outliers)
            empty = no_model or ("The model is looking for more." if is_behind else "No unlabeled image is left.")
        else:
            raise UserError(f"There is no view {name!r}.")
        if name != "labels" and not self.has_worker:
            empty = _STOPPED
        return {"total": len(images), "cards": self.cards(images[offset : offset + PAGE_SIZE]), "empty": empty}

    def cards(self, images: Iterable[int]) -> list[dict[str, Any]]:
        return [self._card(image) for image in images]

    def suspects(self) -> list[int]:
        return [image for image in self.model.suspects if self._is_suspect(image)]

    def why_no_model(self) -> str:
        """Returns a blank if there is a model."""
        if self.model.classes:
            return ""
        if not self.has_worker:
            return _STOPPED
        entries = self._folder.entries().items()
        if len({entry.label for image, entry in entries if image not in self.model.unusable} - {""}) < 2:
            return "The model starts once two classes have a label."
        return "The model is learning from your first labels."

    def _why_no_guesses(self, name: str) -> str:
        if name in self.model.classes:
            return f"No guess of {name!r} is left to confirm. The images that are reserved for random draws get none."
        if any(entry.label == name for entry in self._folder.entries().values()):
            return f"The model has not learned {name!r} yet."
        return f"The model needs a label of {name!r} before it can guess it."

    def _card(self, image: int) -> dict[str, Any]:
        """Returns what the page shows of an image. A random draw has no guess, which could bias its label."""
        entry = self._folder.entry(image)
        is_random = entry.chosen == Mark.RANDOM if entry.label else image in self._folder.strategy.reserved
        card = {"image": image, "name": self._folder.names[image], "is_random": is_random, **entry._asdict()}
        guess = {} if is_random else self._guess(image, entry)
        is_known = guess.get("guess") in self._history.classes.values()  # it may have been renamed since
        return card | guess if is_known else card

    def _guess(self, image: int, entry: Entry) -> dict[str, Any]:
        model = self.model
        if entry.label:
            return {"guess": model.suspects[image]} if self._is_suspect(image) else {}
        if not model.classes or model.predictions[image] == NO_LABEL:
            return {}
        return {"guess": model.classes[model.predictions[image]], "confidence": float(model.confidences[image])}

    def _is_suspect(self, image: int) -> bool:
        entry = self._folder.entry(image)
        guess = self.model.suspects.get(image, entry.label)
        return entry.label not in ("", guess) and entry.status != CONFIRMED

    def _predicted_as(self, name: str) -> list[int]:
        """Returns the images that the model takes for this class, the most confident first."""
        model = self.model
        if name not in model.classes:
            return []
        images = np.flatnonzero(model.predictions == model.classes.index(name))
        return images[np.argsort(-model.confidences[images], kind="stable")].tolist()
