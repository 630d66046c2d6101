"""What the log says of a step is true."""

import numpy as np
import pytest

from coaching_jax import load
from coaching_jax.core.optimizers import learning_rate
from coaching_jax.data.formats.digits import read_digits
from coaching_jax.data.splits import split
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.methods import METHODS
from tests.making import builder_of, first_state, flat, raw_batch, shipped_step
from tests.running import QUICK, overrides, rows, run_here

_SMALL = {"student.arch": "mlp8", "teacher.arch": "mlp8", "augment.ops": "none"}
_PLAIN_SGD = {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "clip_norm": 0, "warmup_steps": 0, "lr": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_terms_add_up_and_the_rate_times_the_norm_is_the_update(method):
    plain = {f"{role}.{key}": value for role in ("student", "teacher") for key, value in _PLAIN_SGD.items()}
    settings = load_settings(f"digits:{method}", _SMALL | plain)
    before = first_state(builder_of(settings))
    after, metrics = shipped_step(settings)(before, raw_batch(settings))
    for role in ("student", "teacher") if method == "coaching" else ("student",):
        names = [name for name in metrics if name.startswith(role) and name.endswith("_loss")]
        terms = [metrics[name] for name in names if name not in (f"{role}_loss", "student_labeled_loss")]
        assert sum(terms) == pytest.approx(metrics[f"{role}_loss"], rel=1e-5)
        moved = np.linalg.norm(flat(after.learners[role].params) - flat(before.learners[role].params))
        assert metrics[f"{role}_lr"] == 0.5
        assert moved == pytest.approx(0.5 * metrics[f"{role}_gradient_norm"], rel=1e-4)


def test_the_rates_follow_their_schedules(trained):
    settings = load_settings("digits", {"steps": 60})
    for role, network in settings.networks.items():
        rates = np.reshape([learning_rate(network, 60)(step) for step in range(60)], (3, 20))
        assert [row[f"{role}_lr"] for row in rows(trained)] == pytest.approx(rates.mean(axis=1), rel=1e-5)


@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_a_frozen_teachers_pseudo_labels_are_scored_on_the_withheld_labels_alone(steps_per_call, trained, tmp_path):
    """Eleven steps go through the pool once. The labeled images are in it too, and must not count."""
    changes = {"steps": 11, "unlabeled_batch_size": 100, "steps_per_call": steps_per_call, "method.threshold": 0.4}
    words = overrides(**changes, teacher__init=trained, augment__ops="none")
    run_here("train", "--config=digits:pseudo_label", *words, f"--workdir={tmp_path}").json()

    digits = read_digits("train")
    parts = split(digits, load_settings("digits").data)
    probabilities = load(trained).predict_proba(digits.pixels)
    withheld = np.setdiff1d(parts.pool, parts.labeled)
    (row,) = rows(tmp_path)
    assert row["pseudo_label_top1"] == np.mean(probabilities[withheld].argmax(axis=1) == digits.labels[withheld])
    assert 0 < row["mask_rate"] < 1
    assert row["mask_rate"] == pytest.approx(np.mean(probabilities[parts.pool].max(axis=1) >= 0.4))


def test_with_no_withheld_label_there_is_no_such_score(tmp_path):
    run_here("train", *QUICK, "--config.data.num_labeled=all", f"--workdir={tmp_path}").json()
    assert "pseudo_label_top1" not in rows(tmp_path)[-1] and "mask_rate" in rows(tmp_path)[-1]
