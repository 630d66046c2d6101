"""The parts of a fit against theory, or against another implementation."""

import dataclasses

import numpy as np
import pytest
import scipy.spatial
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from coaching_jax.apps.features import near_copies, selection, zero_shot
from coaching_jax.apps.features.head import fit_head
from coaching_jax.apps.features.learning import Task, make_folds
from coaching_jax.apps.features.logistic import calibration_scale, logistic_regression
from coaching_jax.apps.features.projection import Projection, to_unit_length
from coaching_jax.apps.features.self_training import estimate_shares
from coaching_jax.apps.fit import pool_mix
from coaching_jax.apps.fit.pool_mix import accuracy_interval
from coaching_jax.apps.fit.recipe import fit_settings, head_settings
from coaching_jax.apps.fit.verdict_text import in_words
from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.settings import Framing
from coaching_jax.inference import review
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.novelty import ReferenceFeatures
from coaching_jax.inference.scores import sign_test
from coaching_jax.models.transformer import _bicubic
from coaching_jax.training.loading import load_model
from tests.making import photo
from tests.tiny_backbone import features_at_full_size, write_backbone

SETTINGS = head_settings(fit_settings({}))
SHORT = {"steps": 40, "batch_size": 32, "unlabeled_batch_size": 32, "finetune.steps": 10, "finetune.batch_size": 32}


def labels_of(count, rows, classes):
    labels = np.full(count, -1)
    labels[rows] = classes
    return labels


def test_dinov2_gives_the_features_that_its_stored_layout_defines(tmp_path):
    tensors, pixels = write_backbone(tmp_path / "model"), np.asarray(photo().resize((518, 518), Image.NEAREST))
    model = dataclasses.replace(load_model(f"hf:{tmp_path / 'model'}"), framing=Framing(518))
    ((_, ours),) = Inference(model).stream([(0, pixels)])
    np.testing.assert_allclose(ours.features, features_at_full_size(tensors, pixels), atol=2e-5)


def test_positions_are_resampled_with_pytorchs_kernel():
    np.testing.assert_allclose(_bicubic(8, 4)[1], [0, -0.09375, 0.59375, 0.59375, -0.09375, 0, 0, 0])  # a = -3/4


def test_em_finds_the_shares_of_a_known_mixture():
    truth = np.repeat(range(3), [4000, 900, 100])
    points = np.random.default_rng(0).normal(2 * truth)
    probabilities = softmax(scipy.stats.norm.logpdf(points[:, None], [0, 2, 4]), axis=1)
    assert np.mean(probabilities.argmax(axis=1) == 0) < 0.72
    np.testing.assert_allclose(estimate_shares(probabilities), [0.8, 0.18, 0.02], atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("unlabeled", [0, 600])
def test_cross_validation_finds_nothing_in_noise(unlabeled):
    """If the held-out images took part in the centring, the four labels alone would score 100%."""
    random, right = np.random.default_rng(0), []
    labels = labels_of(4 + unlabeled, range(4), [0, 0, 1, 1])
    settings = head_settings(fit_settings(SHORT))
    for _ in range(5):
        task = Task(to_unit_length(random.normal(size=(len(labels), 128)).astype(np.float32)), labels, 2, settings)
        right += list(task.cross_validate().argmax(axis=1) == labels[task.held_out])
    assert len(right) == 20 and np.mean(right) <= 0.7


def clusters(counts, spread=1.0, seed=0):
    """Features of unit length around a centre for each class, with a part that all share. And their classes."""
    random = np.random.default_rng(seed)
    truth = np.repeat(range(len(counts)), counts)
    centres = random.normal(size=(len(counts), 128)) * 0.35 + random.normal(size=128)
    return to_unit_length(np.float32(random.normal(centres[truth], spread))), truth


def first_of_each(truth, count):
    rows = np.concatenate([np.flatnonzero(truth == label)[:count] for label in np.unique(truth)])
    return labels_of(len(truth), rows, truth[rows])


def accuracy_of(task, truth):
    guesses = task.learn().logits(task.features).argmax(axis=1)
    return np.mean((guesses == truth)[task.labels < 0])


def accuracy_of_baseline(task, truth):
    guesses = task.baseline().classifier.logits(task.pool_projection.centred(task.features)).argmax(axis=1)
    return np.mean((guesses == truth)[task.labels < 0])


def test_the_unlabeled_rows_help_where_the_classes_are_the_clusters():
    features, truth = clusters([100] * 6)
    task = Task(features, first_of_each(truth, 2), 6, SETTINGS)
    assert accuracy_of(task, truth) > accuracy_of_baseline(task, truth) + 0.1


def test_a_pool_that_is_mostly_one_class_does_no_harm():
    features, truth = clusters([188] + [8] * 5, spread=0.8)
    task = Task(features, first_of_each(truth, 4), 6, SETTINGS)
    assert accuracy_of(task, truth) >= accuracy_of_baseline(task, truth)
    assert task.learn().shares[0] == pytest.approx(184 / 204, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_beside_all_the_others_keeps_its_share(seed):
    """As with `cardboard` and `other`: 4 labels of each, and 5 of the 258 unlabeled rows are of the rare class."""
    features, kinds = clusters([9, 52, 52, 51, 51, 51], spread=0.5, seed=seed)
    order = np.random.default_rng(seed).permutation(len(kinds))
    truth = np.minimum(kinds[order], 1)
    task = Task(features[order], first_of_each(truth, 4), 2, SETTINGS)
    learned = task.learn()
    assert accuracy_of(task, truth) >= max(0.95, accuracy_of_baseline(task, truth))
    assert np.sum(learned.logits(task.features)[truth == 0].argmax(axis=1) == 0) >= 8
    assert learned.shares[0] < 0.05


def test_one_label_a_class_is_not_overconfident():
    excesses = []
    for seed in range(3):
        features, truth = clusters([50] * 6, spread=1.4, seed=seed)  # about half of the predictions are right
        probabilities = softmax(Task(features, first_of_each(truth, 1), 6, SETTINGS).learn().logits(features), axis=1)
        excesses.append(probabilities.max(axis=1).mean() - np.mean(probabilities.argmax(axis=1) == truth))
    assert -0.12 < np.mean(excesses) < 0.08


def test_classes_that_are_not_the_clusters_are_still_learned():
    features, _ = clusters([100] * 6, spread=0.3)
    features = np.random.default_rng(0).permutation(features)
    truth = np.random.default_rng(1).integers(0, 2, 600)
    features[:, 0] += np.float32(0.03) * (2 * truth - 1)
    task = Task(to_unit_length(features), first_of_each(truth, 32), 2, SETTINGS)
    assert accuracy_of(task, truth) > accuracy_of_baseline(task, truth) - 0.04 > 0.6


def test_names_serve_with_no_label_and_wrong_ones_do_no_harm():
    features, truth = clusters([100] * 6)
    name_logits = np.random.default_rng(0).normal(np.eye(6)[truth] * 1.5 + [1.5, 0, 0, 0, 0, 0])  # one appeals to all
    assert np.mean(name_logits.argmax(axis=1) == truth) < 0.6
    assert accuracy_of(Task(features, np.full(600, -1), 6, SETTINGS, name_logits=name_logits), truth) > 0.9

    nameless = Task(features, first_of_each(truth, 4), 6, SETTINGS)
    wrong = dataclasses.replace(nameless, name_logits=np.roll(name_logits, 1, axis=1))
    assert accuracy_of(wrong, truth) > accuracy_of(nameless, truth) - 0.01


@pytest.mark.parametrize("counts", [[100, 100, 100], [270, 15, 15], [300]])
def test_a_named_class_may_be_absent_from_the_pool(counts):
    features, truth = clusters(counts, spread=0.6)
    name_logits = np.random.default_rng(0).normal(np.eye(6)[truth] * 4 + [0, -1, 0, 1, 0, -1], 1.5)
    assert np.mean(name_logits.argmax(axis=1) >= len(counts)) > 0.05
    assert accuracy_of(Task(features, np.full(300, -1), 6, SETTINGS, name_logits=name_logits), truth) > 0.98


def test_names_alone_label_the_clearer_half_of_their_rows_and_beside_labels_only_the_clearest():
    name_logits = np.array([[1, 0, 0], [4, 0, 0], [3, 0, 0], [2, 0, 0], [0, 1, 0], [0, 2, 0], [0, 3, 0]])
    assert zero_shot.labels_from_names(name_logits, np.full(7, -1)).tolist() == [-1, 0, 0, -1, -1, 1, 1]
    assert zero_shot.labels_from_names(name_logits, labels_of(7, [4], 1)).tolist() == [-1, 0, -1, -1, 1, -1, -1]


def test_calibration_finds_the_temperature_that_made_the_labels():
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, (4000, 3))
    probabilities = softmax(0.4 * logits, axis=-1)
    labels = (random.random((4000, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    assert calibration_scale(logits, labels) == pytest.approx(0.4, abs=0.03)
    assert calibration_scale(logits, probabilities) == pytest.approx(0.4, abs=0.001)


def test_suspects_are_only_labels_that_the_model_contradicts():
    probabilities = np.array([[0.9, 0.1], [0.55, 0.45], [0.02, 0.98], [0.1, 0.9], [0.4, 0.6]])
    assert review.suspect_labels(probabilities, np.array([0, 1, 0, 0, 1])).tolist() == [2, 3]
    assert review.suspect_labels(probabilities, probabilities.argmax(axis=1)).tolist() == []


def test_novelty_flags_another_class_and_few_of_its_own():
    features, truth = clusters([400, 400], spread=0.3)
    reference = ReferenceFeatures.of(features, np.flatnonzero(truth == 0)[:200])
    flagged = reference.novelty(features) > 1
    assert flagged[200:400].mean() < 0.08 and flagged[400:].all()


def test_novelty_is_the_cosine_distance_to_the_fifth_nearest_other_image():
    features = np.random.default_rng(0).normal(size=(60, 8)).astype(np.float32)
    reference = ReferenceFeatures.of(features, np.arange(40))
    distances = scipy.spatial.distance.cdist(features, features[:40], "cosine")
    np.fill_diagonal(distances, np.inf)
    np.testing.assert_allclose(reference.novelty(features) * reference.radius, np.sort(distances)[:, 4], atol=1e-3)


@given(st.integers(0, 99), st.integers(0, 6))
def test_selection_is_the_greedy_cover_and_every_fourth_choice_is_the_farthest(seed, labeled):
    features = to_unit_length(np.random.default_rng(seed).normal(size=(40, 6)).astype(np.float32))
    labels = labels_of(40, range(labeled), 0)  # of one class, so that no uncertainty weights the images
    similarity = np.exp(-2 * scipy.spatial.distance.cdist(features, features, "sqeuclidean"))
    known = list(range(labeled))
    for row in selection.select(features, labels, np.arange(labeled, 40), 8):
        if len(known) % 4 == 3:
            merits = -similarity[known].max(axis=0)
        else:
            merits = [similarity[[*known, other]].max(axis=0) @ (1 / similarity.sum(axis=0)) for other in range(40)]
        assert row not in known and merits[row] == pytest.approx(max(merits), abs=1e-4)
        known.append(row)
    assert len(known) == labeled + 8


def test_a_burst_of_frames_is_one_picture():
    turns = np.random.default_rng(0).uniform(-1, 1, (6, 20))
    frames = [photo(seed, (96, 96)).rotate(turn, Image.BILINEAR) for seed in range(6) for turn in turns[seed]]
    groups = near_copies.group_near_copies(np.array([near_copies.thumbnail(frame) for frame in frames]))
    assert groups.tolist() == [20 * (index // 20) for index in range(120)]


def test_selection_finds_a_rare_class_in_half_the_draws_of_chance():
    needed = []
    for seed in range(4):
        features, truth = clusters([200, 150, 100, 40, 10], spread=0.6, seed=seed)
        projected = Projection.of(features, np.arange(500), 0).projected(features)
        chosen = selection.select(projected, np.full(500, -1), np.arange(500), 500)
        assert len(set(chosen)) == 500
        needed.append(np.argmax(truth[chosen] == 4) + 1)
    assert np.mean(needed) < 501 / 11 / 2


@pytest.mark.parametrize("classes", [2, 3])
def test_a_kernel_gives_scikit_learns_probabilities(classes):
    features, labels = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % classes
    kernel, bias = logistic_regression(features, labels, 10)
    expected = LogisticRegression(C=10).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(softmax(features @ kernel + bias, axis=-1), expected, atol=1e-3)


@given(st.lists(st.integers(1, 12), min_size=2, max_size=6), st.integers(0, 99))
def test_folds_hold_out_each_spare_label_once_and_never_a_whole_class(counts, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts))
    folds = make_folds(labels, seed)
    assert np.array_equal(sum(folds, np.zeros(len(labels))), np.array(counts)[labels] > 1)
    assert all(fold.any() and len(set(labels[~fold])) == len(counts) for fold in folds)


@given(st.lists(st.integers(0, 5), min_size=4, max_size=30), st.integers(0, 99))
def test_near_copies_share_a_fold(groups, seed):
    groups = np.array(groups)
    folds = make_folds(groups % 2, seed, groups)
    assert folds or len(set(groups)) == len(set(groups % 2))
    for fold in folds:
        assert set(groups[fold]).isdisjoint(groups[~fold])


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 100))
def test_the_sign_test_and_the_interval_are_scipys(only_ours, only_theirs, both):
    kinds = np.repeat(range(3), [both, only_ours, only_theirs])
    expected = scipy.stats.binomtest(only_ours, only_ours + only_theirs).pvalue if only_ours + only_theirs else 1
    assert sign_test(kinds < 2, kinds != 1) == pytest.approx(expected)
    wilson = scipy.stats.binomtest(both + only_ours, len(kinds)).proportion_ci(method="wilson")
    assert accuracy_interval(kinds < 2, is_cross_validated=False) == pytest.approx(list(wilson), abs=1e-6)
    assert np.ptp(wilson) < np.ptp(accuracy_interval(kinds < 2, is_cross_validated=True)) < 1.5 * np.ptp(wilson)


def test_precision_is_for_the_pools_mix():
    """A recall of 90% and 10% of false alarms give 90% on even labels, and 0.018 / (0.018 + 0.098) at a share of 2%."""
    labels = np.repeat([0, 1], 50)
    predicted = np.repeat([0, 1, 0, 1], [45, 5, 5, 45])
    weights = pool_mix.pool_weights(labels, np.array([0.02, 0.98]))
    precision, (low, high) = pool_mix.precision(labels == 0, predicted == 0, weights, is_cross_validated=False)
    assert low < precision == pytest.approx(0.018 / 0.116) and precision < high < 0.35


@pytest.mark.parametrize(("shares", "is_worse"), [([0.5, 0.5], False), ([0.98, 0.02], True), ([0.02, 0.98], False)])
def test_a_model_can_be_worse_for_the_pools_mix_alone(shares, is_worse):
    labels = np.repeat([0, 1], 20)
    model, baseline = np.eye(2)[np.repeat([0, 1], [12, 28])], np.eye(2)[np.repeat([0, 1], [28, 12])]
    assert pool_mix.is_shown_worse(model, baseline, labels, np.array(shares)) == is_worse


@pytest.mark.parametrize(
    ("gain", "p_value", "words"),
    [(0.1, 0.01, "better than the labels alone, by 10.0"), (-0.1, 0.01, "worse than"), (0.01, 0.6, "cannot tell")],
)
def test_the_words_follow_the_sign_test_and_credit_each_part(gain, p_value, words):
    score = {"examples": 200, "recall": 0.8, "interval": [0.75, 0.85]}
    gains = {"unlabeled images": {"top1": gain, "p_value": p_value}, "feedback": {"top1": 0, "p_value": 1}}
    facts = score | {"top1": 0.8, "scored_on": "images", "classes": {"a": score}, "pool_shares": {}}
    facts |= {"baseline": "b", "baseline_top1": 0.8 - gain, "baseline_interval": [0, 1], "p_value": p_value}
    text = in_words(
        facts | {"gains": gains, "near_copies": [], "calibrated": True}, ["a", "rare"], "coaching", True, False
    )
    assert words in text and "feedback           +0.0  (within chance)" in text
    assert "to judge 1 of the classes: 'rare'" in text
    assert "Next: label more images, above all of 'a'. Also try --quality=best" in text


def test_a_head_without_the_feedback_is_the_one_that_its_control_trains():
    random = np.random.default_rng(0)
    features = to_unit_length(random.normal(size=(200, 16)).astype(np.float32))
    labels = np.where(np.arange(200) < 30, features[:, :3].argmax(axis=1), NO_LABEL)
    teacher = random.normal(size=(16, 3)).astype(np.float32)
    settings = head_settings(fit_settings({}))
    control = fit_head(features, labels, teacher, dataclasses.replace(settings, method=settings.method.control()))
    np.testing.assert_allclose(fit_head(features, labels, teacher, settings, False).kernel, control.kernel, atol=1e-4)
    assert not np.allclose(fit_head(features, labels, teacher, settings, True).kernel, control.kernel, atol=1e-2)
