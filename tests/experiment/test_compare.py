"""`coaching compare`, as a user runs it."""

import base64
import csv
import json
import re
import types

import numpy as np
import pytest
from etils import epath

from coaching_jax.experiment.compare import summary, tables
from coaching_jax.experiment.report import figures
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
    changed = sorted(path.name for path in before if path.read_bytes() != before[path])
    assert changed == ["comparison.csv", "comparison.json", "comparison.tex"]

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

    latex = (tmp_path / "comparison.tex").read_text()
    table = {row["arm"]: row for row in csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines())}
    for key, other in (("minus_first", "supervised"), ("minus_control", "coaching+control")):
        gains = scores("coaching") - scores(other)
        mean = gains.mean()
        error = gains.std(ddof=1) / 2**0.5
        assert arms["coaching"][key] == pytest.approx({"mean": mean, "standard_error": error, "seeds": 2})
        assert f"{100 * mean:+.2f} ± {100 * error:.2f}" in result.stdout
        deviation = gains.std(ddof=1)
        assert rf"${100 * mean:+.2f} \pm {100 * error:.2f}\ ({100 * deviation:.2f})$" in latex
        assert float(table["coaching"][f"{key}_standard_deviation"]) == pytest.approx(deviation)
    assert arms["coaching+finetune"]["seconds"]["mean"] > arms["coaching"]["seconds"]["mean"] > 0

    assert run_here("report", tmp_path, f"--output={tmp_path / 'page.html'}").status == 0
    page = (tmp_path / "page.html").read_text()
    assert f"{100 * scores('coaching').mean():.2f} ±" in page and "coaching+control/seed_0" in page
    losses = base64.b64decode(re.search(r'Training loss over the steps" src="[^,]+,([^"]+)', page)[1])
    assert losses.count(b"PolyCollection_") == 6 + 3  # a band for each student, and for each teacher


def test_a_curve_is_the_mean_of_the_seeds_that_reached_each_step():
    rows = [{"step": 1, "h": 1.0}, {"step": 2, "h": 5.0}, {"step": 1, "h": 3.0}, {"step": 2}]
    assert figures.mean_over_seeds(rows, "h") == [(1, 2, pytest.approx(2**0.5)), (2, 5, 0)]
    ends = ["seed_0/finetune", "seed_1", "seed_2/teacher", "seed_3/finetune"]
    runs = [{"seed": seed, "directory": f"a/{end}", "diverged": seed == 3} for seed, end in enumerate(ends)]
    assert summary.seed_directories({"name": "a+finetune", "runs": runs}) == ["a/seed_0/finetune"]
    assert summary.seed_directories({"name": "a", "runs": runs}) == ["a/seed_1"]


def test_the_tables_keep_names_as_text_and_replace_no_file_of_the_users(tmp_path, caplog):
    def write(score):
        runs = [{"seed": 0, "diverged": False, "test": score}]
        arms = [types.SimpleNamespace(name=name, control="") for name in ("=1+1", r"[a]_%&\input{b}--c")]
        tables.write(epath.Path(tmp_path), summary.summarise(arms, {arm.name: runs for arm in arms}))

    (tmp_path / "comparison.tex").write_text("mine")
    write(0.25)
    write(0.5)
    assert (tmp_path / "comparison.tex").read_text() == "mine" and "comparison.tex is yours" in caplog.text
    assert "\n'=1+1,1,0,0,,,,0.5," in (tmp_path / "comparison.csv").read_text()

    (tmp_path / "comparison.tex").unlink()
    edited = (tmp_path / "comparison.csv").read_text() + "a note"
    (tmp_path / "comparison.csv").write_text(edited)
    write(0.75)
    assert (tmp_path / "comparison.csv").read_text() == edited
    row = r"{[a]\_\%\&\textbackslash{}input\{b\}-{}-{}c} & 1 & -- & $75.00$ & $+0.00$ & -- & - \\"
    assert row in (tmp_path / "comparison.tex").read_text()


def test_a_config_file_is_an_arm_and_a_diverged_run_is_counted(tmp_path):
    (file := tmp_path / "wild.json").write_text(
        run_here("config", "digits:supervised", *overrides(student__lr=1e30, student__clip_norm=0, seed=5)).stdout
    )
    words = [*QUICK[:3], "--config.data.test=none", f"--methods=supervised,{file}", "--seeds=1"]
    result = run_here("compare", *words, f"--workdir={tmp_path / 'runs'}")
    assert "0 (+1 diverged)" in result.stdout and "Differences are on validation" in result.stdout
    assert "coaching train --from=" in result.stderr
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
