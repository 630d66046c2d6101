"""`coaching benchmark`. How fast anything is belongs in benchmarks/, not here."""

import json

import jax
import jax.numpy as jnp
import pytest

from coaching_jax.experiment.benchmark import agreement, benchmarking, timing
from coaching_jax.experiment.benchmark.timing import count_flops
from coaching_jax.experiment.configuration import load_settings
from tests.running import overrides, run_here

SMALL = {"student.arch": "mlp8", "teacher.arch": "mlp8", "augment.ops": "none", "data.image_size": 8}


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.01)


def test_the_figures_fit_together_and_overwrite_no_file(tmp_path):
    output = tmp_path / "new/figures.json"
    words = ["benchmark", "--config=digits:supervised", "--config.augment.ops=none", f"--output={output}"]
    report = run_here(*words).json()
    assert (report["device"], report["made_up_images"], report["steps"]) == ("cpu", False, 3000)
    assert report["images_per_second"] == pytest.approx(40 * report["steps_per_second"])
    assert report["run_seconds"] > report["compile_seconds"] + 3000 / report["steps_per_second"]
    products = 2 * 40 * (2 * 64 * 256 + 3 * 256 * 10)  # forward and backward; the pixels need no gradient
    assert report["flops_per_second"] / report["steps_per_second"] == pytest.approx(products)
    assert 0 <= report["augmentation_share"] <= 1 and 0 <= report["input_share"] <= 1
    assert 10**8 < report["peak_memory_bytes"] < 10**11
    run_here(*words).assert_refused("exists already")
    assert json.loads(output.read_text()) == report


@pytest.mark.slow
def test_it_needs_no_data_and_counts_every_stage():
    def flops_per_step(method, **changes):
        words = overrides(**SMALL, steps=90, batch_size=4, unlabeled_batch_size=8, student__ema_decay=0.9)
        report = run_here("benchmark", f"--config=cifar10_fast:{method}", *words, *overrides(**changes)).json()
        assert report["made_up_images"]
        return report["flops_per_second"] / report["steps_per_second"]

    as_in_the_first_stage = {"batch_size": 12, "augment__cutmix": 0, "augment__cutout": 9, "student__dropout": 0}
    on_labels = flops_per_step("supervised", **as_in_the_first_stage)
    own = flops_per_step("freematch", start_on_labels=0)
    assert own > 1.05 * on_labels
    assert flops_per_step("freematch", start_on_labels=30) == pytest.approx((2 * own + on_labels) / 3, rel=2e-3)


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 4)])
def test_a_convolution_and_each_of_its_gradients_count_alike(stride, groups):
    def loss(images, kernel):
        layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
        return jnp.sum(jax.lax.conv_general_dilated(images, kernel, (stride, stride), "SAME", **layout) ** 2)

    def flops(function):
        return count_flops(jax.make_jaxpr(function)(jnp.ones((5, 8, 8, 4)), jnp.ones((3, 3, 4 // groups, 12))).jaxpr)

    forward = 2 * 5 * (8 // stride) ** 2 * 12 * 3 * 3 * 4 // groups
    assert flops(loss) == forward
    assert flops(jax.grad(loss, argnums=(0, 1))) == 3 * forward


def test_the_count_follows_loops_and_branches_and_leaves_out_what_nothing_reads():
    def program(x):
        x, _ = jax.jit(lambda x: (x @ x, x @ x.T))(x)
        x = jax.lax.fori_loop(0, 3, lambda _, x: x @ x, x)
        return jax.lax.cond(x.sum() > 0, lambda: x @ x @ x, lambda: x @ x)

    assert count_flops(jax.make_jaxpr(program)(jnp.ones((7, 7))).jaxpr) == (1 + 3 + 2) * 2 * 7**3


@pytest.mark.slow
def test_the_timings_are_stored_before_the_check_and_again_with_it(tmp_path, monkeypatch):
    output, stored_before = tmp_path / "figures.json", {}

    def check(settings, device):
        stored_before.update(json.loads(output.read_text()))
        return agreement.compare_with_cpu(settings, device)

    monkeypatch.setattr(benchmarking, "_is_accelerator", lambda device: True)
    monkeypatch.setattr(benchmarking, "compare_with_cpu", check)
    words = overrides(**SMALL, method__feedback_every=2)
    report = run_here("benchmark", "--config=digits", *words, f"--output={output}").json()
    assert json.loads(output.read_text()) == report
    assert report.pop("float32_check")["agrees"]
    assert stored_before == report


def test_the_check_passes_a_sound_device_and_fails_one_that_computes_otherwise(monkeypatch):
    settings, device = load_settings("digits:supervised", SMALL), jax.devices()[0]
    assert agreement.compare_with_cpu(settings, device) == {"steps": 3, "difference": 0, "agrees": True}

    sound, errors = agreement._updates, iter([1, 1.25])

    def faulty(*arguments):
        error = next(errors)
        return {role: error * update for role, update in sound(*arguments).items()}

    monkeypatch.setattr(agreement, "_updates", faulty)
    assert agreement.compare_with_cpu(settings, device) == {
        "steps": 3,
        "difference": pytest.approx(0.25),
        "agrees": False,
    }
