"""The teacher's start: labels spread over a graph of neighbours (Zhou et al., 2004), then a linear fit to them.

`labels` has an entry for each row of the features: its class, or NO_LABEL.
"""

import dataclasses

import numpy as np
import scipy.sparse

from coaching_jax.data.collection import NO_LABEL
from coaching_jax.features.logistic import logistic_regression

MAX_NODES = 10_000  # unlabeled ones, and as many labeled. A larger pool is sampled, so that time grows linearly
_NEIGHBOURS = 20
_ALPHA = 0.95
_ITERATIONS = 60
_KEPT_SHARE = 0.9  # of each class, by margin
_WEIGHT_OF_LABELS = 0.4
_WEIGHT_DECAY = 3e-4
_BLOCK = 1024


@dataclasses.dataclass(frozen=True)
class Graph:
    rows: np.ndarray  # of each node
    weights: scipy.sparse.csr_array

    @classmethod
    def of(cls, rows: np.ndarray, nodes: np.ndarray) -> "Graph":
        """`nodes` holds the features of `rows`, of unit length."""
        count = min(_NEIGHBOURS, len(nodes) - 1)
        neighbours = np.empty((len(nodes), count), np.int64)
        cosines = np.empty((len(nodes), count), np.float32)
        for start in range(0, len(nodes), _BLOCK):
            block = slice(start, start + _BLOCK)
            similarities = nodes[block] @ nodes.T
            np.fill_diagonal(similarities[:, start:], -np.inf)
            neighbours[block] = np.argpartition(similarities, -count)[:, -count:]
            cosines[block] = np.take_along_axis(similarities, neighbours[block], axis=1)
        edges = (np.repeat(np.arange(len(nodes)), count), neighbours.ravel())
        weights = scipy.sparse.csr_array((cosines.clip(0).ravel() ** 3, edges), shape=(len(nodes), len(nodes)))
        return cls(rows, weights + weights.T)

    def without(self, rows: np.ndarray) -> "Graph":
        kept = ~np.isin(self.rows, rows)
        return Graph(self.rows[kept], self.weights[kept][:, kept])

    def propagate(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Each node's distribution over the classes, or zeros where no label reaches it."""
        degrees = np.maximum(self.weights.sum(axis=1), 1e-12)
        scale = scipy.sparse.diags_array(degrees**-0.5)
        spread = _ALPHA * scale @ self.weights @ scale
        seeds = (labels[self.rows, None] == np.arange(num_classes)).astype(np.float32)
        scores = seeds
        for _ in range(_ITERATIONS):
            scores = spread @ scores + (1 - _ALPHA) * seeds
        scores /= np.maximum(scores.sum(axis=0), 1e-30)  # or a class whose labels sit in a dense place would take all
        return scores / np.maximum(scores.sum(axis=1, keepdims=True), 1e-30)


def choose_nodes(labels: np.ndarray, pool: np.ndarray, seed: int) -> np.ndarray:
    """The rows of `pool` that the graph has room for."""
    random = np.random.RandomState(seed)
    labeled = random.permutation(pool[labels[pool] != NO_LABEL])
    unlabeled = random.permutation(pool[labels[pool] == NO_LABEL])
    return np.union1d(labeled[:MAX_NODES], unlabeled[:MAX_NODES])


def first_teacher(graph: Graph, features: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """A head's kernel, fitted to the labels and to the propagated labels that won by the widest margins."""
    scores = graph.propagate(labels, num_classes)
    guesses = scores.argmax(axis=1)
    second, first = np.partition(scores, -2)[:, -2:].T
    margins = first - second
    usable = (margins > 0) & (labels[graph.rows] == NO_LABEL)
    chosen = []
    for label in range(num_classes):
        nodes = np.flatnonzero(usable & (guesses == label))
        surest_first = nodes[np.argsort(-margins[nodes])]
        chosen += surest_first[: round(_KEPT_SHARE * len(nodes))].tolist()

    labeled = np.flatnonzero(labels != NO_LABEL)
    shares = (_WEIGHT_OF_LABELS / len(labeled), (1 - _WEIGHT_OF_LABELS) / max(1, len(chosen)))
    kernel, _ = logistic_regression(
        features[np.concatenate([labeled, graph.rows[chosen]])],
        np.concatenate([labels[labeled], guesses[chosen]]),
        weights=np.repeat(shares, [len(labeled), len(chosen)]),
        inverse_decay=1 / _WEIGHT_DECAY,
        bias=False,
    )
    return kernel
