"""Scores pseudo labels against the labels that the split withheld. It runs on the host, so those never reach a step."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from coaching_jax.data.collection import NO_LABEL
from coaching_jax.training.step import UNUSED, PseudoLabels


class PseudoLabelAccuracy:
    def __init__(self, withheld_labels: np.ndarray | None) -> None:
        self._withheld_labels = withheld_labels
        self._right = 0
        self._known = 0

    def add(self, pseudo_labels: PseudoLabels | None) -> None:
        """Counts the images on this host's devices."""
        if pseudo_labels is None or self._withheld_labels is None:
            return
        indices, classes = (_on_this_host(array) for array in pseudo_labels)
        scorable = (indices != UNUSED) & (indices < len(self._withheld_labels))
        truths = self._withheld_labels[indices[scorable]]
        self._right += int(np.sum(truths == classes[scorable]))
        self._known += int(np.sum(truths != NO_LABEL))

    def metrics(self) -> dict[str, float]:
        """Over all hosts, each of which must call this. Empty if no image had a known label."""
        counts = np.array([self._right, self._known], np.int32)
        if jax.process_count() > 1:
            counts = multihost_utils.process_allgather(counts).sum(axis=0)
        right, known = counts.tolist()
        return {"pseudo_label_top1": right / known} if known else {}


def _on_this_host(array: jax.Array) -> np.ndarray:
    return np.concatenate(jax.device_get([shard.data for shard in array.addressable_shards]), axis=None)
