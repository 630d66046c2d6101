"""From feature vectors and a few labels to a classifier: the projection, the graph's teacher, and then the head."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from coaching_jax.data.collection import NO_LABEL
from coaching_jax.features.graph import Graph, choose_nodes, first_teacher
from coaching_jax.features.head import Head, HeadRecipe, fit_head
from coaching_jax.features.projection import Projection

# With this many unlabeled rows, and this many for each label, the labeled rows would hardly move the projection.
_PLENTY = 512
_PLENTY_FOR_A_LABEL = 4


@dataclasses.dataclass(frozen=True)
class Task:
    """What there is to learn from. A row that is not in the pool, such as a test image, has no part in it."""

    features: np.ndarray  # float32, of shape (rows, features), each of unit length
    labels: np.ndarray  # for each row, its class or NO_LABEL. Every class has a row
    pool: np.ndarray  # the rows to learn from without their labels, the labeled ones among them
    num_classes: int
    recipe: HeadRecipe

    @functools.cached_property
    def projection(self) -> Projection:
        measured = self._unlabeled if self._has_plenty else self.pool
        return Projection.of(self.features, measured, self.num_classes)

    @functools.cached_property
    def projected(self) -> np.ndarray:
        """What the head reads, for every row."""
        return self.projection.projected(self.features)

    def learn(self) -> Head:
        return self._training(self._graph, self.labels, self.pool)()

    def cross_validate(self, folds: Sequence[np.ndarray]) -> np.ndarray:
        """The logits of each fold's rows in turn, from a head that has seen neither their labels nor their features.

        Not even the centre may depend on them: with few images, that alone would give their labels away.
        """
        started = []
        with ThreadPoolExecutor(1) as background:  # a head trains while the next fold's teacher is fitted
            for rows in folds:
                labels = self.labels.copy()
                labels[rows] = NO_LABEL
                pool = np.setdiff1d(self.pool, rows)
                if self._has_plenty:  # the projection saw no labeled row, so it and the graph serve every fold
                    task = self
                    graph = self._graph.without(rows)
                else:
                    task = dataclasses.replace(self, labels=labels, pool=pool)
                    graph = task._graph
                started.append((task.projected[rows], background.submit(task._training(graph, labels, pool))))
        return np.concatenate([held_out @ head.result().kernel for held_out, head in started])

    def _training(self, graph: Graph, labels: np.ndarray, pool: np.ndarray) -> Callable[[], Head]:
        """Fits the teacher's start, and gives the function that trains the head from it."""
        teacher = first_teacher(graph, self.projected, labels, self.num_classes)
        return functools.partial(fit_head, self.projected, labels, pool, teacher, self.recipe)

    @functools.cached_property
    def _graph(self) -> Graph:
        rows = choose_nodes(self.labels, self.pool, self.recipe.seed)
        return Graph.of(rows, self.projection.centred(self.features[rows]))

    @property
    def _unlabeled(self) -> np.ndarray:
        return self.pool[self.labels[self.pool] == NO_LABEL]

    @property
    def _has_plenty(self) -> bool:
        labeled = len(self.pool) - len(self._unlabeled)
        return len(self._unlabeled) >= max(_PLENTY, _PLENTY_FOR_A_LABEL * labeled)
