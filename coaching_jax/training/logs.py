"""Reports on a run as it goes: to its log files, to a tracker, to the person watching, and to the profiler."""

import importlib.util
import json
import logging
import os
import time

import jax
from tqdm import tqdm

from coaching_jax.methods.interface import State
from coaching_jax.support.paths import write_whole
from coaching_jax.training.log_files import EventFile, MetricsFile, Row, largest_class_share
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.tracker import Tracker

logger = logging.getLogger(__name__)

_COLLAPSED_SHARE = 0.9
_SECONDS_BETWEEN_LINES = 10
_SHOWN = {"student_loss": "loss", "validation_top1": "validation", "teacher_validation_top1": "teacher"}


class Logs:
    """A context manager. Only the first process reports."""

    def __init__(
        self, run: RunDirectory, first_step: int, steps: int, classes: list[str], earlier: list[Row], metric_writer: str
    ) -> None:
        self._outputs: list[MetricsFile | EventFile | Tracker] = []
        if jax.process_index() == 0:
            self._outputs.append(MetricsFile(run.metrics, earlier))
            if importlib.util.find_spec("tensorboard"):
                self._outputs.append(EventFile(run.path, first_step, classes))
            if metric_writer:
                self._outputs.append(Tracker(metric_writer, run.path, classes))
        self._name = str(run.path)
        self._steps = steps
        self._classes = classes
        self._last_line = time.monotonic()
        self._collapsed = False
        self._compiled = False
        self._shown: dict[str, str] = {}
        disable = None if self._outputs else True  # None: a bar in a terminal, and plain lines in a file
        self._bar = tqdm(total=steps, initial=first_step, unit="step", dynamic_ncols=True, disable=disable)

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def write(self, row: Row) -> None:
        for output in self._outputs:
            output.add(row)
        if self._outputs:
            self._show(row)
            self._warn_of_collapse(row)

    def publish(self) -> None:
        """Brings the files in a bucket, and the tracker, up to date."""
        for output in self._outputs:
            output.publish()

    def _show(self, row: Row) -> None:
        self._shown |= {short: f"{row[name]:.3f}" for name, short in _SHOWN.items() if name in row}
        self._bar.set_postfix(self._shown, refresh=False)
        if "steps_per_second" not in row:
            return
        if self._compiled:
            self._write_progress(row)
        now = time.monotonic()
        step = row["step"]
        due = now - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._steps
        if self._bar.disable and due:
            self._last_line = now
            left = tqdm.format_interval((self._steps - step) / row["steps_per_second"])
            shown = ", ".join(f"{name} {value}" for name, value in self._shown.items())
            logger.info("Step %d of %d%s: %s", step, self._steps, f", {left} left" if self._compiled else "", shown)
        self._compiled = True  # the first row's speed includes the compilation, and so predicts nothing

    def _write_progress(self, row: Row) -> None:
        """Writes the file that `coaching launch status` reads. A log in a bucket is only as new as the last save."""
        file = os.environ.get("COACHING_PROGRESS")
        if file:
            rate = row["steps_per_second"]
            progress = {"run": self._name, "step": row["step"], "steps": self._steps, "steps_per_second": rate}
            progress["seconds_left"] = (self._steps - row["step"]) / rate
            write_whole(file, json.dumps(progress).encode())

    def _warn_of_collapse(self, row: Row) -> None:
        share = largest_class_share(row)
        was_collapsed = self._collapsed
        allows_for_skew = "pool_shares" in row  # such a run ends by giving the shares, and the watch judges it
        self._collapsed = share >= _COLLAPSED_SHARE and not allows_for_skew
        if self._collapsed and not was_collapsed:
            logger.warning(
                "The pseudo labels have collapsed: at step %d, %.0f%% of them are %r. Unless the images are that "
                "skewed, lower the learning rate, or the weight of the feedback or of the consistency loss.",
                row["step"],
                100 * share,
                self._classes[row["class_shares"].index(share)],
            )

    def __enter__(self) -> "Logs":
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
        self.publish()
        for output in self._outputs:
            if isinstance(output, Tracker):
                output.close()


class Profiler:
    """Traces `length` steps for TensorBoard's profiler, after the first call has compiled the step."""

    def __init__(self, run: RunDirectory, first_step: int, length: int) -> None:
        self._directory = str(run.path)
        self._first_step = first_step
        self._length = length
        self._last_step: int | None = None

    def at(self, step: int, state: State) -> None:
        if self._last_step is None and self._length and step > self._first_step:
            jax.block_until_ready(state)
            jax.profiler.start_trace(self._directory)
            self._last_step = step + self._length
        elif self._last_step is not None and step >= self._last_step:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if self._last_step is not None:
            jax.profiler.stop_trace()
        self._last_step = None
        self._length = 0
