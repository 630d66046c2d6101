"""From feature vectors and a few labels to a classifier. docs/fit.md describes the method."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from coaching_jax.apps.features import advisers
from coaching_jax.apps.features.folds import make_folds
from coaching_jax.apps.features.graph import Graph, choose_nodes
from coaching_jax.apps.features.head import fit_head
from coaching_jax.apps.features.logistic import Linear, logistic_regression
from coaching_jax.apps.features.projection import Projection
from coaching_jax.apps.features.trust import Trust, default_trust, evenness, learned_trust, share_of_student
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.training.log_files import Row
from coaching_jax.training.settings import Settings

_PLENTY = 512  # in a pool of so many rows, one fold's hardly move the projection
_INVERSE_DECAY = 10
_STAND_INS = 4  # for a class that has a name and no label


class Learned(NamedTuple):
    classifier: Linear  # of projected features
    metrics: list[Row]  # of the head's training


@dataclasses.dataclass(frozen=True)
class _Evidence:
    """What one classifier may learn from: everything, or everything but a fold."""

    projected: np.ndarray
    graph: Graph
    labels: np.ndarray
    pool: np.ndarray
    names: np.ndarray  # that adviser's kernel
    evenness: float  # of the classes in the pool

    @functools.cached_property
    def advisers(self) -> np.ndarray:
        """Their kernels, in the order of Trust's fields."""
        of_graph = advisers.of_graph(self.graph, self.projected, self.labels, self.names.shape[1])
        return np.stack([of_graph, advisers.of_labels(self.graph, self.projected, self.labels), self.names])

    @functools.cached_property
    def of_labels_alone(self) -> Linear:
        labeled = np.flatnonzero(self.labels != NO_LABEL)
        return logistic_regression(self.projected[labeled], self.labels[labeled], _INVERSE_DECAY)

    def learn(self, trust: Trust, recipe: Settings, feedback: bool) -> Learned:
        """The teacher starts as the advisers' mix."""
        teacher = np.tensordot(np.array(trust, np.float32), self.advisers, 1)
        head = fit_head(self.projected[self.pool], self.labels[self.pool], teacher, recipe, feedback)
        return Learned(self.joined(head.kernel, trust), head.rows)

    def joined(self, student: np.ndarray, trust: Trust) -> Linear:
        """The student's kernel, and plain logistic regression as far as the labels alone are trusted."""
        of_student = share_of_student(self.evenness)
        alone = self.of_labels_alone.scaled(1 - of_student + of_student * trust.labels / sum(trust))
        of_names = (1 - of_student) * trust.names  # as far as the student, who has learned from them, is left out
        return Linear(of_student * student + alone.kernel + of_names * self.names, alone.bias)


@dataclasses.dataclass(frozen=True)
class Task:
    """What there is to learn from. A class needs a label, unless there are `name_logits`."""

    features: np.ndarray  # float32, of shape (rows, features), each of unit length
    labels: np.ndarray  # for each row, its class or NO_LABEL
    num_classes: int
    recipe: Settings
    widths: tuple[int, ...] = ()  # of each encoder's features, if there are several
    name_logits: np.ndarray | None = None  # the text tower's, for each row
    groups: np.ndarray | None = None  # for each row, a number that it shares with its near copies

    @functools.cached_property
    def labeled(self) -> np.ndarray:
        return np.flatnonzero(self.labels != NO_LABEL)

    @functools.cached_property
    def folds(self) -> list[np.ndarray]:
        """Masks over `labeled`."""
        groups = None if self.groups is None else self.groups[self.labeled]
        return make_folds(self.labels[self.labeled], self.recipe.seed, groups)

    @functools.cached_property
    def held_out(self) -> np.ndarray:
        """The rows of each fold in turn."""
        return np.concatenate([self.labeled[:0], *(self.labeled[fold] for fold in self.folds)])

    @functools.cached_property
    def projection(self) -> Projection:
        return Projection.of(self.features, np.arange(len(self.features)), self.num_classes, self.widths)

    def trust(self, names: bool = True, without: np.ndarray | None = None) -> Trust:
        """As far as each adviser predicts the labels that it has not seen, but for those of the rows `without`."""
        known = np.setdiff1d(self.labeled, () if without is None else without)
        has_names = names and self.name_logits is not None
        name_logits = self._evidence.projected[known] @ self._evidence.names if has_names else None
        default = default_trust(max(1, len(known) / self.num_classes), name_logits, self.labels[known])
        is_known = np.isin(self.held_out, known)
        held_out = self._advisers_held_out[:, is_known] * np.array([1, 1, has_names])[:, None, None]
        return learned_trust(default, held_out, self.labels[self.held_out[is_known]])

    def learn(self, names: bool = True, feedback: bool = True) -> Learned:
        """Without the `names` or the `feedback`, it shows what they add."""
        return self._evidence.learn(self.trust(names), self.recipe, feedback)

    def cross_validate(self, names: bool = True, feedback: bool = True) -> np.ndarray:
        """The logits of `held_out`, each from a classifier that was not trained on that row or its label.

        In a large pool, the row has still had its small part in the projection and in the choice of neighbours. And
        the three weights of the trust are fitted on other folds, whose advisers knew its label.
        """
        logits = [np.zeros((0, self.num_classes), np.float32)]
        for rows, evidence in self._by_fold:
            learned = evidence.learn(self.trust(names, without=rows), self.recipe, feedback)
            logits.append(learned.classifier.logits(evidence.projected[rows]))
        return np.concatenate(logits)

    @functools.cached_property
    def _evidence(self) -> _Evidence:
        return self._gather(self.projection, np.arange(len(self.features)), self.labels)

    @functools.cached_property
    def _by_fold(self) -> list[tuple[np.ndarray, _Evidence]]:
        by_fold = []
        for fold in self.folds:
            rows = self.labeled[fold]
            pool = np.setdiff1d(self._evidence.pool, rows)
            labels = self._evidence.labels.copy()
            labels[rows] = NO_LABEL
            if len(self.features) >= _PLENTY:
                graph = self._evidence.graph.without(rows)
                evidence = dataclasses.replace(self._evidence, graph=graph, labels=labels, pool=pool)
            else:  # with few rows, the centre alone would give the held-out labels away
                evidence = self._gather(Projection.of(self.features, pool, self.num_classes, self.widths), pool, labels)
            by_fold.append((rows, evidence))
        return by_fold

    @functools.cached_property
    def _advisers_held_out(self) -> np.ndarray:
        logits = [evidence.projected[rows] @ evidence.advisers for rows, evidence in self._by_fold]
        return np.concatenate([np.zeros((len(Trust._fields), 0, self.num_classes)), *logits], axis=1)

    def _gather(self, projection: Projection, pool: np.ndarray, labels: np.ndarray) -> _Evidence:
        projected = projection.projected(self.features)
        nodes = choose_nodes(labels, pool, self.recipe.seed)
        graph = Graph.of(nodes, projected[nodes], self.num_classes)
        names = np.zeros((projected.shape[1], self.num_classes), np.float32)
        if self.name_logits is not None:
            names = advisers.of_names(graph, projected, self.name_logits)
            labels = _with_stand_ins(labels, nodes, projected[nodes] @ names)
        return _Evidence(projected, graph, labels, pool, names, evenness(self.features[nodes], labels[nodes]))


def _with_stand_ins(labels: np.ndarray, rows: np.ndarray, name_logits: np.ndarray) -> np.ndarray:
    """A class with no label takes those unlabeled `rows` that suit its name best. There must be one for each."""
    labels = labels.copy()
    lacking = np.setdiff1d(np.arange(name_logits.shape[1]), labels)
    room = np.sum(labels[rows] == NO_LABEL) // (4 * max(1, len(lacking)))
    for _ in range(int(np.clip(room, 1, _STAND_INS))):
        for label in lacking:
            suitability = np.where(labels[rows] == NO_LABEL, name_logits[:, label], -np.inf)
            labels[rows[suitability.argmax()]] = label
    return labels
