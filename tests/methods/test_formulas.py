"""Each method's defining formula, against a value worked out by hand or in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from scipy import stats
from scipy.special import log_softmax, softmax

from coaching_jax.augment.views import AugmentSettings, make_views
from coaching_jax.core import losses
from coaching_jax.core.batch import Batch
from coaching_jax.methods import ict, mixmatch
from coaching_jax.methods.backoff import concentration
from coaching_jax.methods.coaching_additions import symmetric_beta
from coaching_jax.methods.fixmatch import FixMatchLoss
from coaching_jax.methods.freematch import FreeMatchLoss
from coaching_jax.methods.ict import mix_up
from coaching_jax.methods.per_example import write_rows
from coaching_jax.methods.self_training import SelfTraining
from coaching_jax.methods.uda import UDALoss
from coaching_jax.methods.vat import VATLoss
from coaching_jax.models.resnets import drop_blocks
from coaching_jax.training.settings import Settings
from tests.making import builder_of, first_state, flat, raw_batch

KEY = jax.random.key(0)
LABELS = np.eye(3)[[0, 1, 2, 0]]


class Linear:
    """A method on a linear network of three features, under plain SGD at rate 1. NumPy can follow that."""

    def __init__(self, name, **method):
        student = {"arch": "none", "optimizer": "sgd", "momentum": 0, "lr": 1, "weight_decay": 0, "ema_decay": 0.9}
        config = {"student": student | {"schedule": "constant"}, "teacher.arch": "none", "steps": 10}
        self.settings = Settings.from_dict(config | {"method": {"name": name, **method}})
        self.state, random = first_state(builder_of(self.settings)), np.random.default_rng(1)
        self.x = {view: random.normal(size=(4, 3)).astype(np.float32) for view in self.settings.method.views}
        self.batch = Batch({view: x[:, None, None] for view, x in self.x.items()}, LABELS.argmax(1), np.arange(4) + 2)
        self.kernel, self.average = flat(self.state.student.params).reshape(3, 3), random.normal(size=(3, 3))
        average = {"head": {"kernel": self.average.astype(np.float32)}}
        self.state = self.state.replace(student=self.state.student.replace(average=average))

    def step(self):
        self.state, metrics = jax.jit(self.settings.method.step)(self.state, self.batch, KEY)
        return float(metrics["student_loss"])

    def beliefs(self, x):
        return softmax(x @ self.kernel, axis=1)

    def cross_entropy(self, x, targets):
        return -np.mean(np.sum(targets * log_softmax(x @ self.kernel, axis=1), axis=1))

    def supervised(self):
        return self.cross_entropy(self.x["labeled"], LABELS)


def log(probabilities):
    return np.log(np.float32(probabilities))


def close(value):
    return pytest.approx(np.asarray(value), rel=1e-4, abs=1e-6)


def test_uda_sharpens_then_masks():
    weak, strong = log([[0.6, 0.4], [0.8, 0.2]]), log([[0.5, 0.5], [0.25, 0.75]])
    # At temperature 0.5 the targets are 9:4 and 16:1, and only the second passes 0.7.
    assert UDALoss(0.5, 0.7).loss(weak, strong, {}) == close(-(16 / 17 * np.log(0.25) + 1 / 17 * np.log(0.75)) / 2)
    assert not jax.grad(UDALoss(0.5, 0.7).loss)(weak, strong, {}).any()


def test_alignment_divides_by_the_square_of_the_mean_prediction():
    loss, weak, strong = UDALoss(1, 0, alignment=True), log([[0.8, 0.2]]), log([[0.25, 0.75]])
    assert loss.observe(loss.init(2), weak)["mean_prediction"] == close([0.503, 0.497])
    # 0.8 / (2/3)^2 and 0.2 / (1/3)^2 are equal.
    assert loss.loss(weak, strong, {"mean_prediction": np.array([2 / 3, 1 / 3])}) == close(-np.log(0.25 * 0.75) / 2)


def test_confident_labeled_examples_are_masked():
    smoothed = np.array([[0.9, 0.1], [0.1, 0.9]])
    loss = losses.unconfident_cross_entropy(log([[0.99, 0.01], [0.99, 0.01]]), np.eye(2), smoothed, limit=0.95)
    assert loss == close(-(0.1 * np.log(0.99) + 0.9 * np.log(0.01)))  # a mean over the one that is kept
    assert losses.unconfident_cross_entropy(log([[0.99, 0.01]]), np.eye(2)[:1], smoothed[:1], limit=0.95) == 0


def test_fixmatch_teaches_the_confident_class():
    weak, strong = log([[0.9, 0.1], [0.04, 0.96]]), log([[0.5, 0.5], [0.7, 0.3]])
    assert FixMatchLoss(0.95).loss(weak, strong, {}) == close(-np.log(0.3) / 2)


def test_freematch_adapts_each_class_threshold_and_adds_fairness():
    weak, strong = (
        log([[0.9, 0.1], [0.6, 0.4], [0.4, 0.6], [0.9, 0.1]]),
        log([[0.8, 0.2], [0.5, 0.5], [0.3, 0.7], [0.6, 0.4]]),
    )
    statistics = (loss := FreeMatchLoss(decay=0.2, fairness_weight=0.1)).observe(loss.init(2), weak)
    assert flat(statistics) == close([0.7, 0.7, 0.3, 0.66, 0.34])  # the confidence, the histogram, the mean
    # The thresholds are 0.7 and 0.36, so 0.6 is enough for the second class alone.
    kept = -np.log(0.8 * 0.7 * 0.6) / 4
    overall, in_batch = np.array([0.66 / 0.7, 0.34 / 0.3]), np.array([1.7 / 2, 1.3 / 1])
    fairness = np.sum(overall / overall.sum() * np.log(in_batch / in_batch.sum()))
    assert loss.loss(weak, strong, statistics) == close(kept + 0.1 * fairness)
    assert loss.loss(weak, strong, statistics | {"confidence": 1, "mean_prediction": np.ones(2) / 2}) == 0


def test_vat_moves_along_the_one_direction_that_changes_a_prediction():
    linear = Linear("vat", vat_radius=0.5, consistency_weight=2, entropy_weight=0.25)
    normal, x = np.array([3, 0, 4]) / 5, linear.x["weak"]
    linear.kernel = np.outer(normal, [1, -1, 3]).astype(np.float32)
    linear.state = linear.state.replace(
        student=linear.state.student.replace(params={"head": {"kernel": linear.kernel}})
    )
    moved = VATLoss(0.5).perturb(linear.state.student, linear.batch, KEY).views["strong"][:, 0, 0]
    assert abs(moved - x) == close(np.tile(0.5 * normal, (4, 1)))
    entropy = linear.cross_entropy(x, p := linear.beliefs(x))
    assert linear.step() == close(linear.supervised() + 2 * (linear.cross_entropy(moved, p) - entropy + 0.25 * entropy))


def test_vat_is_the_limit_of_the_papers_finite_difference():
    linear = Linear("vat")
    x, noise = linear.x["weak"].astype(float), jax.random.normal(jax.random.fold_in(KEY, 1), (4, 1, 1, 3))[:, 0, 0]
    gradient = (linear.beliefs(x + 1e-6 * np.array(noise, float)) - linear.beliefs(x)) @ linear.kernel.T
    moved = VATLoss(1).perturb(linear.state.student, linear.batch, KEY).views["strong"][:, 0, 0]
    np.testing.assert_allclose(moved - x, gradient / np.linalg.norm(gradient, axis=1, keepdims=True), atol=1e-4)


def test_temporal_ensembling_corrects_the_start_of_its_average():
    linear, history = Linear("temporal_ensemble", consistency_weight=5, ensemble_decay=0.6), []
    for visit in range(3):
        linear.kernel = flat(linear.state.student.params).reshape(3, 3)
        now = linear.beliefs(linear.x["weak"])
        ensemble = sum(0.4 * 0.6**age * z for age, z in enumerate(reversed(history)))
        consistency = np.mean((now - ensemble / (1 - 0.6**visit)) ** 2) if visit else 0
        assert linear.step() == close(linear.supervised() + 5 * consistency)
        history.append(now)
    assert not np.delete(linear.state.memory["ensemble"], [2, 3, 4, 5], axis=0).any()


def test_of_an_image_drawn_twice_the_first_row_is_kept():
    assert write_rows(jnp.zeros(4), jnp.array([2, 0, 2]), jnp.array([5.0, 6, 7])).tolist() == [6, 0, 5, 0]


def test_mean_teacher_follows_the_averaged_weights_up_a_gaussian_ramp():
    linear = Linear("mean_teacher", consistency_weight=50, consistency_warmup_steps=2)
    gap = linear.beliefs(linear.x["second_weak"]) - softmax(linear.x["weak"] @ linear.average, axis=1)
    assert linear.step() == close(linear.supervised() + 50 * np.exp(-5 / 4) * np.mean(gap**2))


@pytest.mark.parametrize(("mostly_own", "mean", "variance"), [(False, 1 / 2, 1 / 12), (True, 3 / 4, 1 / 48)])
def test_mixup_blends_an_image_and_its_target_alike(mostly_own, mean, variance):
    images, targets = mix_up(jnp.eye(1000)[:, None, None], jnp.eye(1000), 1, KEY, mostly_own)
    np.testing.assert_array_equal(images[:, 0, 0], targets)
    assert targets.sum(axis=1) == close(np.ones(1000))
    assert (np.diag(targets).mean(), np.diag(targets).var()) == pytest.approx((mean, variance), rel=0.1)


def blend(array):
    return 0.75 * array + 0.25 * array[::-1]


def test_ict_asks_a_blend_for_the_blend_of_the_teachers_predictions(monkeypatch):
    monkeypatch.setattr(ict, "mix_up", lambda images, targets, *_: (blend(images), blend(targets)))
    linear = Linear("ict", consistency_weight=7)
    gap = linear.beliefs(blend(linear.x["weak"])) - blend(softmax(linear.x["weak"] @ linear.average, axis=1))
    assert linear.step() == close(linear.cross_entropy(blend(linear.x["labeled"]), blend(LABELS)) + 7 * np.mean(gap**2))


def test_mixmatch_guesses_sharpens_and_blends_labeled_with_unlabeled(monkeypatch):
    monkeypatch.setattr(mixmatch, "mix_up", lambda images, targets, *_, mostly_own: (blend(images), blend(targets)))
    linear = Linear("mixmatch", consistency_weight=7, temperature=0.5)
    squared = ((linear.beliefs(linear.x["weak"]) + linear.beliefs(linear.x["second_weak"])) / 2) ** 2
    guess = squared / squared.sum(axis=1, keepdims=True)
    x, y = blend(np.concatenate(list(linear.x.values()))), blend(np.concatenate([LABELS, guess, guess]))
    assert linear.step() == close(
        linear.cross_entropy(x[:4], y[:4]) + 7 * np.mean((linear.beliefs(x[4:]) - y[4:]) ** 2)
    )


def test_lga_moves_each_label_to_close_the_gap_between_the_gradients():
    linear = Linear("lga", label_lr=0.3, gradient_decay=0.5, consistency_weight=0)
    labeled, x = linear.x["labeled"], linear.x["weak"]
    g_l, g_u = labeled.T @ (linear.beliefs(labeled) - LABELS) / 4, x.T @ (linear.beliefs(x) - 1 / 3) / 4
    gap = g_u - 0.5 * g_l
    in_label = -x @ (2 * gap / (1e-3 + np.sqrt(0.01 * gap**4))) / 4
    in_logit = (in_label - in_label.mean(axis=1, keepdims=True)) / 3
    linear.step()
    labels = linear.state.memory["labels"]
    assert labels["adam"].mu[2:6] == close(0.1 * in_logit)
    assert labels["logits"][2:6] == close(-0.3 * np.sign(in_logit))  # Adam's first step
    assert flat(linear.state.student.params) == close((linear.kernel - g_l - g_u).ravel())


def test_self_training_takes_the_top_of_each_class_and_then_the_labels():
    beliefs = np.array([[0.5, 0.4, 0.1], [0.9, 0.06, 0.04], [0.1, 0.6, 0.3], [0.6, 0.39, 0.01], [0.7, 0.2, 0.1]])
    method, places = SelfTraining(images_per_class=3, classes_per_image=2), np.arange(5) + 2
    linear = Linear("self_training", images_per_class=3, finetune_share=0.2)
    memory = method.curate(linear.state.memory, [(places[:2], beliefs[:2]), (places[2:], beliefs[2:])])
    assert method.curated(memory).tolist() == [3, 5, 6, 2, 4, 5, 4]
    first, taught = linear.state.replace(memory=memory), np.array([[0, 1, 0], [1, 0, 0], [0, 0.5, 0.5], [0.5, 0.5, 0]])
    for step, expected in ((7, linear.cross_entropy(linear.x["cut_weak"], taught)), (8, linear.supervised())):
        linear.state = first.replace(step=step)
        assert linear.step() == close(expected)


@pytest.mark.parametrize("view", ["labeled", "cut_weak"])
def test_cutmix_gives_each_label_the_share_of_its_pixels(view):
    raw = raw_batch(Settings.from_dict({"batch_size": 200, "data.image_size": 16}))
    stripes = np.broadcast_to(255 * (np.arange(200, dtype=np.uint8) % 2)[:, None, None, None], raw.labeled.shape)
    raw, views = raw.replace(labeled=stripes, unlabeled=stripes), (view, "labeled_weak", "weak")
    batch = make_views(raw, views, AugmentSettings(crop=0, cutmix=0.5), KEY)
    assert batch.mixed(view, np.eye(2)[np.arange(200) % 2])[:, 1] == close(batch.views[view].mean(axis=(1, 2, 3)))
    assert 0.4 < np.mean(batch.cutmix_shares[view] > 0) < 0.6
    for whole in views[1:]:  # the reward, and what the teacher labels
        np.testing.assert_array_equal(batch.views[whole], stripes / 255)


def test_dropblock_drops_whole_squares_at_its_rate_and_keeps_the_mean():
    class Dropping(nn.Module):
        def __call__(self, x):
            return drop_blocks(self, x, 0.05)

    kept = np.array(Dropping().apply({}, jnp.ones((200, 14, 14, 50)), rngs={"dropout": KEY}))
    assert (kept.mean(), np.mean(kept == 0)) == pytest.approx((1, 0.05), rel=0.1)
    holes = (kept == 0).sum(axis=(1, 2))
    assert holes[holes > 0].min() == np.median(holes[holes > 0]) == 49


def test_concentration_is_the_chi_squared_distance_whatever_the_size_of_the_batch():
    random = np.random.default_rng(0)
    for shares, distance in (([0.25] * 4, 0), ([0.7, 0.1, 0.1, 0.1], 1.08), ([1, 0, 0, 0], 3)):
        batches = np.eye(4)[random.choice(4, (4000, 8), p=shares)]
        assert jax.vmap(concentration)(batches).mean() == pytest.approx(distance, abs=0.04)


def test_the_weight_backs_off_to_a_stable_one_and_returns_whole():
    loss = UDALoss(temperature=0.7, threshold=0, backoff=True)
    observe = jax.jit(loss.observe)
    spread_out, one_class = 20 * np.eye(10), 20 * np.eye(10)[[3] * 10]
    statistics = loss.init(10)
    assert loss.weight_in_force(20, statistics) == close(0.7) and loss.weight_in_force(0.1, statistics) == close(0.1)
    for _ in range(100):
        statistics = observe(statistics, spread_out)
    assert loss.weight_in_force(20, statistics) == 20
    for _ in range(15):
        statistics = observe(statistics, one_class)
    assert loss.weight_in_force(20, statistics) == close(0.7)


@pytest.mark.parametrize(("weight", "grows"), [(2.2, False), (2.5, True)])
def test_a_bias_toward_one_class_grows_once_the_gain_passes_one(weight, grows):
    """At a temperature of 0.7, that is at a weight of 7/3."""
    uda, bias = UDALoss(temperature=0.7, threshold=0), 1e-2 * np.eye(10)[:1]
    gradient = jax.grad(lambda b: losses.cross_entropy(b, np.full((1, 10), 0.1)) + weight * uda.loss(b, b, {}))(bias)
    assert (gradient[0, 0] < 0) == grows == (uda.cause_of_collapse(weight) is not None)


@pytest.mark.parametrize("alpha", [0.001, 0.2, 0.75, 1, 8, 500])
def test_mixups_shares_follow_the_beta_distribution(alpha):
    shares = np.asarray(symmetric_beta(jax.random.key(0), alpha, 100_000))
    assert ((shares >= 0) & (shares <= 1)).all()
    levels = np.linspace(0.01, 0.99, 99)
    below = (shares <= levels[:, None]).mean(axis=1)
    np.testing.assert_allclose(below, stats.beta(alpha, alpha).cdf(levels), atol=0.006)
