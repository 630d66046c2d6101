"""The parts of a fit against theory, or against another implementation."""

import dataclasses

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LogisticRegression

from coaching_jax.data.settings import Framing
from coaching_jax.features import graph
from coaching_jax.features.folds import make_folds
from coaching_jax.features.learning import Task
from coaching_jax.features.logistic import logistic_regression
from coaching_jax.features.projection import to_unit_length
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.scores import probabilities
from coaching_jax.models.dinov2 import _bicubic
from coaching_jax.training.opening import load_model
from coaching_jax.workflows.fit.recipe import fit_settings, head_recipe
from coaching_jax.workflows.fit.verdict import verdict
from tests.making import photo
from tests.tiny_backbone import features_at_full_size, write_backbone

QUICK = head_recipe(fit_settings({"steps": 30, "finetune.steps": 5}))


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


def test_propagation_reaches_the_closed_form_on_the_dense_graph(monkeypatch):
    monkeypatch.setattr(graph, "_ITERATIONS", 400)
    monkeypatch.setattr(graph, "_BLOCK", 16)
    features = to_unit_length(np.random.default_rng(0).normal(size=(70, 5)).astype(np.float32))
    labels = labels_of(70, [3, 40, 41], [0, 1, 1])
    cosines = features @ features.T - 9 * np.eye(70)
    weights = np.where(cosines >= np.sort(cosines)[:, -20, None], cosines.clip(0) ** 3, 0)
    weights += weights.T
    seeds = np.zeros((70, 2))
    seeds[[3, 40, 41], [0, 1, 1]] = 1
    expected = np.linalg.solve(np.eye(70) - 0.95 * weights / np.sqrt(np.outer(*[weights.sum(1)] * 2)), seeds)
    expected /= expected.sum(axis=0)
    ours = graph.Graph.of(np.arange(70), features).propagate(labels, 2)
    np.testing.assert_allclose(ours, expected / expected.sum(axis=1, keepdims=True), atol=1e-4)


def test_the_teacher_starts_from_the_clusters_where_the_labels_alone_mislead(monkeypatch):
    monkeypatch.setattr(graph, "MAX_NODES", 150)
    angles = np.concatenate([np.linspace(0, 1.2, 100), np.linspace(1.6, 2.8, 100)])
    features, truth = np.float32([np.cos(angles), np.sin(angles)]).T, np.repeat([0, 1], 100)
    labels = labels_of(200, [0, 100], [0, 1])  # halfway between these two lies deep inside the first cluster
    nodes = graph.choose_nodes(labels, np.arange(200), 0)
    teacher = graph.first_teacher(graph.Graph.of(nodes, features[nodes]), features, labels, 2)
    alone = logistic_regression(features[[0, 100]], np.array([0, 1]), 100, bias=False)[0]
    assert np.mean((features @ alone).argmax(1) == truth) < 0.85
    assert np.mean((features @ teacher).argmax(1) == truth) > 0.95


@pytest.mark.parametrize("unlabeled", [0, 600])
def test_cross_validation_finds_nothing_in_noise(unlabeled):
    """If the held-out images took part in the centring, the four labels alone would score 100%."""
    random, right = np.random.default_rng(0), []
    labels, recipe = labels_of(4 + unlabeled, range(4), [0, 0, 1, 1]), QUICK
    for _ in range(5):
        noise = to_unit_length(random.normal(size=(len(labels), 128)).astype(np.float32))
        task = Task(noise, labels, np.arange(len(labels)), 2, recipe)
        right += list(task.cross_validate(np.arange(4)[:, None]).argmax(axis=1) == labels[:4])
    assert len(right) == 20 and np.mean(right) <= 0.7


@pytest.mark.parametrize("unlabeled", [20, 600])
def test_no_row_outside_the_pool_and_no_held_out_label_has_a_part(unlabeled):
    features = to_unit_length(np.random.default_rng(0).normal(size=(7 + unlabeled, 128)).astype(np.float32))
    labels, pool = labels_of(len(features), range(6), [0, 1] * 3), np.arange(len(features) - 1)
    task = Task(features, labels, pool, 2, QUICK)
    other = dataclasses.replace(task, features=features.copy(), labels=labels.copy())
    other.features[-1] *= -1
    other.labels[0] = 1
    np.testing.assert_array_equal(*(each.cross_validate([np.array([0])]) for each in (task, other)))


@pytest.mark.parametrize("classes", [2, 3])
def test_a_kernel_gives_scikit_learns_probabilities(classes):
    features, labels = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % classes
    kernel, bias = logistic_regression(features, labels, 10)
    tenfold = np.tile(features, (10, 1)), np.tile(labels, 10)  # against the same decay, which is what C=10 means
    expected = LogisticRegression().fit(*tenfold).predict_proba(features)
    np.testing.assert_allclose(probabilities(features @ kernel + bias), expected, atol=1e-5)


@given(st.lists(st.integers(1, 12), min_size=2, max_size=6), st.integers(0, 99))
def test_folds_hold_out_each_spare_label_once_and_never_a_whole_class(counts, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts))
    folds = make_folds(labels, seed)
    assert np.array_equal(sum(folds, np.zeros(len(labels))), np.array(counts)[labels] > 1)
    assert all(fold.any() and len(set(labels[~fold])) == len(counts) for fold in folds)


@pytest.mark.parametrize(
    ("both", "only_ours", "only_theirs", "words"),
    [
        (150, 30, 10, "better, by 10.0 points"),
        (150, 10, 30, "worse, by 10.0 points"),
        (150, 12, 10, "cannot tell the two apart"),
        (200, 0, 0, "cannot tell the two apart"),
    ],
)
def test_the_verdict_follows_the_sign_test(both, only_ours, only_theirs, words):
    kinds = np.repeat(range(4), [both, only_ours, only_theirs, 200 - both - only_ours - only_theirs])
    result = verdict(kinds < 2, kinds % 2 == 0, "images", "a baseline", ["rare"])
    assert result["text"].endswith("no image to score: 'rare'.")
    interval = scipy.stats.binomtest(both + only_ours, 200).proportion_ci(method="wilson")
    assert words in result["text"] and result["interval"] == pytest.approx(list(interval), abs=1e-6)
    expected = scipy.stats.binomtest(only_ours, only_ours + only_theirs).pvalue if only_ours else 1
    assert result["p_value"] == pytest.approx(expected)
