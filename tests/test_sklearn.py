"""CoachingClassifier, by scikit-learn's own contract and in its own tools."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from coaching_jax.methods import METHODS
from coaching_jax.sklearn import CoachingClassifier

DIGITS, TRUTH = load_digits(return_X_y=True)
FEW = np.where(np.arange(len(TRUTH)) < 30, TRUTH, -1)
SHORT = {"steps": 40, "batch_size": 32, "unlabeled_batch_size": 32, "finetune.steps": 1, "finetune.batch_size": 32}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:y holds only -1 and 1", "ignore:Skipping check")
def test_it_passes_every_check_of_scikit_learn():
    checks = check_estimator(CoachingClassifier(config=SHORT))
    assert sum(check["status"] == "passed" for check in checks) > 45


def test_unlabeled_rows_help_and_no_file_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = np.where(FEW < 0, np.array(-1, object), np.char.add("digit ", FEW.astype(str)).astype(object))
    coached = CoachingClassifier().fit(DIGITS, names)
    alone = LogisticRegression(max_iter=1000).fit(DIGITS[:30], TRUTH[:30])
    assert coached.score(DIGITS, np.char.add("digit ", TRUTH.astype(str))) > alone.score(DIGITS, TRUTH) + 0.05
    assert list(coached.transduction_) == [*names[:30], *coached.predict(DIGITS[30:])]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "labels",
    [[0, 1, -100], [0, 1, -100.0, np.nan], ["0", "1", "NA"], np.array([0, 1, "NA"], object), [0, 1, -1, -999]],
)
def test_another_programs_mark_for_no_label_is_refused(labels):
    with pytest.raises(ValueError, match=r"y holds (-100|NA|-999) among numbers. Give -1 for no label"):
        CoachingClassifier().fit(DIGITS[: len(labels)], labels)


def test_only_minus_one_and_one_are_two_classes_and_a_score_refuses_such_marks_too():
    signs = np.where(TRUTH[:40] == 0, -1, 1)
    with pytest.warns(UserWarning, match="only -1 and 1"):
        assert CoachingClassifier(config=SHORT).fit(DIGITS[:40], signs).classes_.tolist() == [-1, 1]
    classifier = CoachingClassifier(config=SHORT).fit(DIGITS[:40], signs.clip(0))
    with pytest.raises(ValueError, match="y holds -100"):
        classifier.score(DIGITS[:3], [0, 1, -100])


def test_the_student_adds_to_the_projection_and_the_finetuning():
    """Those two alone beat plain logistic regression, so the comparison is with a student that takes no step."""
    coached = CoachingClassifier().fit(DIGITS, FEW)
    untrained = CoachingClassifier(learning_rate=0).fit(DIGITS, FEW)
    assert coached.score(DIGITS, TRUTH) > untrained.score(DIGITS, TRUTH) + 0.015


@pytest.mark.slow
def test_it_is_tuned_in_a_pipeline_on_its_labeled_rows():
    flowers, kinds = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), CoachingClassifier(config=SHORT))
    search = GridSearchCV(pipeline, {"coachingclassifier__learning_rate": [0, None]}, cv=2)
    search.fit(flowers, np.where(np.arange(150) % 3, -1, kinds))
    assert search.best_score_ > 0.8 and search.score(flowers, kinds) > 0.8


def probability_of_the_truth(method, config):
    """The mean over unseen digits. There is no fine-tuning, so only the method trains the student."""
    classifier = CoachingClassifier(method, config=SHORT | {"finetune.lr": 0} | config).fit(DIGITS[:400], FEW[:400])
    return np.take_along_axis(classifier.predict_proba(DIGITS[400:]), TRUTH[400:, None], axis=1).mean()


@pytest.fixture(scope="module")
def with_an_untrained_student():
    return probability_of_the_truth("coaching", {"student.lr": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "config"),
    [
        *((name, {}) for name in METHODS),
        ("coaching", {"method.feedback_every": 4, "start_on_labels": 10}),
    ],
)
def test_every_method_trains_a_head(method, config, with_an_untrained_student):
    assert probability_of_the_truth(method, config) > with_an_untrained_student + 0.05
