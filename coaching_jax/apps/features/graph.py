"""Nearest neighbours, their graph, and label propagation over it (Zhou et al., 2004)."""

import dataclasses
import functools

import numpy as np
import scipy.sparse
from sklearn.neighbors import NearestNeighbors

from coaching_jax.data.collection import NO_LABEL

MAX_NODES = 10_000  # unlabeled nodes, and as many labeled. A larger pool is sampled, so that time grows linearly
_MAX_NEIGHBOURS = 20
_MIN_NEIGHBOURS = 3
_ALPHA = 0.9
_ITERATIONS = 30
_SMOOTHING_ITERATIONS = 8


@dataclasses.dataclass(frozen=True)
class Graph:
    rows: np.ndarray  # for each node, its row of the features
    weights: scipy.sparse.csr_array

    @classmethod
    def of(cls, rows: np.ndarray, nodes: np.ndarray, num_classes: int) -> "Graph":
        """Builds the graph of `rows`, whose features of unit length are `nodes`."""
        half_a_class = len(nodes) // (2 * num_classes)
        neighbours, cosines = nearest_neighbours(nodes, int(np.clip(half_a_class, _MIN_NEIGHBOURS, _MAX_NEIGHBOURS)))
        edges = (np.repeat(np.arange(len(nodes)), neighbours.shape[1]), neighbours.ravel())
        strengths = cosines.clip(0).ravel() ** 3
        weights = scipy.sparse.csr_array((strengths, edges), shape=(len(nodes), len(nodes)))
        return cls(rows, weights + weights.T)

    def without(self, rows: np.ndarray) -> "Graph":
        kept = ~np.isin(self.rows, rows)
        return Graph(self.rows[kept], self.weights[kept][:, kept])

    def propagate(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Returns each node's class probabilities, or zeros where no label reaches it."""
        scale = scipy.sparse.diags_array(self._degrees**-0.5)
        transition = _ALPHA * scale @ self.weights @ scale
        seeds = (labels[self.rows, None] == np.arange(num_classes)).astype(np.float32)
        scores = seeds
        for _ in range(_ITERATIONS):
            scores = transition @ scores + (1 - _ALPHA) * seeds
        scores /= np.maximum(scores.sum(axis=0), 1e-30)  # so that no class in a dense region takes all nodes
        return scores / np.maximum(scores.sum(axis=1, keepdims=True), 1e-30)

    def smooth(self, values: np.ndarray, share: float) -> np.ndarray:
        """Repeatedly mixes each node's values with the mean of its neighbours', which has the weight `share`."""
        smoothed = values
        for _ in range(_SMOOTHING_ITERATIONS):
            smoothed = share * (self.weights @ smoothed) / self._degrees[:, None] + (1 - share) * values
        return smoothed

    def neighbour_means(self, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Returns the mean features of each row's neighbours, or zeros for a row that is not in the graph."""
        node_of = np.full(len(features), -1)
        node_of[self.rows] = np.arange(len(self.rows))
        nodes = node_of[rows]
        means = self.weights[nodes] @ features[self.rows] / self._degrees[nodes, None]
        return means * (nodes >= 0)[:, None]

    @functools.cached_property
    def _degrees(self) -> np.ndarray:
        return np.maximum(self.weights.sum(axis=1), 1e-12)


def nearest_neighbours(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and the cosines of up to `count` others for each unit vector, the nearest first."""
    count = min(count, len(points) - 1)
    if not count:
        return np.zeros((len(points), 0), int), np.zeros((len(points), 0), np.float32)
    # On unit vectors, Euclidean distance gives the same order as the cosine, and scikit-learn is faster with it.
    distances, indices = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(points).kneighbors()
    return indices, (1 - distances**2 / 2).astype(np.float32)


def choose_nodes(labels: np.ndarray, pool: np.ndarray, seed: int) -> np.ndarray:
    """Returns the rows of `pool` for a graph: all of them, or a random sample."""
    random = np.random.RandomState(seed)
    labeled = random.permutation(pool[labels[pool] != NO_LABEL])
    unlabeled = random.permutation(pool[labels[pool] == NO_LABEL])
    return np.union1d(labeled[:MAX_NODES], unlabeled[:MAX_NODES])
