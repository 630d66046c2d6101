"""Can the feedback learn how far to trust each adviser? `fit` does without it, because of what this measures.

    python benchmarks/feedback_trust.py FOLDER [--quality best] [--rates 0.1 1]

The teacher is a weighted sum of the advisers, and its weights are all that it learns, from the student's labeled loss
alone. The control has the same first weights, fixed. All is scored on validation images, as a gain over the control.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from fit_accuracy import print_row, scores
from flax import linen as nn
from image_collections import collections_in

from coaching_jax.apps.features import head, learning
from coaching_jax.apps.features.trust import Trust
from coaching_jax.apps.fit.recipe import fit_settings
from coaching_jax.models.network import Network, Outputs
from coaching_jax.models.projection import NoBackbone


class Mix(Network):
    @nn.compact
    def features_and_logits(self, images: jax.Array, train: bool) -> Outputs:
        weights = self.get_variable("params", "trust")
        logits = images @ jnp.tensordot(weights, self.get_variable("constants", "advisers"), 1)
        return Outputs(images, logits, images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quality", choices=("fast", "best"), default="best")
    parser.add_argument("--labels", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--rates", nargs="+", type=float, default=[0.1, 1])
    parser.add_argument("--draws", type=int, default=6)
    arguments = parser.parse_args()
    collections = [each for each in collections_in(arguments.folder) if each.is_in_means]
    print("| Labels | Arm |", " | ".join(each.folder.name for each in collections), "| Mean |")
    for labels in arguments.labels:
        draws = {each: [each.draw(labels, seed, True) for seed in range(arguments.draws)] for each in collections}
        score = functools.partial(scores, draws, arguments.quality)
        arms = {"as shipped, with trust from cross-validation": score(fit_settings({}))}
        with (
            mock.patch.object(learning, "learned_trust", lambda default, *_: default),
            mock.patch.object(learning._Evidence, "learn", learn_with_a_mix),
        ):
            only_feedback = {"method.supervised_weight": 0, "teacher.weight_decay": 0}
            control = score(fit_settings(only_feedback | {"teacher.lr": 0}))
            for rate in arguments.rates:
                arms[f"by the feedback, at {rate}"] = score(fit_settings(only_feedback | {"teacher.lr": rate}))
        for name, values in arms.items():
            print_row(f"{labels} | {name}", values - control, [True] * len(collections))


def learn_with_a_mix(evidence: Any, trust: Trust, recipe: head.HeadRecipe, feedback: bool) -> learning.Learned:
    random = np.random.default_rng(recipe.seed)
    draws = [head._draw(phase, evidence.labels, evidence.pool, random) for phase in (recipe.method, recipe.finetuning)]
    features = np.pad(evidence.projected, ((0, 1024 - len(evidence.projected)), (0, 0)))
    kernel, weights = train(recipe, features, evidence.advisers, np.float32(trust), *draws)
    learned = Trust(*np.maximum(weights, 1e-3).tolist())
    return learning.Learned(evidence.joined(np.asarray(kernel), learned), {})


@functools.partial(jax.jit, static_argnums=0)
def train(recipe: head.HeadRecipe, features: Any, advisers: Any, trust: Any, draws: Any, last_draws: Any) -> Any:
    course = recipe.method.course
    state = head._first_state(course, jnp.zeros_like(advisers[0]), advisers[0], len(features))
    weights = {"params": {"trust": trust}, "constants": {"advisers": advisers}}
    teacher = state.teacher.create(Mix(NoBackbone(), advisers.shape[-1]), weights, course.teacher, course.stages.steps)
    key = jax.random.key(recipe.seed)
    state, _ = head._take_steps(recipe.method, dataclasses.replace(state, teacher=teacher), features, draws, key, 1.0)
    last = head._first_state(recipe.finetuning.course, head._kernel_of(state), advisers[0], len(features))
    last, _ = head._take_steps(recipe.finetuning, last, features, last_draws, key, 1.0)
    return head._kernel_of(last), state.teacher.params["trust"]


if __name__ == "__main__":
    main()
