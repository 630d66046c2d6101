"""From feature vectors and a few labels to a classifier. docs/fit.md describes the method."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from coaching_jax.apps.features import zero_shot
from coaching_jax.apps.features.head import fit_head
from coaching_jax.apps.features.logistic import Baseline, Linear, calibration_scale, tuned_baseline
from coaching_jax.apps.features.projection import Projection
from coaching_jax.apps.features.self_training import MIN_SHARE, self_train
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.training.log_files import Row
from coaching_jax.training.settings import Settings

_FOLDS = 5
_MAX_PSEUDO_LABELS = 2000  # or 20 a class. More hardly change a linear classifier
_LOGIT_SCALE = 0.35  # times log(classes + 1). Confidence then matches accuracy in the mean, with no label held out


class Learned(NamedTuple):
    projection: Projection
    classifier: Linear  # on projected features
    shares: np.ndarray | None = None  # of each class among the unlabeled rows, if the labels can estimate them
    metrics: tuple[Row, ...] = ()  # of the head's training

    def logits(self, features: np.ndarray) -> np.ndarray:
        return self.classifier.logits(self.projection.projected(features))

    def scaled(self, factor: float) -> "Learned":
        return self._replace(classifier=self.classifier.scaled(factor))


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
    def pool_projection(self) -> Projection:
        """The projection that is centred on all rows. It is made without labels, so the folds can share it."""
        return Projection.of(self.features, np.arange(len(self.features)), self.num_classes, self.widths)

    def learn(self, names: bool = True, feedback: bool = True) -> Learned:
        """Trains a classifier on all rows."""
        return self._learn_without(self.labeled[:0], names, feedback)

    def cross_validate(self, names: bool = True, feedback: bool = True) -> np.ndarray:
        """Returns the logits of the rows `held_out`, each from a classifier that was not trained on that row."""
        logits = [np.zeros((0, self.num_classes), np.float32)]
        for fold in self.folds:
            rows = self.labeled[fold]
            logits.append(self._learn_without(rows, names, feedback).logits(self.features[rows]))
        return np.concatenate(logits)

    def calibrate(self, learned: Learned, is_unbiased: np.ndarray) -> tuple[Learned, np.ndarray]:
        """Returns the classifier and the logits of `held_out`, scaled to suit the held-out rows in the mask."""
        logits = self.cross_validate()
        scale = calibration_scale(logits[is_unbiased], self.labels[self.held_out][is_unbiased])
        return learned.scaled(scale), scale * logits

    def baseline(self) -> Baseline | None:
        """Returns tuned logistic regression on the features as `pool_projection` centres them.

        There is none if a class has no label.
        """
        labels = self.labels[self.labeled]
        if len(np.unique(labels)) < self.num_classes:
            return None
        return tuned_baseline(self.pool_projection.centred(self.features[self.labeled]), labels, self.folds)

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        """The labeled rows and a sample of the others, from which the teacher starts."""
        unlabeled = np.random.RandomState(self.settings.seed).permutation(np.flatnonzero(self.labels == NO_LABEL))
        return np.union1d(self.labeled, unlabeled[: max(_MAX_PSEUDO_LABELS, 20 * self.num_classes)])

    @functools.cached_property
    def _denoised_name_logits(self) -> np.ndarray:
        """For the rows `_sample`."""
        assert self.name_logits is not None
        projected = self.pool_projection.projected(self.features[self._sample])
        return zero_shot.denoised(self.name_logits[self._sample], projected)

    def _learn_without(self, held_out: np.ndarray, names: bool, feedback: bool) -> Learned:
        is_kept = ~np.isin(self._sample, held_out)
        sample = self._sample[is_kept]
        labels = self.labels.copy()
        name_logits = np.zeros((len(sample), self.num_classes), np.float32)
        if names and self.name_logits is not None:
            name_logits = self._denoised_name_logits[is_kept]
            name_logits = zero_shot.name_weight(name_logits, labels[sample]) * name_logits
            labels[sample] = zero_shot.labels_from_names(name_logits, labels[sample])
        is_labeled = labels[sample] != NO_LABEL
        labeled = sample[is_labeled]
        unlabeled = sample[~is_labeled]

        # A class that still has no label is absent from the pool. The others are numbered again without it.
        present, labels[labeled] = np.unique(labels[labeled], return_inverse=True)
        projection = self.pool_projection.centred_between_classes(self.features[labeled], labels[labeled])
        projected = projection.projected(self.features)
        kernel = np.zeros((projected.shape[1], self.num_classes), np.float32)
        bias = np.full(self.num_classes, np.log(MIN_SHARE / self.num_classes), np.float32)
        if len(present) == 1:
            bias[present] = 0
            return Learned(projection, Linear(kernel, bias))

        teacher, shares = self_train(
            projected[labeled], labels[labeled], projected[unlabeled], name_logits[~is_labeled][:, present]
        )
        pool = np.delete(np.arange(len(labels)), held_out)
        student = fit_head(projected[pool], labels[pool], teacher.kernel, self.settings, feedback)
        scale = _LOGIT_SCALE * np.log(len(present) + 1)
        kernel[:, present] = scale * (student.kernel + teacher.kernel) / 2
        bias[present] = scale * teacher.bias
        # With about one label a class, counting the predictions estimates the shares better.
        num_given = np.sum(self.labels[sample] != NO_LABEL)  # without those from the names
        has_estimate = num_given >= 2 * len(present) and len(present) == self.num_classes
        return Learned(projection, Linear(kernel, bias), shares if has_estimate else None, tuple(student.rows))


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
