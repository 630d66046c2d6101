"""`coaching tune`, as a user runs it."""

import json
import signal

import pytest

from coaching_jax.configs import PRESETS, preset_methods
from coaching_jax.experiment.configuration import load_settings, override
from coaching_jax.experiment.tune.space import resolve, suggest
from tests.making import write_data_set
from tests.running import finish, overrides, run_here, snapshot, start, wait_for

QUICK = ["--config=digits:supervised", "--config.augment.ops=none"]


def trials(workdir):
    return json.loads((workdir / "study.json").read_text())["trials"]


def space(folder, content):
    (folder / "space.json").write_text(json.dumps(content))
    return f"--space={folder / 'space.json'}"


@pytest.mark.slow
def test_the_best_trial_becomes_a_config_and_the_test_set_is_never_opened(tmp_path):
    data = write_data_set(tmp_path / "data")
    study = tmp_path / "study"
    (data / "test/unknown class").mkdir()  # refused by whatever opens the test set
    words = ["tune", *QUICK, *overrides(data__path=data, data__num_labeled=6, data__num_validation=9, student__lr=0)]
    words += [space(tmp_path, {"student.lr": [0.05, 1e30]}), "--trial-steps=20", "--seeds=2", f"--workdir={study}"]
    assert run_here(*words, "--trials=1").json()["best"]["values"] == {"student.lr": 0}
    first = snapshot(study / "trial_0")
    result = run_here(*words, "--trials=6").json()
    assert snapshot(study / "trial_0") == first
    assert {trial["values"]["student.lr"]: trial["state"] for trial in trials(study)} == {
        0: "complete",
        0.05: "complete",
        1e30: "failed",
    }
    assert result["complete"] + result["failed"] == 6 and result["best"]["values"] == {"student.lr": 0.05}
    runs = [json.loads(file.read_text()) for file in study.glob(f"trial_{result['best']['number']}/*/results.json")]
    assert [run["step"] for run in runs] == [20, 20]
    assert result["best"]["validation_top1"] == pytest.approx(sum(run["validation"]["top1"] for run in runs) / 2)

    best = run_here("config", result["config"]).json()
    assert (best["steps"], best["seed"], best["student"]["lr"], best["data"]["test"]) == (3000, 0, 0.05, "")
    train = ["train", f"--config={result['config']}", "--config.steps=20", f"--workdir={tmp_path / 'best'}"]
    run_here(*train).assert_refused("unknown class")
    (data / "test/unknown class").rmdir()
    assert "test" in run_here(*train).json()

    run_here(*words, "--trials=7", "--seeds=3").assert_refused("other seeds")
    run_here(*words, "--trials=7", "--config.batch_size=8").assert_refused("batch_size")


@pytest.mark.slow
def test_workers_share_a_study_and_take_over_from_one_that_was_killed(tmp_path):
    words = ["tune", *QUICK, "--trial-steps=300", "--trials=3", f"--workdir={tmp_path}"]
    worker = start(*words)
    try:
        wait_for((tmp_path / "trial_0/seed_1000/config.json").exists, worker)
        worker.send_signal(signal.SIGSTOP)
        beside = run_here(*words).json()
    finally:
        worker.kill()
        finish(worker)
    assert (beside["complete"], beside["running"]) == (2, 1)
    before = trials(tmp_path)
    assert run_here(*words).json()["complete"] == 3
    assert trials(tmp_path)[1:] == before[1:] and before[1]["values"] != before[2]["values"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"student.lrr": [1]}, "Did you mean 'student.lr'"),
        ({"student.lr": 0.1}, "a list of choices"),
        ({"student.lr": []}, "a list of choices"),
        ({"student.lr": {"low": 0, "high": 1, "log": True}}, "0 < A < B"),
        ({"student.lr": {"low": 0, "high": 1, "lg": True}}, "a list of choices"),
        ({"student.lr": {"factor": 0.5}}, "above 1"),
        ({"student.dropout": {"low": 0, "high": 2}}, "student.dropout must be"),
        ({"data.test": [""]}, "must share"),
        ({}, "empty"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(content, message, tmp_path):
    words = [space(tmp_path, content), "--trials=1", f"--workdir={tmp_path / 'study'}"]
    run_here("tune", *QUICK, *words).assert_refused(message)
    assert not (tmp_path / "study").exists()


def test_every_preset_accepts_its_methods_space():
    for name in (f"{preset}:{method}" for preset in PRESETS for method in preset_methods(preset)):
        settings = load_settings(name)
        resolved = resolve(settings.method.search_space, settings)
        own = suggest(resolved, settings, [])
        drawn = suggest(resolved, settings, [{"state": "complete", "values": own, "validation_top1": 0.5}])
        assert override(settings.to_dict(), own) == settings != override(settings.to_dict(), drawn)


def test_the_sampler_closes_in_on_a_peak_and_leaves_failures_alone():
    settings = load_settings("digits:supervised")
    history = []
    resolved = resolve({"student.lr": {"low": 0, "high": 10}, "batch_size": {"factor": 2}}, settings)
    for _ in range(70):
        values = suggest(resolved, settings, history)
        outcome = {"state": "complete", "validation_top1": 1 - abs(values["student.lr"] - 2) / 10}
        history.append({"values": values, **(outcome if values["student.lr"] < 5 else {"state": "failed"})})
    late = history[30:]
    assert sum(abs(trial["values"]["student.lr"] - 2) < 1.5 for trial in late) > 20  # 12 ± 3 by chance
    assert sum(trial["state"] == "failed" for trial in late) < 11  # 20 ± 3
    assert {trial["values"]["batch_size"] for trial in history} <= set(range(20, 81))
