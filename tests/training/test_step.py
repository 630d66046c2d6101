"""What keeps an accelerator busy and right: no stray transfer, few compilations, and the precision asked for."""

import re

import jax
import numpy as np
import pytest

from coaching_jax.core.batch import Batch
from coaching_jax.experiment import running
from coaching_jax.experiment.assembly import Assembly
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.launch.check import lower_step
from coaching_jax.training import evaluation, stepper
from coaching_jax.training.loop import Loop
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.step import jit_step
from tests.making import experiment_of, first_state, flat, raw_batch, shipped_step
from tests.running import overrides, rows, run_here, stored

SMALL = {"student.arch": "mlp8", "teacher.arch": "mlp8", "augment.ops": "none"}


def started(**changes):
    settings = load_settings("digits", SMALL | changes)
    source = running.open_data(settings)
    assembly = Assembly(settings, source.summary, make_mesh())
    return assembly.stepper(source), assembly.start(source, {})


def test_the_loop_makes_no_transfer_that_it_does_not_name(tmp_path):
    changes = {"steps": 9, "steps_per_call": 2, "start_on_labels": 3, "log_every": 2, "eval_every": 4}
    steps, state = started(**changes, checkpoint_every=5)
    with jax.transfer_guard("disallow"):
        Loop(steps, RunDirectory.at(tmp_path)).train(state, None)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            jax.jit(lambda x: x + 1)(np.ones(3))
    assert "validation_top1" in rows(tmp_path)[-1] and stored(tmp_path)["state/step"] == 9


def test_the_next_batches_are_on_the_devices_before_a_step_is_taken(monkeypatch):
    sent = []
    monkeypatch.setattr(stepper.Stepper, "_on_devices", lambda self, batches: sent.append(batches))
    steps, _ = started(steps=5)
    with steps.calls(0) as calls:
        assert [len(sent) for _ in calls] == [3, 4, 5, 5, 5]


def test_an_evaluation_waits_once(monkeypatch):
    steps, state = started()
    waits, wait = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda arrays: waits.append(len(arrays)) or wait(arrays))
    score = evaluation.evaluate(
        state.student.network, state.student.weights(), steps.source.evaluation_sets["test"], steps.mesh
    )
    assert score["examples"] == 500 and waits == [2]


def test_trials_that_differ_in_rates_and_weights_compile_once(tmp_path):
    jit_step.cache_clear()
    result = run_here("tune", "--config=digits", *overrides(**SMALL, steps=9), "--trials=3", f"--workdir={tmp_path}")
    assert result.json()["complete"] == 3
    assert (jit_step.cache_info().misses, jit_step.cache_info().hits) == (1, 2)
    assert len({rows(tmp_path / f"trial_{number}/seed_1000")[-1]["student_loss"] for number in range(3)}) == 3


def test_each_dial_reaches_the_step_with_its_own_value():
    values = {"student.lr": 0.3, "teacher.lr": 0.07, "student.weight_decay": 0.02, "teacher.weight_decay": 0.05}
    values |= {"method.feedback_weight": 3, "method.uda_weight": 0.6, "method.labeled_weight": 0.4}
    plain = {"student.warmup_steps": 0, "teacher.warmup_steps": 0, "method.uda_warmup_steps": 0, "augment.noise": 0}
    settings = load_settings("digits", SMALL | plain | values | {"method.uda_threshold": 0})
    state, raw = first_state(experiment_of(settings)), raw_batch(settings)
    images = {
        view: (raw.labeled if "labeled" in view else raw.unlabeled) / np.float32(255) for view in settings.method.views
    }
    expected, _ = jax.jit(settings.method.step)(state, Batch(images, raw.labels), jax.random.key(0))
    found, _ = shipped_step(settings)(state, raw)
    for role in ("student", "teacher"):
        np.testing.assert_allclose(flat(found.learners[role].params), flat(expected.learners[role].params), atol=1e-6)


def products(**changes):
    """The operands' type and the precision of each convolution in the step."""
    small = {"student.arch": "cnn2", "teacher.arch": "cnn2", "data.image_size": 8, "data.num_classes": 3}
    text = lower_step(load_settings("digits", SMALL | small | changes), make_mesh()).as_text()
    lines = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    return [(re.search(r"\(tensor<[\dx]+(\w+)>", line)[1], "HIGHEST" in line) for line in lines]


def test_float32_asks_an_accelerator_for_all_of_its_bits():
    assert set(products(dtype="float32")) == {("f32", True)}
    assert set(products(dtype="bfloat16")) == {("bf16", False)}


@pytest.mark.parametrize("estimator", ["taylor", "discrete"])
def test_the_two_losses_that_are_subtracted_are_float32_in_a_bfloat16_run(estimator):
    found = products(dtype="bfloat16", **{"method.feedback": estimator})
    assert found.count(("f32", True)) == 2 * 3 and set(found) == {("f32", True), ("bf16", False)}


def test_a_run_learns_in_bfloat16_and_keeps_float32_weights(tmp_path):
    words = overrides(
        dtype="bfloat16", steps=300, method__feedback="taylor", student__arch="cnn8", teacher__arch="cnn8"
    )
    results = run_here("train", "--config=digits", *words, "--config.augment.ops=none", f"--workdir={tmp_path}").json()
    assert results["test"]["top1"] > 0.5
    assert {array.dtype.name for array in stored(tmp_path).values()} <= {"float32", "float64", "int32", "int64"}
