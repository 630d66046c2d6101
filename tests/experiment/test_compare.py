"""`coaching compare`, as a user runs it."""

import json

import numpy as np
import pytest

from tests.running import overrides, run_here, snapshot

QUICK = ["--config=digits", *overrides(steps=40, augment__ops="none", finetune__steps=5, method__feedback="exact")]
ARMS = "--methods=supervised,coaching,coaching+method.feedback_weight=1e+1,coaching+finetune"


def read(path):
    return json.loads(path.read_text())


@pytest.mark.slow
def test_arms_controls_pairs_and_more_seeds(tmp_path):
    assert run_here("compare", *QUICK, ARMS, "--seeds=1", f"--workdir={tmp_path}").status == 0
    before = snapshot(tmp_path)
    result = run_here("compare", *QUICK, ARMS, "--seeds=2", f"--workdir={tmp_path}")
    assert [path.name for path in before if path.read_bytes() != before[path]] == ["comparison.json"]

    arms = {arm["name"]: arm for arm in read(tmp_path / "comparison.json")["arms"]}
    assert {name: arm["control"] for name, arm in arms.items()} == {
        "supervised": None,
        "coaching": "coaching+control",
        "coaching+control": None,
        "coaching+method.feedback_weight=1e+1": "coaching+control",
        "coaching+finetune": "coaching+control+finetune",
        "coaching+control+finetune": None,
    }
    ours, control = (read(tmp_path / name / "seed_1/config.json") for name in ("coaching", "coaching+control"))
    assert control == ours | {"method": ours["method"] | {"feedback": "none", "labels": "soft", "feedback_weight": 1.0}}
    splits = {
        name: [read(tmp_path / run["directory"] / "config.json")["split"]["fingerprint"] for run in arm["runs"]]
        for name, arm in arms.items()
    }
    assert len(set(splits["coaching"])) == 2 and all(split == splits["coaching"] for split in splits.values())

    def scores(name):
        return np.array([read(tmp_path / name / f"seed_{seed}/results.json")["test"]["top1"] for seed in range(2)])

    for key, other in (("minus_first", "supervised"), ("minus_control", "coaching+control")):
        gains = scores("coaching") - scores(other)
        mean = gains.mean()
        error = gains.std(ddof=1) / 2**0.5
        assert arms["coaching"][key] == pytest.approx({"mean": mean, "standard_error": error, "seeds": 2})
        assert f"{100 * mean:+.2f} ± {100 * error:.2f}" in result.stdout
    assert arms["coaching+finetune"]["seconds"]["mean"] > arms["coaching"]["seconds"]["mean"] > 0

    assert run_here("report", tmp_path, f"--output={tmp_path / 'page.html'}").status == 0
    page = (tmp_path / "page.html").read_text()
    assert f"{100 * scores('coaching').mean():.2f} ±" in page and "coaching+control/seed_0" in page


def test_a_config_file_is_an_arm_and_a_diverged_run_is_counted(tmp_path):
    (file := tmp_path / "wild.json").write_text(
        run_here("config", "digits:supervised", *overrides(student__lr=1e30, student__clip_norm=0, seed=5)).stdout
    )
    words = [*QUICK[:3], "--config.data.test=none", f"--methods=supervised,{file}", "--seeds=1"]
    result = run_here("compare", *words, f"--workdir={tmp_path / 'runs'}")
    assert "0 (+1 diverged)" in result.stdout and "Differences are on validation" in result.stdout
    wild = read(tmp_path / "runs/comparison.json")["arms"][1]
    assert wild["validation"] is None and [(run["seed"], run["diverged"]) for run in wild["runs"]] == [(0, True)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--methods=coaching,udaa"], "Did you mean 'uda'"),
        (["--methods=uda,uda"], "twice"),
        (["--methods=uda,"], "must be METHOD or FILE"),
        (["--methods=uda+finetun"], "must be METHOD or FILE"),
        (["--methods=uda+seed=3"], "paired"),
        (["--methods=uda+method.feedback=none"], "Unknown config key"),
        (["--methods=uda", "--config.method.feedback=none"], "key for these methods"),
        (["--methods=uda", "--config.data.test=none", "--config.data.num_validation=0"], "neither test nor"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message, tmp_path):
    run_here("compare", "--config=digits", *words, "--seeds=1", f"--workdir={tmp_path}").assert_refused(message)
    assert snapshot(tmp_path) == {}
