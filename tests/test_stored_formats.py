"""What each released format version stored still opens. Never regenerate a fixture: add one for the new version."""

import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.training.loading import load_model
from tests.making import write_classes
from tests.running import rows, run_here, snapshot

FIXTURES = Path(__file__).with_name("fixtures")


def test_a_run_of_version_1_evaluates_and_resumes(tmp_path):
    shutil.unpack_archive(FIXTURES / "run_v1.tar.xz", run := tmp_path / "run", filter="data")
    results, last_row = json.loads((run / "results.json").read_text()), rows(run)[-1]
    assert run_here("evaluate", run).json()["loss"] == pytest.approx(results["test"]["loss"], rel=1e-4)
    teacher = run_here("evaluate", f"{run}:teacher", "--split=validation").json()
    assert teacher["loss"] == pytest.approx(last_row["teacher_validation_loss"], rel=1e-4)

    shutil.rmtree(run / "checkpoints/8")
    resumed = run_here("train", f"--config={run / 'config.json'}", f"--workdir={run}")
    assert "Resuming from step 4" in resumed.stderr
    assert resumed.json()["test"]["loss"] == pytest.approx(results["test"]["loss"], rel=1e-4)


def test_a_run_of_version_2_that_four_devices_saved_in_shards_evaluates_and_resumes(tmp_path):
    shutil.unpack_archive(FIXTURES / "run_v2.tar.xz", tmp_path, filter="data")
    for row in rows(tmp_path):
        score = run_here("evaluate", f"{tmp_path}@{row['step']}", "--split=validation").json()
        assert score["loss"] == pytest.approx(row["validation_loss"], rel=1e-4)
    shutil.rmtree(tmp_path / "checkpoints/8")
    resumed = run_here("train", f"--config={tmp_path / 'config.json'}", f"--workdir={tmp_path}")
    assert "Resuming from step 4" in resumed.stderr
    assert resumed.json()["validation"]["loss"] == pytest.approx(row["validation_loss"], rel=1e-4)


def test_a_step_of_version_1_is_a_model_and_a_parent(tmp_path):
    shutil.unpack_archive(FIXTURES / "run_v1.tar.xz", run := tmp_path / "run", filter="data")
    before = snapshot(run)
    for suffix, metric in (("", "validation_loss"), (":teacher", "teacher_validation_loss")):
        score = run_here("evaluate", f"{run}@4{suffix}", "--split=validation").json()
        assert score["loss"] == pytest.approx(rows(run)[0][metric], rel=1e-4)
    fork = run_here("train", f"--from={run}@4", f"--workdir={tmp_path / 'fork'}").json()
    then = json.loads((run / "results.json").read_text())
    assert fork["test"]["loss"] == pytest.approx(then["test"]["loss"], rel=1e-4)
    assert snapshot(run) == before


@pytest.fixture(scope="module")
def before_the_presets_changed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    shutil.unpack_archive(FIXTURES / "runs_of_the_tables_v1.tar.xz", folder, filter="data")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["505529e", "bc9cc46"])
@pytest.mark.parametrize(
    "name", ["cifar10", "cifar10:uda", "cifar10_mpl", "svhn", "svhn:mixmatch", "imagenet10", "imagenet10:uda"]
)
def test_a_run_resumes_with_the_values_that_its_preset_had(name, commit, before_the_presets_changed):
    """The archive holds the flags of the runs, which ended at step 4, and their checkpoints of step 2."""
    run = before_the_presets_changed / commit / name.replace(":", "_")
    flags = (before_the_presets_changed / "flags").read_text().split()
    record, last_row = (run / "config.json").read_text(), rows(run)[-1]
    if name == "cifar10":
        run_here("train", "--config=cifar10_mpl", *flags, f"--workdir={run}").assert_refused("another config")

    resumed = run_here("train", f"--config={name}", *flags, f"--workdir={run}")
    assert resumed.status == 0 and "Resuming from step 2" in resumed.stderr
    assert ("augment.cutout=0" if name in ("cifar10", "svhn") else "_backoff=False") in resumed.stderr
    assert (run / "config.json").read_text() == record
    for metric in last_row.keys() & {"student_loss", "teacher_loss", "validation_loss", "teacher_validation_loss"}:
        assert rows(run)[-1][metric] == pytest.approx(last_row[metric], rel=1e-4)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_fit_predicts_and_reports(version, tmp_path):
    shutil.unpack_archive(FIXTURES / f"fit_v{version}.tar.xz", tmp_path, filter="data")
    fit = tmp_path / "fit"
    written = list(csv.DictReader((fit / "predictions.csv").read_text(encoding="utf-8-sig").splitlines()))[:12]
    predicted = list(csv.DictReader(run_here("predict", fit, tmp_path / "pool").stdout.splitlines()))
    for then, now in zip(written, predicted, strict=True):
        assert (now["label"], float(now["confidence"])) == (
            then["label"],
            pytest.approx(float(then["confidence"]), abs=1e-3),
        )
    assert run_here("data", "check", fit / "predictions.csv").json()["train"]["per_class"]["red"] == 3
    assert run_here("report", fit, f"--output={tmp_path / 'report.html'}").status == 0
    assert "Suspect labels" in (tmp_path / "report.html").read_text()
    assert "Training loss" in (tmp_path / "report.html").read_text()


def write_backbone_of(fit, file):
    """The one that this fit was made with, which its model still holds."""
    model = load_model(str(fit))
    no_head = {"kernel": np.zeros((128, 0), np.float32), "bias": np.zeros(0, np.float32)}
    params = {"backbone": model.weights["params"]["backbone"]["inner"], "head": no_head}
    constants = {name: model.weights["constants"][name] for name in ("pixel_mean", "pixel_std")}
    weights = {"params": params, "constants": constants}
    file.write_bytes(StoredModel("backbone", "dinov2_1_64", (), model.framing, weights).encode())


@pytest.mark.slow
def test_an_unfinished_fit_of_version_1_is_finished(default_fit, tmp_path):
    shutil.unpack_archive(FIXTURES / "fit_v1.tar.xz", tmp_path, filter="data")
    workdir = tmp_path / "fit"
    run_here("predict", workdir / "coaching", tmp_path / "pool").assert_refused("without their backbone")
    verdict = json.loads((workdir / "results.json").read_text())["verdict"]
    write_backbone_of(workdir, tmp_path / "backbone")
    for name in ("results.json", "model.safetensors", "predictions.csv", "finetune/results.json"):
        (workdir / name).unlink()
    result = default_fit(
        tmp_path / "labeled",
        workdir,
        f"--unlabeled={tmp_path / 'pool'}",
        f"--config.student.init={tmp_path / 'backbone'}",
    )
    assert result.status == 0, result.stderr
    assert json.loads((workdir / "results.json").read_text())["verdict"]["top1"] == verdict["top1"]
    assert not load_model(str(workdir)).framing.whole  # as it was started
    assert run_here("evaluate", workdir, f"--test={tmp_path / 'pool'}").json()["top1"] == 1


def test_a_student_of_version_3_predicts_and_resumes(tmp_path, monkeypatch):
    shutil.unpack_archive(FIXTURES / "fit_v3.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert run_here("predict", "student", "pool").stdout.count("\n") == 13
    then = json.loads(Path("student/results.json").read_text())
    Path("student/results.json").unlink()
    shutil.rmtree("student/checkpoints/8")
    resumed = run_here("distill", "fit", "--workdir=student", "--config.student.arch=cnn2")
    assert "Resuming from step 4" in resumed.stderr
    now = json.loads(Path("student/results.json").read_text())
    assert now["validation"]["loss"] == pytest.approx(then["validation"]["loss"], rel=1e-3)


@pytest.fixture
def stored_by_bc9cc46(tmp_path, monkeypatch):
    """NAME.csv has what that commit predicted, and NAME.json its results of a run that is now cut back to half."""
    shutil.unpack_archive(FIXTURES / "stored_by_bc9cc46.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("model", ["fit", "student", "student.safetensors"])
def test_a_model_of_bc9cc46_predicts_the_same(model, stored_by_bc9cc46):
    then = list(csv.DictReader(Path(f"{model}.csv").read_text().splitlines()))
    now = list(csv.DictReader(run_here("predict", model, "pool", "--top=3").stdout.splitlines()))
    assert len(then) == 12 and [row["label"] for row in now] == [row["label"] for row in then]
    for column in ("confidence", "confidence_2", "confidence_3"):
        assert [float(row[column]) for row in now] == pytest.approx([float(row[column]) for row in then], abs=2e-4)


# As the labeling page of that commit wrote it.
_PAGE_FILE = (
    "\ufeffpath,label,chosen,status\r\n"
    "pool/red/000.jpg,red,random,\r\n"
    "labeled/blue/000.jpg,green,suggested,\r\n"
    "pool/red/001.jpg,,random,none_of_these\r\n"
    "pool/red/002.jpg,,random,skipped\r\n"
)


@pytest.mark.parametrize(
    ("archive", "change"),
    [
        ("fit_v3", "no predictions.csv"),
        ("fit_v3", "a larger pool"),
        ("fit_v3", "a lost image"),
        pytest.param("fit_v1", "", marks=pytest.mark.slow),
        pytest.param("fit_v2", "", marks=pytest.mark.slow),
        pytest.param("stored_by_bc9cc46", "", marks=pytest.mark.slow),  # the paths that it recorded are gone
    ],
)
def test_an_earlier_fit_and_the_pages_label_file_serve_the_next_fit(archive, change, small, tmp_path, monkeypatch):
    shutil.unpack_archive(FIXTURES / f"{archive}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_bytes(_PAGE_FILE.encode())
    shutil.copy("pool/blue/000.jpg", write_classes(Path("test"), 1, seed=900) / "blue/learned.jpg")
    if change == "no predictions.csv":
        Path("fit/predictions.csv").unlink()
    elif change == "a larger pool":
        write_classes(Path("pool/more"), 1, seed=800)
    elif change == "a lost image":  # nothing tells any more that the test image is this one
        Path("pool/blue/000.jpg").unlink()
    before = snapshot(Path("fit"))
    result = run_here("fit", "--from=fit", "--labeled=labels.csv", "--test=test", "--workdir=next", *small)
    assert result.status == 0 and "1 new, 1 changed" in result.stdout, result.stderr
    record, results = (json.loads(Path("next", name).read_text()) for name in ("config.json", "results.json"))
    assert (record["split"]["labeled_per_class"], record["split"]["unlabeled"], record["steps"]) == ([2, 4, 4], 9, 100)
    assert results["verdict"]["parent"]["examples"] == (0 if change == "a lost image" else 3)
    assert snapshot(Path("fit")) == before


def test_an_earlier_fit_that_can_no_longer_list_its_images_is_refused(stored_by_bc9cc46):
    file = Path("fit/predictions.csv")
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-1]))
    run_here("fit", "--from=fit", "--workdir=next").assert_refused("no longer lists them all")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rounds", "distilling", "cifar10_fast"])
def test_a_half_finished_run_of_bc9cc46_ends_as_it_did(name, stored_by_bc9cc46):
    run = Path("rounds/round_2" if name == "rounds" else name)
    last_row = rows(run)[-1]
    result = run_here(*json.loads(Path("commands.json").read_text())[name], f"--workdir={name}")
    assert result.status == 0 and "Resuming from step" in result.stderr, result.stderr
    then, now = (json.loads(file.read_text()) for file in (Path(f"{name}.json"), run / "results.json"))
    assert now["validation"]["loss"] == pytest.approx(then["validation"]["loss"], rel=1e-3)
    if name == "cifar10_fast":  # its teacher then labeled with each batch's statistics
        assert rows(run)[-1]["student_loss"] == pytest.approx(last_row["student_loss"], rel=1e-2)
        return
    for metric in ("student_loss", "teacher_loss", "h"):
        assert rows(run)[-1][metric] == pytest.approx(last_row[metric], rel=1e-3, abs=1e-6)


def test_a_step_of_bc9cc46_is_a_model_and_a_parent(stored_by_bc9cc46):
    logged = rows(Path("rounds/round_1"))[-1]["validation_loss"]
    assert run_here("evaluate", "rounds/round_1@8", "--split=validation").json()["loss"] == pytest.approx(logged, 1e-4)
    run_here("evaluate", "rounds/round_1@best").assert_refused("no best student", "select=last")
    assert run_here("rounds", "--from=rounds", "--rounds=2", "--workdir=new").status == 0
    then, now = (json.loads(Path(file).read_text()) for file in ("rounds.json", "new/round_2/results.json"))
    assert now["validation"]["loss"] == pytest.approx(then["validation"]["loss"], rel=1e-3)
    run_here("train", "--from=distilling", "--workdir=other").assert_refused("a fit or its student")
    run_here("evaluate", "fit@4").assert_refused("only a run has steps")


def test_a_config_that_bc9cc46_printed_is_still_a_config(stored_by_bc9cc46):
    """It has `method.feature_weight`, which Coaching no longer does."""
    assert "feature_weight" in Path("cifar10_fast/config.json").read_text()
    assert run_here("config", "cifar10_fast/config.json").json()["method"]["feedback_every"] == 3


@pytest.mark.slow
def test_a_study_and_a_comparison_of_version_1_go_on(tmp_path, monkeypatch):
    shutil.unpack_archive(FIXTURES / "study_and_comparison_v1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    shutil.copy("study/best_config.json", "best.json")
    study, comparison = Path("study/study.json"), Path("comparison/comparison.json")
    trials, (arm,) = json.loads(study.read_text())["trials"], json.loads(comparison.read_text())["arms"]

    Path("start.json").write_text(json.dumps(json.loads(study.read_text())["config"]))
    assert run_here("tune", "--config=start.json", "--trials=3", "--workdir=study").json()["complete"] == 3
    assert json.loads(study.read_text())["trials"][:2] == trials

    assert run_here("report", "comparison", "--output=report.html").status == 0
    assert (
        run_here("compare", "--config=digits", "--methods=best.json", "--seeds=2", "--workdir=comparison").status == 0
    )
    first, second = json.loads(comparison.read_text())["arms"][0]["runs"]
    assert ([first], second["seed"]) == (arm["runs"], 1)


def test_shards_of_version_1_open():
    report = run_here("data", "check", FIXTURES / "shards_v1").json()
    assert report["train"]["per_class"] == {"blue": 2, "green": 2, "red": 2}
    assert report["test"]["per_class"] == {"blue": 1, "green": 1, "red": 1}


@pytest.mark.parametrize(
    ("arch", "modules"),
    [
        ("wrn10_2", "conv1 conv2 norm1 norm2 shortcut"),
        ("resnet50", "conv1 conv2 conv3 norm1 norm2 norm3 shortcut shortcut_norm"),
    ],
)
def test_networks_too_large_for_a_fixture_keep_their_names(arch, modules):
    shapes = initial_weights.eval_shape(Network(make_backbone(arch), 2), jax.random.key(0), 32, 3)
    names = flatten_dict(shapes["params"]["backbone"])
    assert {name[1] for name in names if name[0] == "stage2_block0"} == set(modules.split())
    assert {name[0] for name in names if len(name) == 2} == {"stem", "norm" if arch.startswith("wrn") else "stem_norm"}
