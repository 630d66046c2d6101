"""The same tuning for Coaching and its rivals in the fast recipe: short runs from one start, on validation images.

    python benchmarks/fast_trials.py CIFAR_FOLDERS --workdir=DIR [--trials ...] [--steps 1500] [--seed 100]

It resumes.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import coaching_jax
from coaching_jax.core.batch import Batch, taught
from coaching_jax.core.learner import Learner, Logits
from coaching_jax.core.losses import cross_entropy
from coaching_jax.methods.coaching import Coaching
from coaching_jax.methods.interface import supervised_loss

_PRESET = "cifar10_fast"
_SUREST_SHARE = 2 / 3  # 3,000 of a class's 4,500 images, as in the rounds' best trial


@dataclasses.dataclass(frozen=True)
class SurestOnly(Coaching):
    """The student learns from each class's surest images in the batch, as a round does from those in the pool."""

    def _student_loss(self, logits: Logits, pseudo_labels: jax.Array, student: Learner, batch: Batch) -> jax.Array:
        batch_size, num_classes = pseudo_labels.shape
        classes = pseudo_labels.argmax(axis=-1)
        confidence = pseudo_labels.max(axis=-1)
        is_surer_classmate = (classes == classes[:, None]) & (confidence > confidence[:, None])
        kept = is_surer_classmate.sum(axis=-1) < _SUREST_SHARE * batch_size / num_classes
        smoothing = student.settings.label_smoothing
        loss = cross_entropy(logits[taught(self.student_view)], pseudo_labels, smoothing, kept / jnp.mean(kept))
        return loss + self.labeled_weight * supervised_loss(student, logits, batch)


_INITS = {
    "coaching": ("student.init", "teacher.init"),
    "freematch": ("student.init",),
    "self_training": ("teacher.init",),
}
_UNTUNED: dict[str, dict[str, Any]] = {
    "coaching": {"student.lr": 0.04},
    "freematch": {"student.lr": 0.04},
    "self_training": {"student.lr": 0.04, "method.images_per_class": 4000},
}
_LOWER_RATE = {"student.lr": 0.02}
_SUREST = {"method.name": SurestOnly}
# Each trial's method, and its changes to that method's untuned settings.
_TRIALS: dict[str, tuple[str, dict[str, Any]]] = {
    "coaching": ("coaching", {}),
    "coaching_lower_rate": ("coaching", _LOWER_RATE),
    "coaching_surest": ("coaching", _SUREST),
    "coaching_surest_lower_rate": ("coaching", _SUREST | _LOWER_RATE),
    "freematch": ("freematch", {}),
    "freematch_lower_rate": ("freematch", _LOWER_RATE),
    "freematch_lower_weight": ("freematch", {"method.consistency_weight": 1}),
    "freematch_quicker_average": ("freematch", {"student.ema_decay": 0.98}),
    "round": ("self_training", {}),
    "round_lower_rate": ("self_training", _LOWER_RATE),
    "round_surest": ("self_training", {"method.images_per_class": 3000}),
    "round_heavier_labels": ("self_training", {"method.labeled_weight": 1}),
}


def validation_top1(name: str, method: str, changes: dict[str, Any], arguments: argparse.Namespace) -> float:
    config = coaching_jax.get_config(f"{_PRESET}:{method}")
    config.update(seed=arguments.seed, eval_every=100_000)  # so, only at the end
    config.data.update(path=arguments.folder, split_seed=arguments.seed, test="none")
    config.update_from_flattened_dict({key: value for key, value in changes.items() if key != "method.name"})
    values = config.to_dict()
    values["method"]["name"] = changes.get("method.name", method)
    return 100 * coaching_jax.train(values, arguments.workdir / name)["validation"]["top1"]


def on_the_labels() -> dict[str, Any]:
    """What makes the baseline's preset into the start that the other methods take on the labels."""
    preset = coaching_jax.get_config(_PRESET)
    changes = {f"augment.{key}": value for key, value in preset.augment.items()}
    changes |= {f"student.{key}": preset.student[key] for key in ("label_smoothing", "dropout")}
    return changes | {"steps": preset.start_on_labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--trials", nargs="+", choices=_TRIALS, default=list(_TRIALS))
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    print("| Trial | Validation top-1 |\n|---|---|")
    print(f"| start | {validation_top1('start', 'supervised', on_the_labels(), arguments):.2f} |", flush=True)
    start = str(arguments.workdir / "start")
    for name in arguments.trials:
        method, changes = _TRIALS[name]
        from_start = {"steps": arguments.steps, "start_on_labels": 0} | dict.fromkeys(_INITS[method], start)
        score = validation_top1(name, method, from_start | _UNTUNED[method] | changes, arguments)
        print(f"| {name} | {score:.2f} |", flush=True)


if __name__ == "__main__":
    main()
