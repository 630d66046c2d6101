"""A default that changes between two commands yields to what the directory holds. Only what was typed can conflict."""

import json
import shutil

import pytest

import coaching_jax
from coaching_jax.apps.fit import recipe
from coaching_jax.configs import digits
from tests.running import QUICK, assert_same_bits, overrides, rows, run_here, snapshot

pytestmark = pytest.mark.slow

SHORT = overrides(steps=4, student__arch="mlp8", teacher__arch="mlp8")


@pytest.fixture
def change_preset(monkeypatch):
    released = digits.get_config

    def improved(method="coaching"):
        config = released(method)
        config.student.update(optimizer="muon", lr=0.5)
        config.update(batch_size=8, start_on_labels=1)
        return config

    return lambda: monkeypatch.setattr(digits, "get_config", improved)


@pytest.fixture
def half_finished(copied, change_preset):
    shutil.rmtree(copied / "checkpoints/60")
    change_preset()
    return copied


@pytest.mark.parametrize("names_its_preset", [True, False])
def test_the_same_command_resumes(names_its_preset, half_finished, trained):
    if not names_its_preset:
        record = json.loads((half_finished / "config.json").read_text())
        del record["preset"]
        (half_finished / "config.json").write_text(json.dumps(record))
    result = run_here("train", *QUICK, f"--workdir={half_finished}")
    assert "student.optimizer=nesterov" in result.stderr and "Resuming from step 40" in result.stderr
    assert_same_bits(trained, half_finished)


def test_the_same_program_resumes(half_finished, trained):
    config = coaching_jax.get_config("digits")
    config.update(steps=61, checkpoint_every=20, eval_every=20)
    with pytest.raises(ValueError, match="steps: 60 -> 61"):
        coaching_jax.train(config, half_finished)
    config.steps = 60
    coaching_jax.train(config, half_finished)
    assert_same_bits(trained, half_finished)


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("--config.student.lr=0.5", "student.lr: 0.115 -> 0.5"),
        ("--config=digits:uda", "method.name"),
        ("--config=digits_feedback", "data.num_labeled"),
    ],
)
def test_what_was_typed_still_conflicts(word, named, half_finished):
    before = snapshot(half_finished)
    run_here("train", *QUICK, word, f"--workdir={half_finished}").assert_refused("another config", named)
    assert snapshot(half_finished) == before


@pytest.mark.parametrize(
    ("command", "count", "later_runs"),
    [
        (["rounds"], "--rounds", ["round_2"]),
        (["compare", "--methods=coaching"], "--seeds", ["coaching/seed_1", "coaching+control/seed_1"]),
        (["tune"], "--trials", ["trial_1/seed_1000"]),
    ],
)
def test_a_series_of_runs_goes_on_as_it_began(command, count, later_runs, change_preset, tmp_path):
    words = [*command, "--config=digits", *SHORT, f"--workdir={tmp_path}"]
    assert run_here(*words, f"{count}=1").status == 0
    change_preset()
    result = run_here(*words, f"{count}=2")
    assert result.status == 0, result.stderr
    for run in later_runs:
        assert json.loads((tmp_path / run / "config.json").read_text())["batch_size"] == 40


def test_an_unfinished_fit_is_finished_as_it_began(fitted, default_fit, tmp_path, monkeypatch):
    copy, root = shutil.copytree(fitted, tmp_path / "fit"), fitted.parent
    (copy / "results.json").unlink()
    monkeypatch.setitem(recipe._FROZEN, "steps", 7)
    result = default_fit(root / "labeled", copy, f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}")
    assert result.status == 0, result.stderr
    assert rows(copy)[-1]["step"] == 100
