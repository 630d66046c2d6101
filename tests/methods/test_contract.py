"""What every method must do."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest

from coaching_jax.experiment.configuration import load_settings
from coaching_jax.experiment.preparing import open_data
from coaching_jax.methods import METHODS, per_example
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.trainer import Trainer
from tests.making import flat, take_all
from tests.running import assert_same_bits, overrides, rows, run_all_apart, run_here, snapshot, stored

LABELED = 12
HIDDEN_LABELS = np.arange(40 - LABELED) % 3
TINY = {
    **{"batch_size": 8, "unlabeled_batch_size": 16, "data.image_size": 8, "steps": 6, "checkpoint_every": 3},
    **{"student.arch": "mlp8", "teacher.arch": "mlp8"},
}
EAGER = {"pseudo_label": {"method.threshold": 0}, "fixmatch": {"method.threshold": 0}}  # or six steps teach nothing
VARIANTS = {name: (name, EAGER.get(name, {})) for name in METHODS} | {
    "coaching with FreeMatch": ("coaching", {"method.consistency": "freematch", "method.gradient_decay": 0.9}),
    "coaching with VAT and CutMix": ("coaching", {"method.consistency": "vat", "augment.cutmix": 0.5}),
    "coaching in stages, with a teacher that follows": (
        "coaching",
        {
            **{
                "start_on_labels": 1,
                "end_on_labels": 1,
                "student.optimizer": "muon",
                "teacher.freeze": "backbone_weights",
            },
            **{"method.follow_decay": 0.9, "method.feedback_every": 3, "method.labeled_weight": 1},
            **{"method.label_temperature": 0.5, "method.label_alignment": 1},
            **{"student.logit_adjustment": 1, "teacher.logit_adjustment": 0.5},
        },
    ),
    "coaching with mixup and a threshold": (
        "coaching",
        {"method.mixup_weight": 1, "method.adaptive_threshold_decay": 0.5, "student.logit_adjustment": 1, "seed": 1},
    ),
    "uda with its back-off": ("uda", {"method.uda_backoff": True, "method.uda_weight": 20}),
    "mixmatch with its back-off": ("mixmatch", {"method.consistency_backoff": True}),
    "freematch with targets from the average": (
        "freematch",
        {"method.targets": "average", "student.logit_adjustment": 1},
    ),
    "self_training from its teacher": ("self_training", {"start_from_teacher": True, "method.labeled_weight": 1}),
}


def quick_or_slow(variants):
    quick = ("coaching", "supervised", "uda", "self_training")
    return [pytest.param(variant, marks=[] if variant in quick else pytest.mark.slow) for variant in variants]


def write_data(file, hidden_labels):
    """Forty images, so that a batch of sixteen can hold one of them twice."""
    images = np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8)
    labels = np.concatenate([np.arange(LABELED) % 3, hidden_labels])
    np.savez(file, images=images, labels=labels)
    return file


def changes_of(variant, data):
    split = {"data.path": data, "data.split": "ordered", "data.num_labeled": LABELED, "data.num_validation": 0}
    return TINY | split | VARIANTS[variant][1] | {"augment.ops": "none", "student.dropout": 0.2, "data.test": "none"}


def command(variant, data, workdir):
    method, _ = VARIANTS[variant]
    return ["train", f"--config=digits:{method}", *overrides(**changes_of(variant, data)), f"--workdir={workdir}"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("contract") / "data.npz", HIDDEN_LABELS)


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    """Gives a variant's finished run. The tests compare other runs with it, and those share its compilation."""

    @functools.cache
    def run(variant):
        workdir = tmp_path_factory.mktemp("reference")
        run_here(*command(variant, data, workdir)).json()
        return workdir

    return run


@pytest.mark.parametrize("variant", quick_or_slow(VARIANTS))
def test_it_resumes_exactly_and_the_hidden_labels_change_no_weight(variant, reference, tmp_path):
    relabeled = write_data(tmp_path / "relabeled.npz", np.zeros_like(HIDDEN_LABELS))
    run = tmp_path / "run"
    run_here(*command(variant, relabeled, run)).json()
    if variant not in ("supervised", "lga"):  # the hidden labels do score the pseudo labels
        assert rows(run)[-1]["pseudo_label_top1"] != rows(reference(variant))[-1]["pseudo_label_top1"]
    shutil.rmtree(run / "checkpoints/6")
    assert "Resuming from step 3" in run_here(*command(variant, relabeled, run)).stderr
    assert_same_bits(reference(variant), run)


@pytest.mark.parametrize("variant", quick_or_slow(VARIANTS))
def test_an_unchanged_fork_ends_with_its_parents_bits(variant, reference, tmp_path):
    run_here("train", f"--from={reference(variant)}@3", f"--workdir={tmp_path}").json()
    assert_same_bits(reference(variant), tmp_path)


@pytest.mark.parametrize("variant", quick_or_slow(variant for variant in VARIANTS if variant != "supervised"))
def test_other_unlabeled_images_give_other_weights(variant, data):
    """Nothing else differs, not even the pixels' mean."""
    method, _ = VARIANTS[variant]
    settings = load_settings(f"digits:{method}", changes_of(variant, data))
    source = open_data(settings)
    builder = StateBuilder(settings, source.summary, make_mesh())
    weights = builder.first_weights(source.sample(), {})

    def trained_on(pixels):
        state = builder.first_state(weights)
        if "chosen" in state.memory:  # what ranking the pool would have filled
            chosen = np.arange(state.memory["chosen"].size, dtype=np.int32).reshape(3, -1) % len(pixels)
            state = state.replace(memory={"chosen": np.sort(chosen)})
        trainer = Trainer(settings, dataclasses.replace(source, resident=pixels), builder.mesh, state)
        return flat(take_all(trainer, state).student.params)

    other = source.resident.copy()
    other[LABELED:] = 255 - other[LABELED:]
    assert not np.allclose(trained_on(source.resident), trained_on(other), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_every_method_agrees_on_eight_devices(data, reference, tmp_path, subtests):
    commands = [command(variant, data, tmp_path / variant) for variant in VARIANTS]
    assert "Devices: 8 x cpu" in run_all_apart(commands, JAX_NUM_CPU_DEVICES="8")
    for variant in VARIANTS:
        with subtests.test(variant):
            if variant not in ("supervised", "lga"):  # LGA's first pseudo labels are ties, which rounding breaks
                assert (
                    rows(reference(variant))[-1]["pseudo_label_top1"]
                    == rows(tmp_path / variant)[-1]["pseudo_label_top1"]
                )
            on_eight = stored(tmp_path / variant)
            for name, array in stored(reference(variant)).items():
                np.testing.assert_allclose(array, on_eight[name], atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("method", ["temporal_ensemble", "lga", "self_training"])
def test_per_example_state_past_its_limit_is_refused(method, data, tmp_path, monkeypatch):
    monkeypatch.setattr(per_example, "MAX_NUMBERS", 100)
    words = [*command(method, data, tmp_path), "--config.student.arch=mlp7"]  # whose state no other test has traced
    run_here(*words).assert_refused("by 3 classes", "limit is 100 numbers")
    assert snapshot(tmp_path) == {}


def test_methods_are_frozen_dataclasses_that_subclass_no_other():
    for method in METHODS.values():
        assert dataclasses.is_dataclass(method) and hash(method())
        assert not set(method.__mro__[1:]) & set(METHODS.values())
