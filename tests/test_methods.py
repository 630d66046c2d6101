"""What every method must do, and what Coaching must do besides."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from coaching_jax import losses
from coaching_jax.configs import PRESETS
from coaching_jax.configuration import load_settings, override, preset_methods
from coaching_jax.launch.check import lower_step
from coaching_jax.methods import METHODS
from coaching_jax.settings import Settings
from coaching_jax.training.mesh import make_mesh
from tests.making import experiment_of, first_state, flat, raw_batch, shipped_step

SMALL = {
    "batch_size": 4,
    "unlabeled_batch_size": 8,
    "data.image_size": 8,
    "student.arch": "mlp8",
    "teacher.arch": "mlp8",
}
PLAIN = {"augment.crop": 0, "augment.flip": False, "augment.ops": "none", "augment.noise": 0.1}


def small(**changes):
    return Settings.from_dict(SMALL | PLAIN | {key.replace("__", "."): value for key, value in changes.items()})


def after_one_step(settings, **batch_changes):
    raw = raw_batch(settings).replace(**batch_changes)
    return shipped_step(settings)(first_state(experiment_of(settings)), raw)


@pytest.mark.parametrize("name", [f"{preset}:{method}" for preset in PRESETS for method in preset_methods(preset)])
def test_every_preset_takes_finite_steps_that_move_the_student(name):
    """With the preset's own rates, losses and views, on a small network."""
    settings = override(load_settings(name).to_dict(), SMALL | {"steps": 6})
    first = state = first_state(experiment_of(settings))
    for seed in range(6):
        state, metrics = shipped_step(settings)(state, raw_batch(settings, seed=seed))
        assert np.isfinite(flat((state, metrics))).all()
    assert not np.array_equal(flat(state.student.params), flat(first.student.params))


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"supervised"}))
def test_other_unlabeled_images_give_other_weights(name):
    settings = small(method__name=name, **({"method__threshold": 0} if name == "pseudo_label" else {}))
    one, _ = after_one_step(settings)
    other, _ = after_one_step(settings, unlabeled=raw_batch(settings, seed=1).unlabeled)
    assert not np.allclose(flat(one.student.params), flat(other.student.params), atol=1e-5)


def test_each_estimator_gives_its_own_teacher():
    choices = [(name, "sample") for name in ("none", "dot", "cosine", "taylor", "discrete", "exact")]
    states = [after_one_step(small(method__feedback=name, method__labels=labels))[0] for name, labels in choices]
    assert len({flat(state.teacher.params).tobytes() for state in states}) == len(choices)


def test_none_with_soft_labels_is_the_control_of_exact():
    exact, _ = after_one_step(small(method__feedback="exact"))
    control, _ = after_one_step(small(method__feedback="none", method__labels="soft"))
    np.testing.assert_allclose(flat(exact.student.params), flat(control.student.params), atol=1e-7)
    assert not np.allclose(flat(exact.teacher.params), flat(control.teacher.params), atol=1e-5)


def test_labeled_data_reaches_neither_the_students_weights_nor_its_statistics():
    settings = small(student__arch="cnn2", student__dropout=0.3, method__feedback="taylor")
    one, _ = after_one_step(settings)
    other, _ = after_one_step(settings, labeled=raw_batch(settings, seed=1).labeled, labels=np.full(4, 2, np.int32))
    assert len(flat(one.student.batch_stats))
    np.testing.assert_array_equal(flat(one.student), flat(other.student))
    assert not np.array_equal(flat(one.teacher.params), flat(other.teacher.params))


@pytest.mark.parametrize("estimator", ["taylor", "dot", "exact"])
def test_a_student_that_does_not_move_gives_no_feedback(estimator):
    """Nor a NaN. For `taylor`, this also shows that both losses share one dropout mask."""
    state, metrics = after_one_step(
        small(student__lr=0, student__dropout=0.5, student__clip_norm=1, method__feedback=estimator)
    )
    assert metrics["h"] == 0
    assert np.isfinite(flat(state)).all()


def test_pseudo_label_keeps_its_teacher_and_ignores_what_it_is_unsure_of():
    settings = small(method__name="pseudo_label", method__threshold=1)
    one, metrics = after_one_step(settings)
    other, _ = after_one_step(settings, unlabeled=raw_batch(settings, seed=1).unlabeled)
    assert metrics["confident_share"] == 0
    np.testing.assert_array_equal(flat(one.student.params), flat(other.student.params))
    np.testing.assert_array_equal(flat(one.teacher), flat(first_state(experiment_of(settings)).teacher))


def test_a_frozen_backbone_keeps_its_weights_and_statistics():
    settings = small(method__name="supervised", student__arch="cnn2", student__freeze="backbone")
    before, after = (
        state.student.weights() for state in (first_state(experiment_of(settings)), after_one_step(settings)[0])
    )
    np.testing.assert_array_equal(flat(after["params"]["backbone"]), flat(before["params"]["backbone"]))
    np.testing.assert_array_equal(flat(after["batch_stats"]), flat(before["batch_stats"]))
    assert not np.array_equal(flat(after["params"]["head"]), flat(before["params"]["head"]))


def test_a_step_computes_only_what_its_setting_needs():
    """In passes over one batch, forward and backward, with a hidden layer so wide that little else counts."""

    def flops(**changes):
        wide = {"batch_size": 256, "unlabeled_batch_size": 256, "student__arch": "mlp2048", "teacher__arch": "mlp2048"}
        return lower_step(small(**wide, **changes), make_mesh()).compile().cost_analysis()["flops"]

    one = flops(method__name="supervised")
    assert flops() / one == pytest.approx(5, rel=0.05)
    assert flops(method__supervised_weight=0, method__uda_weight=0) / one == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("dtype", "compiled_type"), [("bfloat16", "bf16"), ("float32", "f32"), ("auto", "f32")])
def test_dtype_sets_the_convolutions_type_and_not_the_weights(dtype, compiled_type):
    settings = small(dtype=dtype, student__arch="cnn2", teacher__arch="cnn2")
    text = lower_step(settings, make_mesh()).as_text()
    assert set(re.findall(r"stablehlo\.convolution.*-> tensor<[\dx]+(\w+)>", text)) == {compiled_type}
    assert "callback" not in text
    state = experiment_of(settings).state_shapes()
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.student.params, state.student.batch_stats))} == {
        "float32"
    }


def test_methods_are_frozen_dataclasses_that_subclass_no_other():
    for method in METHODS.values():
        assert dataclasses.is_dataclass(method) and hash(method())
        assert not set(method.__mro__[1:]) & set(METHODS.values())


def test_uda_sharpens_then_masks():
    weak, strong = np.log([[0.6, 0.4], [0.8, 0.2]]), np.log([[0.5, 0.5], [0.25, 0.75]])
    # At temperature 0.5 the targets are 9:4 and 16:1, and only the second passes 0.7.
    expected = -(16 / 17 * np.log(0.25) + 1 / 17 * np.log(0.75)) / 2
    assert losses.uda_consistency(weak, strong, 0.5, 0.7) == pytest.approx(expected, rel=1e-5)
    assert not jax.grad(losses.uda_consistency)(weak, strong, 0.5, 0.7).any()


def test_confident_labeled_examples_are_masked():
    logits = np.log([[0.99, 0.01], [0.99, 0.01]], dtype=np.float32)
    loss = losses.unconfident_cross_entropy(logits, np.array([0, 1]), smoothing=0.2, limit=0.95)
    assert loss == pytest.approx(-(0.1 * np.log(0.99) + 0.9 * np.log(0.01)) / 2, rel=1e-5)
