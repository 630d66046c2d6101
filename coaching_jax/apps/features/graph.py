"""A graph of nearest neighbours, and the spreading of labels and of other values over it (Zhou et al., 2004).

`labels` has an entry for each row of the features: its class, or NO_LABEL.
"""

import dataclasses
import functools

import numpy as np
import scipy.sparse

from coaching_jax.apps.features.neighbours import nearest
from coaching_jax.data.collection import NO_LABEL

MAX_NODES = 10_000  # unlabeled ones, and as many labeled. A larger pool is sampled, so that time grows linearly
_NEIGHBOURS = 20
_FEWEST_NEIGHBOURS = 3
_ALPHA = 0.9
_ITERATIONS = 30
_SMOOTHING_ITERATIONS = 8


@dataclasses.dataclass(frozen=True)
class Graph:
    rows: np.ndarray  # of each node
    weights: scipy.sparse.csr_array

    @classmethod
    def of(cls, rows: np.ndarray, nodes: np.ndarray, num_classes: int) -> "Graph":
        """`nodes` holds the features of `rows`, of unit length."""
        within_a_class = len(nodes) // (2 * num_classes)
        neighbours = nearest(nodes, int(np.clip(within_a_class, _FEWEST_NEIGHBOURS, _NEIGHBOURS)))
        edges = (np.repeat(np.arange(len(nodes)), neighbours.rows.shape[1]), neighbours.rows.ravel())
        strengths = neighbours.cosines.clip(0).ravel() ** 3
        weights = scipy.sparse.csr_array((strengths, edges), shape=(len(nodes), len(nodes)))
        return cls(rows, weights + weights.T)

    def without(self, rows: np.ndarray) -> "Graph":
        kept = ~np.isin(self.rows, rows)
        return Graph(self.rows[kept], self.weights[kept][:, kept])

    def propagate(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Each node's distribution over the classes, or zeros where no label reaches it."""
        scale = scipy.sparse.diags_array(self._degrees**-0.5)
        spread = _ALPHA * scale @ self.weights @ scale
        seeds = (labels[self.rows, None] == np.arange(num_classes)).astype(np.float32)
        scores = seeds
        for _ in range(_ITERATIONS):
            scores = spread @ scores + (1 - _ALPHA) * seeds
        scores /= np.maximum(scores.sum(axis=0), 1e-30)  # or a class whose labels sit in a dense place would take all
        return scores / np.maximum(scores.sum(axis=1, keepdims=True), 1e-30)

    def smooth(self, values: np.ndarray, share: float) -> np.ndarray:
        """For each node, its own values and, to this `share`, its neighbours' smoothed ones."""
        smoothed = values
        for _ in range(_SMOOTHING_ITERATIONS):
            smoothed = share * (self.weights @ smoothed) / self._degrees[:, None] + (1 - share) * values
        return smoothed

    def neighbourhoods(self, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
        """For each of `rows`, the mean of its neighbours' features. Zeros if it has none."""
        node_of = np.full(len(features), -1)
        node_of[self.rows] = np.arange(len(self.rows))
        nodes = node_of[rows]
        means = self.weights[nodes] @ features[self.rows] / self._degrees[nodes, None]
        return means * (nodes >= 0)[:, None]

    @functools.cached_property
    def _degrees(self) -> np.ndarray:
        return np.maximum(self.weights.sum(axis=1), 1e-12)


def choose_nodes(labels: np.ndarray, pool: np.ndarray, seed: int) -> np.ndarray:
    """The rows of `pool` that the graph has room for."""
    random = np.random.RandomState(seed)
    labeled = random.permutation(pool[labels[pool] != NO_LABEL])
    unlabeled = random.permutation(pool[labels[pool] == NO_LABEL])
    return np.union1d(labeled[:MAX_NODES], unlabeled[:MAX_NODES])
