"""From feature vectors and a few labels to a classifier. docs/fit.md describes the method."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from coaching_jax.apps.features import ensemble
from coaching_jax.apps.features.ensemble import EnsembleWeights
from coaching_jax.apps.features.graph import Graph, choose_nodes
from coaching_jax.apps.features.head import fit_head
from coaching_jax.apps.features.logistic import Baseline, Linear, calibration_scale, logistic_regression, tuned_baseline
from coaching_jax.apps.features.projection import Projection
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.training.log_files import Row
from coaching_jax.training.settings import Settings

_FOLDS = 5
_MIN_ROWS_TO_SHARE_PROJECTION = 512  # among so many, the rows of one fold hardly move it
_C = 10
_MAX_LABELS_FROM_NAME = 4  # for a class that has a name and no label


class Learned(NamedTuple):
    classifier: Linear  # on projected features
    metrics: list[Row]  # of the head's training


@dataclasses.dataclass(frozen=True)
class Task:
    """A semi-supervised problem on feature vectors. Every class needs a label, unless there are `name_logits`.

    The methods' arguments `names` and `feedback` switch those parts off, to measure what each adds.
    """

    features: np.ndarray  # float32, of shape (rows, features), each row of unit length
    labels: np.ndarray
    num_classes: int
    settings: Settings
    widths: tuple[int, ...] = ()  # the number of features from each encoder, if there are several
    name_logits: np.ndarray | None = None  # the zero-shot logits of each row
    groups: np.ndarray | None = None  # for each row, a number that it shares with its near copies

    @functools.cached_property
    def labeled(self) -> np.ndarray:
        return np.flatnonzero(self.labels != NO_LABEL)

    @functools.cached_property
    def folds(self) -> list[np.ndarray]:
        """The folds of cross-validation, as masks over `labeled`."""
        groups = None if self.groups is None else self.groups[self.labeled]
        return make_folds(self.labels[self.labeled], self.settings.seed, groups)

    @functools.cached_property
    def held_out(self) -> np.ndarray:
        """The rows of each fold in turn."""
        return np.concatenate([self.labeled[:0], *(self.labeled[fold] for fold in self.folds)])

    @functools.cached_property
    def projection(self) -> Projection:
        return Projection.of(self.features, np.arange(len(self.features)), self.num_classes, self.widths)

    def learn(self, names: bool = True, feedback: bool = True) -> Learned:
        """Trains a classifier on all rows."""
        return self._all_rows.learn(self.ensemble_weights(names), self.settings, feedback)

    def cross_validate(self, names: bool = True, feedback: bool = True) -> np.ndarray:
        """Returns the logits of the rows `held_out`, each from a classifier that was not trained on that row.

        Two small leaks remain. In a large pool, the row has a part in the projection and in the choice of neighbours.
        And the ensemble weights are fitted on the other folds, whose base classifiers were trained on its label.
        """
        logits = [np.zeros((0, self.num_classes), np.float32)]
        for rows, others in self._splits:
            learned = others.learn(self.ensemble_weights(names, without=rows), self.settings, feedback)
            logits.append(learned.classifier.logits(others.projected[rows]))
        return np.concatenate(logits)

    def calibrate(self, classifier: Linear, is_unbiased: np.ndarray) -> tuple[Linear, np.ndarray]:
        """Returns the classifier and the logits of `held_out`, scaled to suit the held-out rows in the mask."""
        logits = self.cross_validate()
        scale = calibration_scale(logits[is_unbiased], self.labels[self.held_out][is_unbiased])
        return classifier.scaled(scale), scale * logits

    def baseline(self) -> Baseline | None:
        """Returns tuned logistic regression on the centred features, or None if a class has no label."""
        labels = self.labels[self.labeled]
        if len(np.unique(labels)) < self.num_classes:
            return None
        return tuned_baseline(self.projection.centred(self.features[self.labeled]), labels, self.folds)

    def ensemble_weights(self, names: bool = True, without: np.ndarray | None = None) -> EnsembleWeights:
        """Weights the base classifiers by their out-of-fold predictions, ignoring the labels of the rows `without`."""
        known = np.setdiff1d(self.labeled, () if without is None else without)
        has_names = names and self.name_logits is not None
        name_logits = self._all_rows.projected[known] @ self._all_rows.name_kernel if has_names else None
        default = ensemble.default_weights(max(1, len(known) / self.num_classes), name_logits, self.labels[known])
        is_known = np.isin(self.held_out, known)
        logits = self._held_out_base_logits[:, is_known] * np.array([1, 1, has_names])[:, None, None]
        return ensemble.fitted_weights(default, logits, self.labels[self.held_out[is_known]])

    @functools.cached_property
    def _all_rows(self) -> "_TrainingSet":
        return self._training_set(self.projection, np.arange(len(self.features)), self.labels)

    @functools.cached_property
    def _splits(self) -> list[tuple[np.ndarray, "_TrainingSet"]]:
        """The rows of each fold, with the training set that lacks them."""
        splits = []
        for fold in self.folds:
            rows = self.labeled[fold]
            pool = np.setdiff1d(self._all_rows.pool, rows)
            labels = self._all_rows.labels.copy()
            labels[rows] = NO_LABEL
            if len(self.features) >= _MIN_ROWS_TO_SHARE_PROJECTION:
                graph = self._all_rows.graph.without(rows)
                others = dataclasses.replace(self._all_rows, graph=graph, labels=labels, pool=pool)
            else:  # with few rows, the centre alone would give the held-out labels away
                projection = Projection.of(self.features, pool, self.num_classes, self.widths)
                others = self._training_set(projection, pool, labels)
            splits.append((rows, others))
        return splits

    @functools.cached_property
    def _held_out_base_logits(self) -> np.ndarray:
        logits = [others.projected[rows] @ others.base_kernels for rows, others in self._splits]
        return np.concatenate([np.zeros((len(EnsembleWeights._fields), 0, self.num_classes)), *logits], axis=1)

    def _training_set(self, projection: Projection, pool: np.ndarray, labels: np.ndarray) -> "_TrainingSet":
        projected = projection.projected(self.features)
        nodes = choose_nodes(labels, pool, self.settings.seed)
        graph = Graph.of(nodes, projected[nodes], self.num_classes)
        name_kernel = np.zeros((projected.shape[1], self.num_classes), np.float32)
        if self.name_logits is not None:
            name_kernel = ensemble.name_classifier(graph, projected, self.name_logits)
            labels = _with_labels_from_names(labels, nodes, projected[nodes] @ name_kernel)
        student_share = ensemble.student_share(self.features[nodes], labels[nodes])
        return _TrainingSet(projected, graph, labels, pool, name_kernel, student_share)


@dataclasses.dataclass(frozen=True)
class _TrainingSet:
    """What one classifier learns from: all rows of a task, or all but one fold."""

    projected: np.ndarray  # for every row of the task
    graph: Graph
    labels: np.ndarray
    pool: np.ndarray  # the rows that it may use
    name_kernel: np.ndarray
    student_share: float

    @functools.cached_property
    def base_kernels(self) -> np.ndarray:
        """The base classifiers, in the order of EnsembleWeights' fields."""
        graph_kernel = ensemble.graph_classifier(self.graph, self.projected, self.labels, self.name_kernel.shape[1])
        label_kernel = ensemble.label_classifier(self.graph, self.projected, self.labels)
        return np.stack([graph_kernel, label_kernel, self.name_kernel])

    @functools.cached_property
    def supervised(self) -> Linear:
        labeled = np.flatnonzero(self.labels != NO_LABEL)
        return logistic_regression(self.projected[labeled], self.labels[labeled], _C)

    def learn(self, weights: EnsembleWeights, settings: Settings, feedback: bool) -> Learned:
        """Trains a student, whose teacher starts as the ensemble, and adds plain logistic regression to it."""
        teacher = np.tensordot(np.array(weights, np.float32), self.base_kernels, 1)
        student = fit_head(self.projected[self.pool], self.labels[self.pool], teacher, settings, feedback)
        # Where the student fades out, the classifiers of the labels and of the names take its place.
        share = self.student_share
        supervised = self.supervised.scaled(1 - share + share * weights.labels / sum(weights))
        kernel = share * student.kernel + supervised.kernel + (1 - share) * weights.names * self.name_kernel
        return Learned(Linear(kernel, supervised.bias), student.rows)


def make_folds(labels: np.ndarray, seed: int, groups: np.ndarray | None = None) -> list[np.ndarray]:
    """Returns stratified folds, as masks over `labels`. Examples with the same number in `groups` stay together.

    Unlike scikit-learn's folds, none takes all of a class. So a class's only example, or only group, is in no fold.
    """
    groups = np.arange(len(labels)) if groups is None else groups
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    group_labels = labels[firsts]
    tie_breakers = np.random.RandomState(seed).permutation(len(firsts))
    by_class = np.lexsort((tie_breakers, group_labels))
    spare = by_class[np.bincount(group_labels)[group_labels[by_class]] > 1]
    folds = []
    for number in range(min(_FOLDS, len(spare))):
        fold = np.isin(group_of, spare[number::_FOLDS])
        emptied = ~np.isin(labels, labels[~fold])  # a group with labels of several classes can still empty one
        folds.append(fold & ~np.isin(group_of, group_of[emptied]))
    return [fold for fold in folds if fold.any()]


def _with_labels_from_names(labels: np.ndarray, rows: np.ndarray, name_logits: np.ndarray) -> np.ndarray:
    """Gives each class without a label the unlabeled `rows` that suit its name best. There must be one for each."""
    labels = labels.copy()
    missing = np.setdiff1d(np.arange(name_logits.shape[1]), labels)
    available = np.sum(labels[rows] == NO_LABEL) // (4 * max(1, len(missing)))
    for _ in range(int(np.clip(available, 1, _MAX_LABELS_FROM_NAME))):
        for label in missing:
            scores = np.where(labels[rows] == NO_LABEL, name_logits[:, label], -np.inf)
            labels[rows[scores.argmax()]] = label
    return labels
