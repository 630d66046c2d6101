import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

from coaching_jax.core.learner import Learner
from coaching_jax.core.optimizers import FirstStage, NetworkSettings, learning_rate
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.models.batch_norm import batch_norm
from coaching_jax.training.settings import Settings
from tests.making import builder_of, first_state, flat


@pytest.mark.parametrize(
    ("arch", "classes", "size", "count"),
    [
        ("wrn28_2", 10, 32, 1_467_610),
        ("wrn16_8", 10, 32, 10_961_370),
        ("resnet18", 1000, 224, 11_689_512),
        ("resnet50", 1000, 224, 25_557_032),
    ],
)
def test_networks_have_their_published_sizes(arch, classes, size, count):
    weights = initial_weights.eval_shape(Network(make_backbone(arch), classes), jax.random.key(0), size, 3)
    assert sum(leaf.size for leaf in jax.tree.leaves(weights["params"])) == count


def test_the_folded_batch_norm_is_flaxs_in_values_statistics_and_gradients():
    random = np.random.default_rng(0)
    x, direction = np.float32(random.normal(3, 2, (2, 5, 4, 4, 3)))
    params = dict(zip(("scale", "bias"), np.float32(random.normal(size=(2, 3))), strict=True))

    def measured(layer):
        def loss(params, x):
            y, statistics = layer.apply({"params": params}, x, mutable="batch_stats")
            return (y * direction).sum(), (y, statistics)

        return flat(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x))

    folded = batch_norm(True, "float32", "norm")
    assert type(folded) is not nn.BatchNorm
    np.testing.assert_allclose(measured(folded), measured(nn.BatchNorm(False, momentum=0.0)), atol=1e-4)


def test_the_rate_waits_warms_up_and_decays():
    rate = learning_rate(NetworkSettings(lr=0.4, wait_steps=100, warmup_steps=200), steps=1300)
    expected = {0: 0, 100: 0, 150: 0.1, 300: 0.4, 800: 0.2, 1300: 0}
    assert {step: float(rate(step)) for step in expected} == pytest.approx(expected, abs=1e-6)


def test_the_linear_rate_falls_evenly_to_zero():
    rate = learning_rate(NetworkSettings(lr=0.4, warmup_steps=100, schedule="linear"), steps=500)
    assert [float(rate(step)) for step in (100, 200, 400, 500)] == pytest.approx([0.4, 0.3, 0.1, 0], abs=1e-6)


def test_a_first_stage_has_a_warm_up_and_a_decay_of_its_own():
    rate = learning_rate(NetworkSettings(lr=0.2, warmup_steps=10, schedule="linear"), 320, FirstStage(110, lr=1))
    expected = {5: 0.5, 10: 1, 60: 0.5, 110: 0, 120: 0.2, 220: 0.1, 320: 0}
    assert {step: float(rate(step)) for step in expected} == pytest.approx(expected, abs=1e-6)


def test_a_short_run_caps_its_wait_and_warm_up_at_a_third():
    rate = learning_rate(NetworkSettings(lr=0.4, wait_steps=3000, warmup_steps=5000), steps=30)
    assert [float(rate(step)) for step in (10, 15, 20, 25)] == pytest.approx([0, 0.2, 0.4, 0.2], abs=1e-6)


def learner(**settings):
    config = {"data.image_size": 8, "method.name": "supervised", "student": {"arch": "cnn2", **settings}}
    return first_state(builder_of(Settings.from_dict(config))).student


def test_views_of_any_sizes_pass_as_one_batch_and_come_back_apart():
    student, random = learner(), np.random.default_rng(0)
    views = {"labeled": random.random((4, 8, 8, 3), np.float32), "weak": random.random((12, 8, 8, 3), np.float32)}
    forward = jax.jit(lambda views: student.forward(views, jax.random.key(0)).logits)
    apart, together = forward(views), forward({"weak": np.concatenate(list(views.values()))})
    np.testing.assert_allclose(np.concatenate([apart["labeled"], apart["weak"]]), together["weak"], atol=1e-4)


def test_at_a_decay_of_one_the_backbone_trains_under_the_statistics_that_it_came_with():
    student, images = learner(bn_decay=1), np.random.default_rng(0).random((4, 8, 8, 3), np.float32)

    @jax.jit
    def step():
        forward = student.forward({"labeled": images}, jax.random.key(0))
        gradient = forward.gradient(lambda logits: logits["labeled"][:, 0].sum())[1]
        return forward.logits["labeled"], student.predict(images), student.update(gradient, forward.batch_stats)

    in_training, in_evaluation, updated = step()
    np.testing.assert_allclose(in_training, in_evaluation, atol=1e-6)
    np.testing.assert_array_equal(flat(updated.batch_stats), flat(student.batch_stats))
    assert (flat(updated.params["backbone"]) != flat(student.params["backbone"])).any()


def test_weight_decay_shrinks_kernels_only():
    student = learner(optimizer="sgd", lr=1, weight_decay=0.25, schedule="constant")
    updated = student.update(jax.tree.map(np.zeros_like, student.params), student.batch_stats)
    for (path, before), after in zip(
        jax.tree.leaves_with_path(student.params), jax.tree.leaves(updated.params), strict=True
    ):
        np.testing.assert_allclose(after, before * (0.75 if path[-1].key == "kernel" else 1), rtol=1e-6)


def test_unit_filters_rescales_the_hidden_kernels_alone():
    student = jax.tree.map(lambda x: 3 * x, learner(unit_filters=True, lr=0))
    updated = student.update(student.params, student.batch_stats)
    kernel = updated.params["backbone"]["conv1"]["kernel"]
    assert np.mean(np.sum(kernel**2, axis=(0, 1, 2))) == pytest.approx(1, rel=1e-5)
    np.testing.assert_array_equal(flat(updated.params["head"]), flat(student.params["head"]))


def test_muon_has_a_derivative_where_the_gradient_is_zero():
    student = learner(optimizer="muon", schedule="constant")
    zeros = jax.tree.map(np.zeros_like, student.params)
    slope = jax.jit(jax.grad(lambda g: optax.tree.sum(student.update(g, student.batch_stats).params)))(zeros)
    assert np.isfinite(flat(slope)).all()


def test_a_follower_starts_as_its_leader_and_then_trails_it_with_its_frozen_weights_too():
    follower, leader = learner(freeze="backbone", ema_decay=0), jax.tree.map(lambda x: x + 1, learner(ema_decay=0))
    first = follower.following(leader, 0.75)
    np.testing.assert_allclose(flat(first.weights()), flat(leader.weights()), atol=1e-6)
    late = follower.replace(updates=np.int32(1000)).following(leader, 0.75)
    for part in ("params", "batch_stats"):
        np.testing.assert_allclose(flat(late.weights()[part]), flat(follower.weights()[part]) + 0.25, atol=1e-6)


def test_after_a_first_stage_a_follower_takes_its_whole_window_at_once():
    follower, leader = learner(ema_decay=0), jax.tree.map(lambda x: x + 1, learner(ema_decay=0))
    leader = leader.replace(first_stage=FirstStage(steps=5, lr=0.1))
    np.testing.assert_allclose(flat(follower.following(leader, 0.75).params), flat(leader.params), atol=1e-6)
    second = follower.replace(updates=np.int32(1)).following(leader, 0.75)
    np.testing.assert_allclose(flat(second.params), flat(follower.params) + 0.25, atol=1e-6)


def test_the_averages_start_at_the_first_update_and_settle_at_their_decays():
    student = learner(ema_decay=0.99, bn_decay=0.9)
    ones, measured = jax.tree.map(np.ones_like, student.params), jax.tree.map(lambda x: x + 1, student.batch_stats)
    first, late = (student.replace(updates=np.int32(n)).update(ones, measured) for n in (0, 10**5))
    np.testing.assert_allclose(flat(first.average), flat(first.params), atol=1e-6)
    np.testing.assert_allclose(flat(first.batch_stats), flat(measured), atol=1e-6)
    np.testing.assert_allclose(flat(late.average), 0.99 * flat(student.params) + 0.01 * flat(late.params), atol=1e-6)
    np.testing.assert_allclose(flat(late.batch_stats), flat(student.batch_stats) + 0.1, atol=1e-6)


def test_the_first_layers_stay_and_the_head_takes_its_own_rate():
    def change(**keys):
        settings = NetworkSettings(arch="resnet18", optimizer="sgd", momentum=0, weight_decay=0, **keys)
        layers = {name: {"kernel": np.ones(2, np.float32)} for name in ("stem", "stage0_block1", "stage1_block0")}
        variables = {"params": {"backbone": layers, "head": {"kernel": np.ones(2, np.float32)}}, "constants": {}}
        learner = Learner.create(Network(make_backbone("resnet18"), 2), variables, settings, 10)
        updated = learner.update(jax.tree.map(np.ones_like, learner.params), {})
        assert jax.tree.structure(updated.following(learner, 0.5).params) == jax.tree.structure(learner.params)
        return [float(1 - leaf[0]) for leaf in jax.tree.leaves(updated.weights()["params"])]

    assert change(freeze="first_layers", head_lr_factor=3) == pytest.approx([0, 0.1, 0, 0.3])
