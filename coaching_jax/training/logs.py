"""Where metrics go: metrics.jsonl, TensorBoard, and the progress bar."""

import importlib.util
import json
import logging
import os
import time
from typing import Any

import jax
from etils import epath
from tqdm import tqdm

from coaching_jax.training.run_directory import RunDirectory, write_whole

logger = logging.getLogger(__name__)

Row = dict[str, Any]
COLLAPSED_SHARE = 0.9
_SECONDS_BETWEEN_LINES = 10
_MAX_CLASS_CURVES = 20


def read_rows(path: epath.Path) -> list[Row]:
    """The rows of metrics.jsonl, without a last line that a kill cut short."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


class Logs:
    """A context manager. Only the first process writes."""

    def __init__(self, run: RunDirectory, first_step: int, steps: int, classes: list[str]) -> None:
        self._run, self._classes, self._writes = run, classes, jax.process_index() == 0
        self._steps, self._started, self._first_step = steps, time.monotonic(), first_step
        self._last_line, self._collapsed = self._started, False
        self._shown: dict[str, str] = {}
        if self._writes:
            # Steps after the checkpoint are about to be taken again.
            kept = [row for row in read_rows(run.metrics) if first_step and row["step"] <= first_step]
            write_whole(run.metrics, "".join(json.dumps(row) + "\n" for row in kept))
        has_tensorboard = importlib.util.find_spec("tensorboard") is not None
        self._events = _EventFile(run.path, first_step) if self._writes and has_tensorboard else None
        disable = None if self._writes else True  # None: a bar in a terminal, and plain lines in a file
        self._bar = tqdm(total=steps, initial=first_step, unit="step", dynamic_ncols=True, smoothing=0.05, disable=disable)

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def write(self, row: Row) -> None:
        if not self._writes:
            return
        with self._run.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self._events:
            self._events.write(row["step"], self._scalars(row))
        self._show(row)
        self._warn_of_collapse(row)

    def _scalars(self, row: Row) -> dict[str, float]:
        scalars = {name: value for name, value in row.items() if name not in ("step", "class_shares")}
        if shares := row.get("class_shares"):
            scalars["class_shares/largest"] = max(shares)
            if len(shares) <= _MAX_CLASS_CURVES:
                scalars |= {f"class_shares/{name}": share for name, share in zip(self._classes, shares, strict=True)}
        return scalars

    def _show(self, row: Row) -> None:
        names = {"student_loss": "loss", "validation_top1": "validation", "teacher_validation_top1": "teacher"}
        self._shown |= {short: f"{row[name]:.3f}" for name, short in names.items() if name in row}
        self._bar.set_postfix(self._shown, refresh=False)
        now, step = time.monotonic(), row["step"]
        due = now - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._steps
        if self._bar.disable and due and "steps_per_second" in row:
            self._last_line = now
            left = tqdm.format_interval((self._steps - step) / row["steps_per_second"])
            shown = ", ".join(f"{name} {value}" for name, value in self._shown.items())
            logger.info("Step %d of %d, %s left: %s", step, self._steps, left, shown)

    def _warn_of_collapse(self, row: Row) -> None:
        shares = row.get("class_shares", [0])
        was_collapsed, self._collapsed = self._collapsed, max(shares) >= COLLAPSED_SHARE
        if self._collapsed and not was_collapsed:
            logger.warning(
                "The pseudo labels have collapsed: at step %d, %.0f%% of them are %r. If that lasts, lower the "
                "learning rate or the weight of the feedback or the consistency loss.",
                *(row["step"], 100 * max(shares), self._classes[shares.index(max(shares))]),
            )

    def __enter__(self) -> "Logs":
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
        if self._events:
            self._events.close()


class _EventFile:
    """Scalars for TensorBoard, through its own record writer: clu's would import TensorFlow, at 7 s and 600 MB."""

    def __init__(self, directory: epath.Path, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = event_pb2.Event
        self._records = RecordWriter((directory / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}").open("wb"))
        self._add(file_version="brain.Event:2")
        # Tells TensorBoard to drop what an interrupted run logged after its last checkpoint.
        self._add(step=first_step + 1, session_log={"status": "START"})

    def write(self, step: int, scalars: dict[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]})

    def close(self) -> None:
        self._records.close()

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()
