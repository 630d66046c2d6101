"""Coaching as a scikit-learn estimator, for any feature vectors. It reads and writes no file."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from flax.traverse_util import flatten_dict
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from coaching_jax.apps.features.learning import Task
from coaching_jax.apps.features.projection import to_unit_length
from coaching_jax.apps.fit.recipe import fit_settings, head_settings
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.labels import is_no_label, refuse_cast_minus_one, refuse_stand_ins
from coaching_jax.training.settings import Settings

__all__ = ["CoachingClassifier"]

# The head sees only a row's direction, which suits embeddings. With fewer features than this, its length matters too.
_FEW_FEATURES = 32


class CoachingClassifier(ClassifierMixin, BaseEstimator):
    """The classifier of `coaching fit`, on feature vectors of your own.

    It projects the rows on their principal axes, self-trains a teacher for their estimated class shares, and coaches a
    linear student. It suits embeddings best. Put a StandardScaler before it if the features' units differ.

    Args:
        method: `coaching`, the name of another method, or a subclass of `coaching_jax.extend.Method`.
        steps: the number of training steps. None, here and in the next two, means the default of `coaching fit`.
        learning_rate: the learning rate of the student and of the teacher.
        dropout: the share of the projected features that the strong view zeroes.
        config: other keys to change, as in {"method.feedback_weight": 2}.
        random_state: a number, a numpy RandomState, or None for numpy's global one.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns.
        transduction_: for each row of the training data, its label, or the predicted one if it had none.
        n_features_in_: the number of features.
    """

    def __init__(
        self,
        method: Any = "coaching",
        *,
        steps: int | None = None,
        learning_rate: float | None = None,
        dropout: float | None = None,
        config: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.steps = steps
        self.learning_rate = learning_rate
        self.dropout = dropout
        self.config = config
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learns from labeled and unlabeled rows.

        Args:
            X: of shape (rows, features).
            y: of shape (rows,), with -1, None or NaN for an unlabeled row.

        Raises:
            ValueError: if fewer than two classes have a label, if y holds -100 or "NA" among numbers, or if a
                setting is not allowed.
            ArithmeticError: if training diverges.
        """
        settings = self._settings()
        rows, targets = validate_data(self, X, _with_minus_one_for_missing(y), dtype=np.float64)
        is_labeled = ~_is_unlabeled(targets)
        if set(np.asarray(y).ravel().tolist()) == {-1, 1}:
            warnings.warn("y holds only -1 and 1, so -1 is taken for a class and not for unlabeled.", stacklevel=2)
            is_labeled[:] = True
        known = targets[is_labeled]
        refuse_cast_minus_one(y, "y")
        refuse_stand_ins(_names(known), "y")
        if known.dtype == object and not any(isinstance(label, str) for label in known):  # numbers beside a None
            known = np.array(known.tolist())
        check_classification_targets(known)
        self.classes_, class_indices = np.unique(known, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"A classifier needs labels of two classes or more, and y has {len(self.classes_)} class.")
        labels = np.full(len(rows), NO_LABEL)
        labels[is_labeled] = class_indices

        self._mean = rows.mean(axis=0)
        self._radius = np.sqrt(rows.var(axis=0).sum()) or 1.0
        task = Task(self._directions(rows), labels, len(self.classes_), settings)
        self._learned = task.learn()
        predicted = self._learned.logits(task.features).argmax(axis=1)
        self.transduction_ = self.classes_[np.where(is_labeled, labels, predicted)]
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Returns the probability of each class, of shape (rows, classes), for X of shape (rows, features)."""
        check_is_fitted(self, "classes_")
        rows = validate_data(self, X, dtype=np.float64, reset=False)
        # In float64, a row's result does not depend on how many others come with it.
        return softmax(self._learned.logits(self._directions(rows).astype(np.float64)), axis=-1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns the most likely label of each row of X."""
        most_likely = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_likely]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Returns the accuracy on the labeled rows, so that cross-validation can take y as `fit` does."""
        predicted = self.predict(X)
        targets = column_or_1d(y)
        scored = np.ones(len(targets), bool) if _is_unlabeled(self.classes_).any() else ~_is_unlabeled(targets)
        refuse_stand_ins(_names(targets[scored]), "y", known=_names(self.classes_))
        weights = None if sample_weight is None else np.asarray(sample_weight)[scored]
        return accuracy_score(targets[scored], predicted[scored], sample_weight=weights)

    def _directions(self, rows: np.ndarray) -> np.ndarray:
        """Scales the rows to unit length. Few features first gain a constant one, which keeps different rows apart."""
        if rows.shape[1] < _FEW_FEATURES:
            rows = np.column_stack([rows - self._mean, np.full(len(rows), self._radius)])
        largest = np.abs(rows).max(axis=1, keepdims=True)  # so that float32 holds rows of any scale
        return to_unit_length((rows / np.where(largest > 0, largest, 1)).astype(np.float32))

    def _settings(self) -> Settings:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        keys = {
            "seed": seed,
            "method.name": self.method,
            "steps": self.steps,
            "student.lr": self.learning_rate,
            "teacher.lr": self.learning_rate,
            "augment.feature_dropout": self.dropout,
        }
        overrides = {key: value for key, value in keys.items() if value is not None}
        overrides |= flatten_dict(dict(self.config or {}), sep=".")
        for key in overrides:
            if key.startswith("data.") or key in ("student.arch", "student.init", "student.freeze"):
                raise ValueError(f"{key} is about images, and this classifier takes feature vectors.")
        return head_settings(fit_settings(overrides))


def _is_unlabeled(targets: np.ndarray) -> np.ndarray:
    return np.array([is_no_label(target) for target in targets.tolist()], bool)


def _names(labels: np.ndarray) -> set[str]:
    """Returns the labels as a file would spell them. Beside a NaN, whole numbers have become floats."""
    return {str(label).removesuffix(".0") for label in labels.tolist()}


def _with_minus_one_for_missing(y: Any) -> Any:
    """scikit-learn's validation refuses NaN and None among the labels."""
    array = np.asarray(y)
    if array.ndim != 1 or array.dtype.kind not in "fO":
        return y
    return np.where(_is_unlabeled(array), NO_LABEL, array)
