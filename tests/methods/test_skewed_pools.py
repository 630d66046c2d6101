"""Logit adjustment, the estimate of the pool's class shares, and the fast recipe on a skewed pool."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits

from coaching_jax.core.class_shares import ClassShares
from coaching_jax.experiment.configuration import load_settings
from tests.making import builder_of, first_state
from tests.running import overrides, rows, run_here, stored

SMALL = {"student.arch": "mlp8", "teacher.arch": "mlp8", "data.image_size": 4}


def learner_with(labeled_per_class, **changes):
    settings = load_settings("digits:supervised", SMALL | {"student.logit_adjustment": 1} | changes)
    return first_state(builder_of(settings)).student.replace(class_shares=ClassShares.start(labeled_per_class))


def test_each_view_gets_the_shares_of_its_own_images_and_a_prediction_none():
    learner = learner_with([90, 9, 1], **{"student.bn_decay": 1, "student.dropout": 0})
    for _ in range(1000):
        learner = learner.observing(np.array([0.1, 0.2, 0.7]))
    images = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
    logits = learner.forward({"labeled": images, "strong": images}, jax.random.key(0)).logits
    balanced = softmax(learner.predict(images), axis=1)
    for view, shares in (("labeled", [0.9, 0.09, 0.01]), ("strong", [0.1, 0.2, 0.7])):
        by_bayes_rule = balanced * shares / (balanced @ shares)[:, None]
        np.testing.assert_allclose(softmax(logits[view], axis=1), by_bayes_rule, rtol=1e-3)


def test_label_smoothing_favours_no_class_of_the_delivered_model():
    learner = learner_with([900, 99, 1], **{"student.label_smoothing": 0.1})
    best_logits = np.log(learner.smoothed(np.eye(3), "labeled")) - learner.adjusted(np.zeros(3), "labeled")
    assert best_logits.argmax(axis=1).tolist() == [0, 1, 2]
    assert np.ptp(best_logits[~np.eye(3, dtype=bool)]) < 1e-5


def test_under_a_calibrated_teacher_the_estimate_is_the_pools_shares():
    random = np.random.default_rng(0)
    truth = np.array([0.8, 0.15, 0.05])
    learner = learner_with([1, 1, 1])
    for _ in range(600):
        # For unit Gaussians about 2 e_y, the log likelihoods are 2 x and a constant.
        points = 2 * np.eye(3)[random.choice(3, 64, p=truth)] + random.normal(size=(64, 3))
        learner = learner.observing(softmax(learner.adjusted(2 * points, "weak"), axis=1).mean(axis=0))
    assert np.array(learner.class_shares.of_pool) == pytest.approx(truth, abs=0.02)


def test_a_class_without_pseudo_labels_can_return():
    shares = ClassShares.start([1, 1]).replace(pool_counts=np.array([100.0, 0.0]))
    assert shares.of_view("weak")[1] > 0.004


def test_a_following_teachers_label_does_not_depend_on_the_rest_of_the_batch():
    changes = {"student.arch": "quicknet4_mirrored", "teacher.arch": "quicknet4_mirrored", "data.image_size": 8}
    settings = load_settings("cifar10_fast", changes)
    teacher = settings.method.labeling_teacher(first_state(builder_of(settings)).teacher)
    label_first = jax.jit(lambda images: teacher.forward({"weak": images}, jax.random.key(0)).logits["weak"][0])
    images = np.random.default_rng(0).random((4, 8, 8, 3), np.float32)
    np.testing.assert_allclose(label_first(images), label_first(images[[0, 0, 0, 1]]), atol=1e-5)


def write_skewed_digits(file):
    """Three digits at 16 pixels, in classes of 1,000, 50 and 50. Validation has other drawings than training."""
    digits = load_digits()
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [1000, 50, 50])
    arrays = {}
    for half, part in enumerate(("train", "val")):
        drawings = [np.flatnonzero(digits.target == digit)[half::2] for digit in (4, 5, 9)]
        images = 15 * np.kron(digits.images[[random.choice(drawings[label]) for label in labels]], np.ones((2, 2)))
        arrays[f"x_{part}"] = random.normal(images, 8).clip(0, 255).astype(np.uint8)
        arrays[f"y_{part}"] = labels
    np.savez(file, **arrays)
    return overrides(data__path=file, data__image_size=16, data__num_labeled=90)


@pytest.mark.slow
def test_the_fast_recipe_does_as_well_as_the_labels_alone_and_finds_the_shares(tmp_path):
    words = write_skewed_digits(tmp_path / "digits.npz")
    words += overrides(student__arch="quicknet16", teacher__arch="quicknet16", steps=400, keep_every=133)
    result = run_here("train", "--config=cifar10_fast", *words, f"--workdir={tmp_path / 'run'}")
    of_the_labels = run_here("evaluate", f"{tmp_path / 'run'}@133", "--split=validation").json()  # the first stage
    results = result.json()
    # Both make only a few mistakes, so allow for three more among the 1,100 images.
    assert results["validation"]["top1"] >= of_the_labels["top1"] - 3 / 1100 > 0.9
    assert results["validation"]["balanced_top1"] >= of_the_labels["balanced_top1"] - 3 / 150
    assert list(results["pool_shares"].values()) == pytest.approx([0.91, 0.045, 0.045], abs=0.03)
    assert rows(tmp_path / "run")[-1]["pool_shares"] == list(results["pool_shares"].values())
    assert "estimated class shares" in result.stderr.splitlines()[-1] and "collapsed" not in result.stderr


@pytest.mark.slow
def test_another_method_finds_the_shares_and_a_fork_counts_its_own_labels(tmp_path):
    words = write_skewed_digits(tmp_path / "digits.npz")
    words += overrides(student__logit_adjustment=1, steps=300, augment__ops="none")
    results = run_here("train", "--config=digits:fixmatch", *words, f"--workdir={tmp_path / 'run'}").json()
    assert results["pool_shares"]["0"] == pytest.approx(0.91, abs=0.05)
    assert results["validation"]["balanced_top1"] > 0.9

    other_labels = overrides(data__num_labeled=60, steps=302)
    run_here("train", f"--from={tmp_path / 'run'}", *other_labels, f"--workdir={tmp_path / 'fork'}").json()
    assert stored(tmp_path / "fork")["state/student/class_shares/label_counts"].tolist() == [20, 20, 20]
