"""Any kept step is a model, and the start of a new run or of more rounds."""

import json
import shutil
import signal

import numpy as np
import pytest

import coaching_jax
from coaching_jax.configs import digits
from coaching_jax.training.checkpoints import CheckpointWriter
from coaching_jax.training.checksums import checksums
from coaching_jax.training.trainer import Trainer
from tests.running import assert_same_bits, overrides, rows, run_here, run_printed, saved_steps, snapshot, stored

TINY = ["--config=digits", *overrides(student__arch="mlp8", teacher__arch="mlp8", augment__ops="none", steps=60)]
TINY += overrides(checkpoint_every=20, eval_every=5, keep_checkpoints=2)


def record(run):
    return json.loads((run / "config.json").read_text())


def fork(start, workdir, *words, **changes):
    return run_here("train", f"--from={start}", *words, *overrides(**changes), f"--workdir={workdir}")


def validation_loss(model):
    return run_here("evaluate", model, "--split=validation").json()["loss"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Its student's rate is so high that the last step is not the best. No test changes a byte of it."""
    run = tmp_path_factory.mktemp("parent") / "it's a run"
    run_here("train", *TINY, *overrides(keep_every=15, student__lr=0.6), f"--workdir={run}").json()
    (run / ".lock").unlink(missing_ok=True)
    before = snapshot(run)
    yield run
    assert snapshot(run) == before and not (run / ".lock").exists()


def test_a_step_repeats_the_score_that_was_logged_there(parent, tmp_path):
    logged = {row["step"]: row for row in rows(parent)}
    assert saved_steps(parent) == [15, 30, 45, 60]
    for name, step in (("15", 15), ("45", 45), ("last", 60)):
        assert validation_loss(f"{parent}@{name}") == logged[step]["validation_loss"]
        assert validation_loss(f"{parent}@{name}:teacher") == logged[step]["teacher_validation_loss"]
    best = max(reversed(logged.values()), key=lambda row: row["validation_top1"])
    assert best["step"] < 45
    assert validation_loss(f"{parent}@best") == best["validation_loss"]
    assert validation_loss(parent) == logged[60]["validation_loss"]  # under select=last
    run_here("evaluate", f"{parent}@20").assert_refused("step 20", "15, 30, 45, 60")

    fork(f"{parent}@0", tmp_path, keep_every=best["step"]).json()
    assert validation_loss(f"{tmp_path}@best:teacher") == best["teacher_validation_loss"]
    shutil.rmtree(tmp_path / f"checkpoints/{best['step']}")
    assert validation_loss(f"{tmp_path}@best") == best["validation_loss"]
    run_here("evaluate", f"{tmp_path}@best:teacher").assert_refused(f"step {best['step']}, its best")


def test_a_path_that_exists_is_taken_as_it_is_and_a_damaged_step_is_refused(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "run@15")
    assert validation_loss(copy) == validation_loss(parent)
    assert validation_loss(f"{copy}@15") == validation_loss(f"{parent}@15")
    shutil.rmtree(copy / "checkpoints/60/default")
    before = snapshot(copy)
    fork(f"{copy}@60", tmp_path / "fork").assert_refused("Step 60", "damaged")
    assert "Resuming from step 45" in fork(copy, tmp_path / "fork").stderr
    assert snapshot(copy) == before


def test_a_checksum_tells_any_flipped_bit_and_any_swap():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    others = [array[::-1], array[:, ::-1], array.reshape(3, 2), array.view(np.int32)]
    for bit in range(8 * array.nbytes):
        others.append(array.copy())
        others[-1].reshape(-1).view(np.uint8)[bit // 8] ^= 1 << bit % 8
    assert len({checksums({"a": one}).item() for one in (array, *others)}) == 1 + len(others)


def test_a_step_starts_a_fine_tuning_and_exports(parent, tmp_path):
    run_here("finetune", f"{parent}@15:teacher", "--config.finetune.steps=1", f"--workdir={tmp_path / 'tuned'}").json()
    assert rows(tmp_path / "tuned")[0]["validation_loss"] == validation_loss(f"{parent}@15:teacher")
    run_here("export", f"{parent}@30", "--format=safetensors", f"--output={tmp_path / 'file'}").json()
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8), np.uint8)
    from_file, from_step = (coaching_jax.load(name) for name in (tmp_path / "file", f"{parent}@30"))
    np.testing.assert_array_equal(from_file.predict_proba(images), from_step.predict_proba(images))


def test_kept_steps_outlive_a_change_of_keep_every(parent, tmp_path):
    run = shutil.copytree(parent, tmp_path / "run")
    for step in (45, 60):
        shutil.rmtree(run / f"checkpoints/{step}")
    run_here("train", *TINY, *overrides(keep_every=37, checkpoint_every=5), f"--workdir={run}").json()
    assert saved_steps(run) == [15, 30, 35, 37, 55, 60]  # 35 is the last sound one
    assert_same_bits(parent, run)


def test_a_fork_resumes_by_the_same_command_once_its_parent_is_gone(parent, tmp_path, monkeypatch):
    def crash(*arguments, **options):
        raise KeyboardInterrupt

    copy = shutil.copytree(parent, tmp_path / "copy")
    for crashing in ((CheckpointWriter, "save"), (Trainer, "take")):  # before and after it has saved its start
        with monkeypatch.context() as patch:
            patch.setattr(*crashing, crash)
            assert fork(f"{copy}@30", tmp_path / "fork").status == 128 + signal.SIGINT
    fork(f"{copy}@15", tmp_path / "fork").assert_refused("did not start from there")
    fork(f"{copy}@30", tmp_path / "fork", student__lr=1).assert_refused("student.lr: 0.6 -> 1.0")
    shutil.rmtree(copy)
    fork(f"{copy}@30", tmp_path / "fork").json()
    assert_same_bits(parent, tmp_path / "fork")


@pytest.mark.slow
def test_a_finished_run_is_extended_with_its_own_values_and_the_report_joins_the_curves(parent, tmp_path, monkeypatch):
    monkeypatch.setitem(digits._SETTINGS["coaching"], "teacher.lr", 0.7)
    longer = tmp_path / "longer"
    assert fork(parent, longer, "--config=digits", steps=120, student__lr=0.1).json()["step"] == 120
    assert record(longer)["teacher"]["lr"] == record(parent)["teacher"]["lr"]
    assert record(longer)["parent"] == {"run": str(parent), "step": 60, "changed": {"steps": 60, "student.lr": 0.6}}
    assert rows(longer)[:12] == rows(parent) and [row["step"] for row in rows(longer)] == list(range(5, 121, 5))
    assert rows(longer)[12]["student_lr"] > 0.05 and rows(longer)[-1]["student_lr"] < 0.001
    assert run_here("report", longer, f"--output={tmp_path / 'report.html'}").status == 0
    assert "Up to step 60" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_longer_fork_keeps_its_first_stage_and_its_teacher_ends_on_schedule(tmp_path):
    stages = overrides(steps=12, start_on_labels=9, end_on_labels=2, log_every=1)
    run_here("train", *TINY, *stages, f"--workdir={tmp_path / 'run'}").json()
    for _ in range(2):
        fork(tmp_path / "run", tmp_path / "fork", *stages, steps=42).json()
    taught = [row["step"] for row in rows(tmp_path / "fork") if "teacher_lr" in row]
    assert taught == [*range(5, 11), *range(13, 41)]
    state = stored(tmp_path / "fork")
    assert state["state/teacher/updates"] == state["state/teacher/opt_state/learning_rate/count"] == 40 - 4


def test_keys_that_change_the_states_structure_may_differ(parent, tmp_path):
    """No step is left to take, so the fork's only checkpoint is its start."""
    changes = {"teacher__ema_decay": 0.9, "student__ema_decay": 0, "student__optimizer": "adamw"}
    changes |= {"method__gradient_decay": 0.9, "method__uda_backoff": True, "teacher__freeze": "backbone"}
    fork(f"{parent}@30", tmp_path / "start", steps=30, **changes).json()
    before, after = (
        stored(shutil.copytree(parent, tmp_path / "cut", ignore=lambda *_: ["45", "60"])),
        stored(tmp_path / "start"),
    )
    for name in (
        "student/params/head/kernel",
        "teacher/opt_state/momentum/trace/head/kernel",
        "memory/feedback/baseline",
    ):
        np.testing.assert_array_equal(after[f"state/{name}"], before[f"state/{name}"])
    np.testing.assert_array_equal(
        after["state/teacher/average/head/kernel"], before["state/teacher/params/head/kernel"]
    )
    assert after["state/memory/consistency/backoff"] == 1 and after["state/student/opt_state/adam/count"] == 0
    assert fork(tmp_path / "start", tmp_path / "on", steps=32, student__clip_norm=0).json()["step"] == 32


def test_the_best_so_far_is_inherited_unless_the_data_differs(parent, tmp_path):
    best = fork(f"{parent}@45", tmp_path / "same", select="best").json()
    assert best["step"] < 45 and best["validation"]["loss"] == validation_loss(f"{parent}@best")
    result = fork(f"{parent}@45", tmp_path / "other", select="best", data__split_seed=1)
    assert result.json()["step"] > 45 and "data is not the parent's" in result.stderr


@pytest.mark.parametrize(
    ("suffix", "changes", "words"),
    [
        ("@30", {"teacher.arch": "mlp16", "student.lr": 1}, "teacher.arch: 'mlp8' -> 'mlp16'"),
        ("@30", {"data.image_size": 16}, "data.image_size: 8 -> 16"),
        ("@30", {"steps": 20}, "the fork starts at 30"),
        ("@30", {"student.init": "hf:microsoft/resnet-50"}, "student.init cannot change"),
        ("@30:teacher", {}, "both networks"),
        ("@31", {}, "15, 30, 45, 60"),
        ("", {"student.lr": 1}, "Raise steps"),
    ],
)
def test_an_impossible_fork_is_refused_before_anything_is_written(suffix, changes, words, parent, tmp_path):
    fork(f"{parent}{suffix}", tmp_path, **changes).assert_refused(words)
    assert snapshot(tmp_path) == {}


def test_a_fork_needs_a_directory_of_its_own(parent):
    fork(f"{parent}@30", parent).assert_refused("new --workdir")
    run_here("rounds", f"--from={parent}", "--rounds=2", f"--workdir={parent}").assert_refused("apart from it")
    run_here("train", f"--workdir={parent}").assert_refused("--config, or --from")


def test_python_forks_too(parent, tmp_path):
    coaching_jax.train({"student": {"lr": 0.1}}, tmp_path, start_from=f"{parent}@45")
    assert record(tmp_path)["parent"]["changed"] == {"student.lr": 0.6} and rows(tmp_path)[-1]["step"] == 60


@pytest.mark.slow
@pytest.mark.parametrize(("command", "inner"), [(["train"], ""), (["rounds", "--rounds=3"], "round_2")])
def test_a_run_that_diverges_late_is_rescued_by_the_command_that_it_prints(command, inner, series, tmp_path):
    """A sound run goes on at a rate that nothing survives."""
    start = [f"--from={series / 'round_2'}@40", "--config.student.lr=1e30"]
    result = run_here(*command, *start, f"--workdir={tmp_path / 'a $run'}")
    assert result.status == 3 and "to go on from step 40" in result.stderr
    assert run_printed(result).status == 0
    rescued = tmp_path / "a $run_rescued" / inner
    assert rows(rescued)[:8] == rows(series / "round_2")[:8] and rows(rescued)[-1]["step"] == 60
    assert not inner or (rescued.parent / "round_3/results.json").exists()


def test_rounds_whose_fine_tuning_diverges_are_rescued(tmp_path):
    changes = overrides(finetune__between_rounds=True, finetune__steps=10, finetune__lr=1e30)
    result = run_here("rounds", *TINY, *changes, "--rounds=1", f"--workdir={tmp_path / 'a'}")
    assert result.status == 3 and "a_rescued/round_1/finetune" in run_printed(result).stdout


@pytest.mark.slow
@pytest.mark.parametrize("method", ["coaching", "pseudo_label"])
def test_a_run_with_no_sound_checkpoint_starts_again(method, tmp_path):
    result = run_here("train", *TINY, *overrides(method__name=method, teacher__lr=1e30), f"--workdir={tmp_path / 'a'}")
    assert result.status == 3 and "no sound checkpoint" in result.stderr and "to start again" in result.stderr
    assert run_printed(result).json()["step"] == 60


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    root = tmp_path_factory.mktemp("series") / "rounds"
    assert run_here("rounds", *TINY, "--config.seed=5", "--rounds=2", f"--workdir={root}").status == 0
    before = snapshot(root)
    yield root
    assert snapshot(root) == before


def test_rounds_go_on_at_another_rate_and_resume_without_the_earlier_ones(series, tmp_path):
    earlier, new = shutil.copytree(series, tmp_path / "earlier"), tmp_path / "new"
    words = ["rounds", f"--from={earlier}", *overrides(seed=5, student__lr=0.02), f"--workdir={new}"]
    run_here(*words, "--rounds=2").assert_refused("the next is round 3")
    assert run_here(*words, "--rounds=3").status == 0
    shutil.rmtree(earlier)
    assert [line.split()[0] for line in run_here(*words, "--rounds=4").stdout.splitlines()] == ["round", "3", "4"]
    for number, teacher in ((3, earlier / "round_2"), (4, new / "round_3")):
        config = record(new / f"round_{number}")
        assert (config["seed"], config["student"]["lr"], config["teacher"]["init"]) == (4 + number, 0.02, str(teacher))
    run_here("rounds", *TINY, "--rounds=4", f"--workdir={new}").assert_refused("started with --from")


def test_unchanged_rounds_from_a_step_or_a_round_end_as_the_series_did(series, tmp_path):
    for name in ("round_1@40", "round_1"):
        assert run_here("rounds", f"--from={series / name}", "--rounds=2", f"--workdir={tmp_path / name}").status == 0
        assert_same_bits(series / "round_2", tmp_path / name / "round_2")
    refused = run_here("rounds", f"--from={series}@40", "--rounds=2", f"--workdir={tmp_path / 'other'}")
    refused.assert_refused("round_2@40")


def test_rounds_stop_once_validation_no_longer_improves(tmp_path, monkeypatch):
    scores = iter([0.5, 0.4, 0.6, 0.6, 0.5, 0.9])

    def train(*arguments, **options):
        return {"step": 1, "validation": {"top1": next(scores)}}

    monkeypatch.setattr("coaching_jax.experiment.rounds.train", train)
    words = ["rounds", *TINY, "--rounds=6", "--patience=2", f"--workdir={tmp_path}"]
    result = run_here(*words)
    assert len(result.stdout.splitlines()) == 1 + 5 and "not improved since round 3" in result.stderr
    run_here(*words, "--config.data.num_validation=0").assert_refused("--patience needs validation")
