"""What every method must do."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from coaching_jax.experiment.configuration import load_settings
from coaching_jax.methods import METHODS, per_example
from tests.making import builder_of, first_state, flat, raw_batch, shipped_step
from tests.running import assert_same_bits, overrides, rows, run_here, snapshot, stored

LABELED = 12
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
        },
    ),
    "uda with its back-off": ("uda", {"method.uda_backoff": True, "method.uda_weight": 20}),
    "mixmatch with its back-off": ("mixmatch", {"method.consistency_backoff": True}),
    "freematch with targets from the average": ("freematch", {"method.targets": "average"}),
    "self_training from its teacher": ("self_training", {"start_from_teacher": True, "method.labeled_weight": 1}),
}


def write_idx(folder, hidden_labels):
    """Forty images, so that a batch of sixteen can hold one of them twice."""
    folder.mkdir()
    labels = np.concatenate([np.arange(LABELED) % 3, hidden_labels]).astype(np.uint8)
    images = np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8)
    for part in ("train", "t10k"):
        for name, array in ((f"{part}-images-idx3-ubyte", images), (f"{part}-labels-idx1-ubyte", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / name).write_bytes(header + array.tobytes())
    return folder


def command(variant, data, workdir):
    method, changes = VARIANTS[variant]
    split = {"data.path": data, "data.split": "ordered", "data.num_labeled": LABELED, "data.num_validation": 0}
    words = overrides(**TINY, **split, **changes, augment__ops="none", student__dropout=0.2, data__test="none")
    return ["train", f"--config=digits:{method}", *words, f"--workdir={workdir}"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_idx(tmp_path_factory.mktemp("contract") / "data", np.arange(40 - LABELED) % 3)


def test_every_method_resumes_exactly_ignores_hidden_labels_and_agrees_on_eight_devices(data, tmp_path, subtests):
    commands = json.dumps([command(variant, data, tmp_path / variant / "eight") for variant in VARIANTS])
    program = f"import sys; from coaching_jax.cli.main import main; sys.exit(max(map(main, {commands})))"
    eight = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, capture_output=True, text=True
    )
    assert eight.returncode == 0 and "Devices: 8 x cpu" in eight.stderr, eight.stderr
    relabeled = write_idx(tmp_path / "relabeled", np.zeros(40 - LABELED))
    for variant in VARIANTS:
        with subtests.test(variant):
            whole, resumed, blind = (tmp_path / variant / name for name in ("whole", "resumed", "blind"))
            run_here(*command(variant, data, whole)).json()
            shutil.rmtree(shutil.copytree(whole, resumed) / "checkpoints/6")
            assert "Resuming from step 3" in run_here(*command(variant, data, resumed)).stderr
            assert_same_bits(whole, resumed)
            run_here(*command(variant, relabeled, blind)).json()
            assert_same_bits(whole, blind)
            # The hidden labels score the pseudo labels, and no more. LGA's first ones are ties, which rounding breaks.
            if variant not in ("supervised", "lga"):
                scores = [rows(tmp_path / variant / name)[0]["pseudo_label_top1"] for name in ("whole", "eight")]
                assert scores[0] == scores[1] != rows(blind)[0]["pseudo_label_top1"]
            on_eight = stored(tmp_path / variant / "eight")
            for name, array in stored(whole).items():
                np.testing.assert_allclose(array, on_eight[name], atol=1e-4, rtol=0, err_msg=name)


def steps_of(settings, seeds):
    state = first_state(builder_of(settings))
    if "chosen" in state.memory:  # what the survey of the pool would have filled
        state = state.replace(memory={"chosen": np.arange(state.memory["chosen"].size, dtype=np.int32).reshape(3, -1)})
    yield state, {}
    for seed in seeds:
        raw = raw_batch(settings).replace(unlabeled=raw_batch(settings, seed=seed).unlabeled)
        state, metrics = shipped_step(settings)(state, raw)
        yield state, metrics


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "supervised"])
def test_other_unlabeled_images_give_other_weights(variant):
    method, changes = VARIANTS[variant]
    settings = load_settings(f"digits:{method}", TINY | changes | {"augment.ops": "none"})
    (*_, (one, _)), (*_, (other, _)) = steps_of(settings, [0, 1, 2]), steps_of(settings, [3, 4, 5])
    assert not np.allclose(flat(one.student.params), flat(other.student.params), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["temporal_ensemble", "lga", "self_training"])
def test_per_example_state_past_its_limit_is_refused(method, data, tmp_path, monkeypatch):
    monkeypatch.setattr(per_example, "MAX_NUMBERS", 100)
    run_here(*command(method, data, tmp_path)).assert_refused("by 3 classes", "limit is 100 numbers")
    assert snapshot(tmp_path) == {}


def test_methods_are_frozen_dataclasses_that_subclass_no_other():
    for method in METHODS.values():
        assert dataclasses.is_dataclass(method) and hash(method())
        assert not set(method.__mro__[1:]) & set(METHODS.values())
