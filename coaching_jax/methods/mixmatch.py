"""MixMatch (Berthelot et al., 2019, Algorithm 1), with their two augmentations of each unlabeled image.

All the blends pass through the network as one batch, where the authors interleave three.
"""

import dataclasses

import jax
import jax.numpy as jnp

from coaching_jax.core.batch import Batch, StudentView, View, independent_of_weak
from coaching_jax.core.diagnostics import pseudo_label_metrics
from coaching_jax.core.learner import Learner, Logits, Metrics, Terms, Tree
from coaching_jax.core.losses import cross_entropy, hard_labels, squared_error
from coaching_jax.methods.backoff import backed_off, first_backoff, next_backoff
from coaching_jax.methods.ict import mix_up
from coaching_jax.methods.interface import Method, State, optimizer_of, scaled, train_student
from coaching_jax.support.schema import Count, NonNegative, Positive, Traced


@dataclasses.dataclass(frozen=True)
class MixMatch(Method):
    search_space = optimizer_of("student") | {
        "method.consistency_weight": scaled(5),
        "method.mixup_alpha": scaled(4),
        "method.temperature": scaled(2),
    }

    consistency_weight: Traced[NonNegative] = 75.0
    consistency_warmup_steps: Count = 0
    consistency_backoff: bool = False
    temperature: Traced[Positive] = 0.5
    mixup_alpha: Traced[Positive] = 0.75
    student_view: StudentView = "weak"

    @property
    def views(self) -> tuple[View, ...]:
        return ("labeled", "weak", independent_of_weak(self.student_view))

    def init(self, student: Learner, num_unlabeled: int) -> Tree:
        return {"backoff": first_backoff()} if self.consistency_backoff else {}

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        guess_key, mix_key, student_key = jax.random.split(key, 3)

        # Guess one label from both views, and sharpen it.
        first, second = state.student.forward(batch.select(*self.views[1:]), guess_key).logits.values()
        log_sum = jnp.logaddexp(jax.nn.log_softmax(first), jax.nn.log_softmax(second))
        guesses = jax.nn.softmax(log_sum / self.temperature)

        # Blend everything with everything, keeping each image nearer to itself.
        all_images = jnp.concatenate([batch.views[view] for view in self.views])
        all_targets = jnp.concatenate([batch.mixed("labeled", batch.one_hot_labels(guesses)), guesses, guesses])
        blends = mix_up(all_images, all_targets, self.mixup_alpha, mix_key, mostly_own=True)
        (labeled, unlabeled), (labels, targets) = (jnp.split(part, [len(batch.labels)]) for part in blends)

        weight = self.consistency_weight * state.ramp(self.consistency_warmup_steps)
        if self.consistency_backoff:
            backoff = next_backoff(state.memory["backoff"], guesses)
            weight = backed_off(weight, backoff, self.temperature)
            state = state.replace(memory={"backoff": backoff})

        def loss(logits: Logits) -> Terms:
            supervised = cross_entropy(logits["labeled"], state.student.smoothed(labels, "labeled"))
            return {"supervised": supervised, "consistency": weight * squared_error(logits["strong"], targets)}

        blended = batch.with_views(labeled=labeled, strong=unlabeled)
        updated, metrics, _ = train_student(state, blended, ("labeled", "strong"), student_key, loss)
        return updated, {**metrics, **pseudo_label_metrics(hard_labels(guesses)), "consistency_weight": weight}
