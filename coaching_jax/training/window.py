"""The metrics and the speed of a stretch of steps."""

import contextlib
import time
from collections.abc import Iterator

import jax
import numpy as np

from coaching_jax.training.log_files import Row
from coaching_jax.training.pseudo_label_accuracy import PseudoLabelAccuracy
from coaching_jax.training.step import Averages, Measured, PseudoLabels, merge


class Window:
    """The steps since the last row of metrics."""

    def __init__(self, first_step: int, withheld_labels: np.ndarray | None) -> None:
        self.first_step = first_step
        self.averages: Averages = {}
        self._accuracy = PseudoLabelAccuracy(withheld_labels)
        self._unscored: PseudoLabels | None = None  # of the call that may still be running
        self._started = time.perf_counter()
        self._waited = 0.0

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        # Time spent fetching is lost only if the devices ran out of work meanwhile.
        if all(average.total.is_ready() for average in self.averages.values()):
            self._waited += time.perf_counter() - started

    def add(self, measured: Measured) -> None:
        # Staying just one call ahead keeps the devices busy, and lets a signal be answered soon.
        earlier = jax.block_until_ready(self.averages)
        self.averages = merge(earlier, measured.averages) if earlier else measured.averages
        self._accuracy.add(self._unscored)
        self._unscored = measured.pseudo_labels

    def row(self, step: int) -> Row:
        """Ends the window."""
        self._accuracy.add(self._unscored)
        means = {
            name: (average.total / np.float32(average.count)).tolist()
            for name, average in jax.device_get(self.averages).items()
        }
        seconds = time.perf_counter() - self._started
        speed = {"steps_per_second": (step - self.first_step) / seconds, "data_wait_share": self._waited / seconds}
        return {"step": step, **speed, **means, **self._accuracy.metrics()}
