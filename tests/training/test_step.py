"""What keeps an accelerator busy and right: no stray transfer, the traced values, and the precision asked for."""

import dataclasses
import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coaching_jax import extend
from coaching_jax.core.batch import Batch
from coaching_jax.experiment.configuration import load_settings, override
from coaching_jax.launch.check import lower_step
from coaching_jax.training import evaluation, loop
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.trainer import Trainer
from tests.making import builder_of, first_state, flat, raw_batch, shipped_step
from tests.running import overrides, rows, run_here, stored
from tests.training.small_run import SMALL, started


def test_the_loop_makes_no_transfer_that_it_does_not_name(tmp_path, monkeypatch):
    monkeypatch.setattr("coaching_jax.training.trainer.platform_of", lambda mesh: "gpu")
    changes = {"steps": 9, "steps_per_call": 2, "start_on_labels": 3, "log_every": 2, "eval_every": 4}
    builder, source, state = started(**changes, checkpoint_every=5)
    with jax.transfer_guard("disallow"):
        loop.train(builder, source, RunDirectory.at(tmp_path), state)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            jax.jit(lambda x: x + 1)(np.ones(3))
    assert "validation_top1" in rows(tmp_path)[-1] and stored(tmp_path)["state/step"] == 9


def test_the_next_batches_are_on_the_devices_before_a_step_is_taken(monkeypatch):
    sent = []
    monkeypatch.setattr(Trainer, "_stacked", lambda self, batches: sent.append(batches))
    builder, source, state = started(steps=5)
    with Trainer(builder.settings, source, builder.mesh, state).calls() as calls:
        assert [len(sent) for _ in calls] == [3, 4, 5, 5, 5]


def test_an_evaluation_waits_once(monkeypatch):
    builder, source, state = started()
    waits, wait = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda arrays: waits.append(len(arrays)) or wait(arrays))
    score = evaluation.evaluate(
        state.student.network, state.student.weights(), source.evaluation_sets["test"], builder.mesh
    )
    assert score["examples"] == 500 and waits == [8]  # for all of its batches at once


def test_each_traced_hyperparameter_reaches_the_step_with_its_own_value():
    values = {"student.lr": 0.3, "teacher.lr": 0.07, "student.weight_decay": 0.02, "teacher.weight_decay": 0.05}
    values |= {"method.feedback_weight": 3, "method.uda_weight": 0.6, "method.labeled_weight": 0.4}
    plain = {"student.warmup_steps": 0, "teacher.warmup_steps": 0, "method.uda_warmup_steps": 0, "augment.noise": 0}
    settings = load_settings("digits", SMALL | plain | values | {"method.uda_threshold": 0})
    state, raw = first_state(builder_of(settings)), raw_batch(settings)
    images = {
        view: (raw.labeled if "labeled" in view else raw.unlabeled) / np.float32(255) for view in settings.method.views
    }
    expected, _ = jax.jit(settings.method.step)(state, Batch(images, raw.labels), jax.random.key(0))
    found, _ = shipped_step(settings)(state, raw)
    for role in ("student", "teacher"):
        np.testing.assert_allclose(flat(found.learners[role].params), flat(expected.learners[role].params), atol=1e-6)


@dataclasses.dataclass(frozen=True)
class Weighted(extend.Method):
    weight: extend.Traced[float] = 1.0
    scale: float = 1.0
    traces: ClassVar[list] = []

    @property
    def views(self):
        return ("labeled",)

    def step(self, state, batch, key):
        self.traces.append((extend.is_on(self.weight), self.scale))
        return state, {"product": jnp.float32(self.weight * self.scale)}


def test_a_users_own_field_is_traced_by_its_annotation_unless_it_is_zero():
    def product(**fields):
        settings = override(SMALL | {"data.image_size": 4}, {"method.name": Weighted(**fields)})
        return shipped_step(settings)(first_state(builder_of(settings)), raw_batch(settings).replace(unlabeled=None))[1]

    cases = [{"weight": 2.0}, {"weight": 3.0}, {"weight": 0.0}, {"scale": 5.0}]
    assert [product(**fields)["product"] for fields in cases] == [2, 3, 0, 5]
    assert Weighted.traces == [(True, 1), (False, 1), (True, 5)]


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


@pytest.mark.slow
def test_a_run_learns_in_bfloat16_and_keeps_float32_weights(tmp_path):
    words = overrides(
        dtype="bfloat16", steps=300, method__feedback="taylor", student__arch="cnn8", teacher__arch="cnn8"
    )
    results = run_here("train", "--config=digits", *words, "--config.augment.ops=none", f"--workdir={tmp_path}").json()
    assert results["test"]["top1"] > 0.5
    assert {array.dtype.name for array in stored(tmp_path).values()} <= {"float32", "float64", "int32", "int64"}
