"""Billion-scale self-training (Yalniz et al., 2019).

A trained teacher ranks the pool for each class. A student learns each class's best images, and then the true labels.
Here that fine-tuning is the last steps of the one schedule, and an image that several classes chose is taught all of
them at once.
"""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from coaching_jax.core.batch import Batch, StudentView, View, after_cutmix
from coaching_jax.core.diagnostics import pseudo_label_metrics
from coaching_jax.core.learner import Learner, Logits, Metrics, Terms, Tree
from coaching_jax.core.losses import cross_entropy
from coaching_jax.core.traced import is_on
from coaching_jax.methods.interface import (
    Curating,
    State,
    between,
    optimizer_of,
    scaled,
    supervised_loss,
    train_student,
)
from coaching_jax.methods.per_example import check_size
from coaching_jax.support.schema import NonNegative, PositiveCount, ProperFraction, Traced

_NO_IMAGE = np.iinfo(np.int32).max  # fills the row of a class that found too few images


@dataclasses.dataclass(frozen=True)
class SelfTraining(Curating):
    teacher = "pretrained"
    search_space = optimizer_of("student") | {
        "method.images_per_class": scaled(2),
        "method.finetune_share": between(0.01, 0.3),
    }

    images_per_class: PositiveCount = 8000  # their K
    classes_per_image: PositiveCount = 10  # their P
    finetune_share: ProperFraction = 0.1
    student_view: StudentView = "weak"
    labeled_weight: Traced[NonNegative] = 0.0

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", after_cutmix(self.student_view))

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        count = min(self.images_per_class, num_unlabeled)
        check_size(count, student.num_classes, "chosen images")
        return {"chosen": jnp.full((student.num_classes, count), _NO_IMAGE, jnp.int32)}  # each row is sorted

    def curate(self, memory: Tree, predictions: Iterable[tuple[np.ndarray, np.ndarray]]) -> Tree:
        candidates = []
        for indices, probabilities in predictions:
            top_classes = np.argsort(-probabilities, axis=1, kind="stable")[:, : self.classes_per_image]
            top_classes = top_classes.astype(np.int32)  # a large pool has billions of these
            top_scores = np.take_along_axis(probabilities, top_classes, axis=1)
            candidates.append((indices.repeat(top_classes.shape[1]), top_classes.ravel(), top_scores.ravel()))
        indices, classes, scores = map(np.concatenate, zip(*candidates, strict=True))

        # Each class keeps the best of the images that have it among their top classes.
        chosen = np.array(memory["chosen"])
        ranked = np.lexsort((-scores, classes))
        ends = np.bincount(classes, minlength=len(chosen)).cumsum()
        for row, best in zip(chosen, np.split(indices[ranked], ends[:-1]), strict=True):
            row[: len(best)] = np.sort(best[: len(row)])
        return {"chosen": chosen}

    def curated(self, memory: Tree) -> np.ndarray:
        return memory["chosen"][memory["chosen"] != _NO_IMAGE]

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        def has_chosen(row: jax.Array) -> jax.Array:
            return row.at[jnp.searchsorted(row, batch.pool_indices)].get(mode="clip") == batch.pool_indices

        view = after_cutmix(self.student_view)
        chosen_by = jax.vmap(has_chosen, out_axes=1)(state.memory["chosen"])
        pseudo_labels = chosen_by / jnp.maximum(chosen_by.sum(axis=-1, keepdims=True), 1)
        finetuning = state.step >= (1 - self.finetune_share) * state.student.total_steps

        def current(labeled: jax.Array, unlabeled: jax.Array) -> jax.Array:
            return jnp.where(finetuning, jnp.resize(labeled, unlabeled.shape), unlabeled)

        images = current(batch.views["labeled"], batch.views[view])
        true_labels = batch.mixed("labeled", batch.one_hot_labels(pseudo_labels))
        targets = current(true_labels, batch.mixed(view, pseudo_labels))

        def loss(logits: Logits) -> Terms:
            terms = {"pseudo_label": cross_entropy(logits[view], state.student.smoothed(targets, view))}
            if is_on(self.labeled_weight):
                terms["supervised"] = self.labeled_weight * supervised_loss(state.student, logits, batch)
            return terms

        views = self.views if is_on(self.labeled_weight) else (view,)
        updated, metrics, _ = train_student(state, batch.with_views(**{view: images}), views, key, loss)
        return updated, metrics | pseudo_label_metrics(pseudo_labels)
