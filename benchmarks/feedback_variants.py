"""Does any form of the feedback help the fast recipe? Short runs of `cifar10_fast`, scored on validation images.

    python benchmarks/feedback_variants.py CIFAR_FOLDERS --workdir=DIR [--steps 1500] [--seeds 100 101]

The student soon fits its labels, and an exam on them then says little. So some arms keep a tenth of the labels for the
exam alone. It resumes.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import coaching_jax
from coaching_jax.core.batch import Batch
from coaching_jax.core.learner import Learner
from coaching_jax.data.collection import Decoded
from coaching_jax.data.locate import open_train
from coaching_jax.data.splits import split
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.methods.coaching import Coaching

_PRESET = "cifar10_fast"
_TRAINED = 3600
_EXAM_SIZE = 100
_CONTROL = {"method.feedback": "none", "method.labels": "soft"}
_EAGER = {"teacher.lr": 0.1, "method.feedback_every": 4}
# Each arm's changes to the preset, and whether its exam is on the labels that it does not train on.
_ARMS: dict[str, tuple[dict[str, Any], bool]] = {
    "control": (_CONTROL, False),
    "preset": ({}, False),
    "fewer_labels_control": ({"data.num_labeled": _TRAINED, **_CONTROL}, False),
    "held_out": ({"data.num_labeled": _TRAINED}, True),
    "held_out_eager": ({"data.num_labeled": _TRAINED, **_EAGER}, True),
}


@dataclasses.dataclass(frozen=True)
class HeldOutExam(Coaching):
    folder: str = ""
    split_seed: int = 0

    def _examine(self, student: Learner, batch: Batch, key: jax.Array) -> Any:
        held = held_out(self.folder, self.split_seed)
        drawn = jax.random.choice(key, len(held), (_EXAM_SIZE,), replace=False)
        images = jnp.asarray(held.pixels)[drawn] / 255
        return super()._examine(student, Batch({"labeled_weak": images}, jnp.asarray(held.labels)[drawn]), key)


@functools.cache
def held_out(folder: str, split_seed: int) -> Decoded:
    """The preset's labeled images that a run with fewer labels leaves out."""
    data = dataclasses.replace(load_settings(_PRESET).data, path=folder, split_seed=split_seed)
    train = open_train(data)
    trained = split(train, dataclasses.replace(data, num_labeled=_TRAINED)).labeled
    return train.decoded(data.training_framing(train.channels), np.setdiff1d(split(train, data).labeled, trained))


def validation_top1(arm: str, seed: int, arguments: argparse.Namespace) -> float:
    changes, is_held_out = _ARMS[arm]
    config = coaching_jax.get_config(_PRESET)
    config.update(seed=seed, steps=arguments.steps)
    config.data.update(path=arguments.folder, split_seed=seed, test="none")
    config.update_from_flattened_dict(changes)
    values = config.to_dict()
    if is_held_out:
        values["method"] |= {"name": HeldOutExam, "folder": arguments.folder, "split_seed": seed}
    return 100 * coaching_jax.train(values, arguments.workdir / f"{arm}_{seed}")["validation"]["top1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101])
    parser.add_argument("--arms", nargs="+", choices=_ARMS, default=list(_ARMS))
    arguments = parser.parse_args()
    print("| Arm |", " | ".join(f"Seed {seed}" for seed in arguments.seeds), "|")
    for arm in arguments.arms:
        scores = [validation_top1(arm, seed, arguments) for seed in arguments.seeds]
        print(f"| {arm} |", " | ".join(f"{score:.2f}" for score in scores), "|", flush=True)


if __name__ == "__main__":
    main()
