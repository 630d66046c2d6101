"""Every preset learns the digits with its own losses and schedule. The `miniatures` benchmark has many more classes."""

import pytest

from benchmarks.accuracy.miniatures import Scale, baseline_of, miniature, starts_from_a_trained_teacher
from coaching_jax.configs import PRESETS, preset_methods
from tests.running import overrides, run_here

DIGITS = Scale("mlp64", 240, images_per_step=64, image_size=8, labeled=200, validation=200, pool_per_class=110)
NAMES = [f"{preset}:{method}" for preset in PRESETS for method in preset_methods(preset)]
NAMES.remove("digits_feedback:coaching")  # it needs more steps, which tests/cli/test_train.py gives it


def train_miniature(name, workdir, **changes):
    keys = miniature(name, DIGITS) | {"data.name": "digits", "augment.flip": False, "augment.crop": 0}
    if not name.endswith(":coaching"):  # a preset's operations are slow to compile, so one method stands for all
        keys["augment.ops"] = "none"
    if starts_from_a_trained_teacher(name):
        keys["teacher.init"] = workdir / "first_teacher"
        train_miniature(baseline_of(name), keys["teacher.init"]).json()
    keys |= {"eval_every": DIGITS.steps, "log_every": DIGITS.steps}
    return run_here("train", f"--config={name}", *overrides(**keys | changes), f"--workdir={workdir}")


def quick_or_slow(name):
    """The quick suite has the demo, and the presets that people rent a pod for."""
    return pytest.param(
        name, marks=[] if name in ("digits:coaching", "imagenet10:coaching", "imagenet10:uda") else pytest.mark.slow
    )


@pytest.mark.parametrize("name", list(map(quick_or_slow, NAMES)))
def test_every_preset_learns(name, tmp_path):
    assert train_miniature(name, tmp_path).json()["validation"]["top1"] > 0.45  # chance is 0.1


@pytest.mark.parametrize("name", ["imagenet10:coaching", "imagenet10:uda"])
def test_the_imagenet_presets_fail_that_with_the_tables_literal_values(name, tmp_path):
    result = train_miniature(name, tmp_path, method__uda_backoff=False)
    assert result.json()["validation"]["top1"] < 0.3
