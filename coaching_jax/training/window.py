"""Turns a stretch of steps into one row of metrics."""

import collections
import contextlib
import time
from collections.abc import Hashable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from coaching_jax.data.collection import NO_LABEL
from coaching_jax.training.log_files import Row
from coaching_jax.training.step import UNUSED, Averages, Measured, PseudoLabels


class Window:
    """The steps since the last row of metrics.

    It scores their pseudo labels against `withheld_labels` here on the host, so that those never reach a step.
    """

    def __init__(self, first_step: int, withheld_labels: np.ndarray | None) -> None:
        self.first_step = first_step
        self._averages: dict[Hashable, Averages] = {}  # on the host, for each kind of step
        self._withheld_labels = withheld_labels
        self._unread: Measured | None = None  # of the call that may still be running
        self._right_and_known = np.zeros(2, np.int32)  # pseudo labels on this host, of images whose label is known
        self._started = time.perf_counter()
        self._waited = 0.0

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        # Time spent fetching is lost only if the devices ran out of work meanwhile.
        if self._unread is None or self._unread.averages.packed.total.is_ready():
            self._waited += time.perf_counter() - started

    def add(self, measured: Measured) -> None:
        # Staying just one call ahead keeps the devices busy, and lets a signal be answered soon.
        self._read()
        self._unread = measured

    def row(self, step: int) -> Row:
        """Ends the window. Every host must call this."""
        means = self.means()
        seconds = time.perf_counter() - self._started
        speed = {"steps_per_second": (step - self.first_step) / seconds, "data_wait_share": self._waited / seconds}
        return {"step": step, **speed, **means, **self._pseudo_label_accuracy()}

    def means(self) -> Row:
        """The mean of each metric, over the steps that reported it. It waits for the devices."""
        self._read()
        totals: dict[str, np.ndarray] = {}
        counts: collections.Counter[str] = collections.Counter()
        for averages in self._averages.values():
            for name, total in averages.totals().items():
                totals[name] = totals.get(name, 0) + total
                counts[name] += int(averages.packed.count)
        return {name: (totals[name] / counts[name]).tolist() for name in sorted(totals)}

    def _read(self) -> None:
        if self._unread is None:
            return
        averages = jax.tree.map(np.asarray, self._unread.averages)
        earlier = self._averages.get(averages.shapes)
        self._averages[averages.shapes] = earlier.merge(averages) if earlier else averages
        self._score(self._unread.pseudo_labels)
        self._unread = None

    def _score(self, pseudo_labels: PseudoLabels | None) -> None:
        if pseudo_labels is None or self._withheld_labels is None:
            return
        indices, classes = (_on_this_host(array) for array in pseudo_labels)
        scorable = (indices != UNUSED) & (indices < len(self._withheld_labels))
        truths = self._withheld_labels[indices[scorable]]
        self._right_and_known += [np.sum(truths == classes[scorable]), np.sum(truths != NO_LABEL)]

    def _pseudo_label_accuracy(self) -> Row:
        if self._withheld_labels is None:
            return {}
        counts = self._right_and_known
        if jax.process_count() > 1:
            counts = multihost_utils.process_allgather(counts).sum(axis=0)
        right, known = counts.tolist()
        return {"pseudo_label_top1": right / known} if known else {}


def _on_this_host(array: jax.Array) -> np.ndarray:
    if array.is_fully_addressable:  # much cheaper, which shows in a step of a few milliseconds
        return np.asarray(array).ravel()
    return np.concatenate(jax.device_get([shard.data for shard in array.addressable_shards]), axis=None)
