"""What Coaching and the paper's baselines must do, beyond the contract of every method."""

import re

import jax
import numpy as np
import pytest

from coaching_jax.augment.views import make_views
from coaching_jax.launch.check import lower_step
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.settings import Settings
from tests.making import builder_of, first_state, flat, raw_batch, shipped_step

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
    return shipped_step(settings)(first_state(builder_of(settings)), raw)


@pytest.mark.slow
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
    np.testing.assert_array_equal(flat(one.teacher), flat(first_state(builder_of(settings)).teacher))


def test_a_frozen_backbone_keeps_its_weights_and_statistics():
    settings = small(method__name="supervised", student__arch="cnn2", student__freeze="backbone")
    before, after = (
        state.student.weights() for state in (first_state(builder_of(settings)), after_one_step(settings)[0])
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
    state = builder_of(settings).state_shapes()
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.student.params, state.student.batch_stats))} == {
        "float32"
    }


def test_the_labeled_gradient_is_averaged_before_the_cosine_is_taken():
    plain, averaging = small(), small(method__gradient_decay=0.75)
    first, metrics = after_one_step(averaging)
    assert metrics["h"] == pytest.approx(after_one_step(plain)[1]["h"], rel=1e-4)  # a cosine has no scale
    start = first_state(builder_of(averaging))
    gradient = first.memory["feedback"].labeled_gradient  # a quarter of this batch's
    opposed = start.memory["feedback"]._replace(labeled_gradient=jax.tree.map(lambda g: -4 * g, gradient))
    state, flipped = shipped_step(averaging)(
        start.replace(memory=start.memory | {"feedback": opposed}), raw_batch(plain)
    )
    np.testing.assert_allclose(flat(state.memory["feedback"].labeled_gradient), -2 * flat(gradient), atol=1e-6)
    assert flipped["h"] == pytest.approx(-metrics["h"], rel=1e-4)


@pytest.mark.parametrize("consistency", ["uda", "freematch", "vat"])
def test_without_feedback_the_teacher_is_the_method_whose_loss_it_takes(consistency):
    own = {"method__supervised_mask": 1, "method__uda_temperature": 0.8} if consistency == "uda" else {}
    own = own or {"method__consistency_weight": 1}
    alone, coaching = (
        small(method__name=consistency, **own),
        small(method__feedback="none", method__consistency=consistency),
    )
    batch = make_views(raw_batch(alone), coaching.method.views, alone.augment, key := jax.random.key(0))
    pair = first_state(builder_of(coaching))
    single = first_state(builder_of(alone)).replace(student=pair.teacher)
    student = jax.jit(alone.method.step)(single, batch, jax.random.split(key, 4)[0])[0].student
    teacher = jax.jit(coaching.method.step)(pair, batch, key)[0].teacher
    np.testing.assert_allclose(flat(teacher.params), flat(student.params), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["teacher", "student"])
def test_dropblock_sets_in_as_training_goes_on(role):
    def logits(rate, updates):
        settings = small(**{f"{role}__arch": "wrn10_1", f"{role}__dropblock": rate}, remat=True)
        learner = getattr(first_state(builder_of(settings)), role).replace(updates=updates)
        forward = jax.jit(lambda learner, x: learner.forward({"weak": x}, jax.random.key(0)).logits["weak"])
        return forward(learner, raw_batch(settings).unlabeled / 255)

    np.testing.assert_allclose(logits(0.3, 0), plain := logits(0, 900), atol=1e-5)
    assert not np.allclose(logits(0.3, 900), plain, atol=1e-2)
