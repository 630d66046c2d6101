"""A labeling session. It takes the page's changes, keeps the worker up to date, and ends with the fit."""

import logging
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any

from coaching_jax.apps.label import edits
from coaching_jax.apps.label.arguments import LabelArguments
from coaching_jax.apps.label.folder import Folder
from coaching_jax.apps.label.history import Edit, History
from coaching_jax.apps.label.views import Views
from coaching_jax.apps.label.worker_process import FitFailed, FitFinished, ModelState, Snapshot, StartFit, WorkerMessage
from coaching_jax.data.table import ImageTable, Mark
from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)


class LabelingSession:
    """The caller of any method but `receive` must hold `lock`."""

    def __init__(self, arguments: LabelArguments, table: ImageTable, history: History) -> None:
        self.lock = threading.RLock()
        self.name = secrets.token_hex(8)  # the page sends it back, since image numbers differ between sessions
        self.table = table
        self.store = history.store
        self.folder = Folder(table, history.store)
        self.views = Views(self.folder, history)
        self.send: Callable[[Snapshot | StartFit], None] = lambda _: None
        self.finished: FitFinished | None = None
        self._arguments = arguments
        self._history = history
        self._sent_version = -1
        self._file_error = ""
        self._worker_error = ""
        self._fit_error = ""  # of the last attempt
        self._is_fitting = False

    def sync(self) -> None:
        """Reads what other programs have saved, and sends the labels to the worker if they have changed."""
        try:
            self._history.catch_up()
            self._file_error = ""
        except (UserError, OSError) as error:
            self._file_error = f"No label can be saved until this is fixed: {error}"
        if self.store.version != self._sent_version:
            self._sent_version = self.store.version
            self.send(self._snapshot())

    def receive(self, message: WorkerMessage) -> None:
        """Takes a message from the worker. It runs on another thread, and takes the lock itself."""
        with self.lock:
            if isinstance(message, ModelState):
                self.views.model = message
                return
            if isinstance(message, FitFinished):
                self.finished = message
            elif isinstance(message, FitFailed):
                logger.warning("The fit failed: %s", message.reason)
                self._fit_error = message.reason
            else:
                self.views.has_worker = False
                if message.reason:
                    logger.warning("Warning: %s", message.reason)
                    self._worker_error = message.reason
                self._fit_error = self._why_stopped()
            self._is_fitting = False

    def change(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Answers a request with an `id`, a `tab`, a `kind` and the revision that it `saw`."""
        edit, refusal = self._history.once(request["id"], lambda: self._make(request))
        self.sync()
        if edit is None:
            return {"refusal": refusal}
        answer: dict[str, Any] = {"description": edit.description}
        unanswered = [path for path in edit.entries if path not in self.store.entries]
        if len(unanswered) == 1:  # after an undo, the queue asks for this image again
            (answer["card"],) = self.views.cards([self.folder.number_of[unanswered[0]]])
        return answer

    def state(self, tab: str) -> dict[str, Any]:
        model = self.views.model
        classes = self.views.classes()
        last = self._history.last_step(tab)
        return {
            "session": self.name,
            "revision": self._history.revision,
            "undo": last and {"revision": last.revision, "description": last.edit.description},
            "file": self._arguments.labels,
            "classes": classes,
            "saved": sum(each["count"] for each in classes),
            "images": len(self.table),
            "labeled": sum(bool(entry.label) for entry in self.folder.entries().values()),
            "encoded": model.num_encoded + len(model.unusable),
            "no_model": self.views.why_no_model(),
            "learned_from": model.num_labels,
            "accuracy": model.accuracy,
            "changed_share": model.changed_share,
            "suspects": len(self.views.suspects()),
            "notices": self.store.notices,
            "warnings": self.store.warnings(),
            "error": self._file_error or self._why_stopped(),
            "is_fitting": self._is_fitting,
            "fit_error": self._fit_error,
            "finished": self.finished and self._summary(self.finished),
        }

    def _make(self, request: Mapping[str, Any]) -> Edit:
        has_begun = self._is_fitting or self.finished
        if request["kind"] == "finish":
            if not has_begun:
                self._start_fit()
            return Edit("the start of the fit")
        if has_begun:
            raise UserError("The fit has begun.")
        if request["kind"] == "undo":
            return self._history.undo(request["tab"], request["saw"])
        return self._history.apply(request["tab"], request["saw"], self._edit_of(request))

    def _edit_of(self, request: Mapping[str, Any]) -> Edit:
        classes = self._history.classes
        images = [self.folder.checked(image) for image in request.get("images", ())]
        match request["kind"]:
            case "label" if images:
                return edits.label(self.folder, images, request["label"], request["view"])
            case "mark" if images:
                return edits.mark(self.folder, images, request["status"])
            case "add":
                return edits.add_class(classes, request["name"])
            case "remove":
                return edits.remove_class(classes, request["name"])
            case "rename":
                return edits.rename_class(classes, self.store.entries, request["name"], request["new"])
        raise UserError("The change is of no known kind, or has no images.")

    def _start_fit(self) -> None:
        self.store.mark_missing()
        if not self.views.has_worker:
            raise UserError(self._why_stopped())
        present = (entry for image, entry in self.store.entries.items() if image not in self.store.missing)
        if len({entry.label for entry in present} - {""}) < 2:
            raise UserError("Label images of two classes first.")
        self.send(StartFit(self._arguments.new_workdir()))
        self._is_fitting = True
        self._fit_error = ""

    def _why_stopped(self) -> str:
        if self.views.has_worker:
            return ""
        remedy = f"Labels are still saved. To fit them, stop this command and run: {self._arguments.fit_command()}"
        return " ".join(filter(None, ["The model has stopped learning.", self._worker_error, remedy]))

    def _summary(self, finished: FitFinished) -> dict[str, Any]:
        return finished._asdict() | {"commands": self._arguments.next_commands(finished.workdir)}

    def _snapshot(self) -> Snapshot:
        entries = self.folder.entries()

        def marked(mark: Mark) -> frozenset[int]:
            return frozenset(image for image, entry in entries.items() if mark in (entry.chosen, entry.status))

        named = {image: entry.label for image, entry in entries.items() if entry.label}
        return Snapshot(named, marked(Mark.RANDOM), marked(Mark.SKIPPED), marked(Mark.NONE_OF_THESE))
