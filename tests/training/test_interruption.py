"""Kills, signals, damage and NaN: a run loses nothing, and ends with the bits of an unbroken one."""

import gc
import shutil
import signal
import subprocess
import sys
import tracemalloc

import aiohttp
import gcsfs.retry
import numpy as np
import pytest
from etils import epath

from coaching_jax.training.checkpoints import CheckpointWriter
from tests.running import (
    QUICK,
    Result,
    assert_same_bits,
    finish,
    overrides,
    rows,
    run_apart,
    run_here,
    saved_steps,
    snapshot,
    start,
    stored,
    wait_for,
)

LONG = (
    "train",
    "--config=digits",
    *overrides(steps=900, checkpoint_every=100, eval_every=150, log_every=30, select="best"),
    *overrides(student__arch="mlp32", teacher__arch="mlp32", augment__ops="none"),
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    run_here(*LONG, f"--workdir={workdir}").json()
    return workdir


def without_timing(workdir):
    return [{key: row[key] for key in row.keys() - {"steps_per_second", "data_wait_share"}} for row in rows(workdir)]


@pytest.mark.slow
def test_sigkill_during_a_save_and_between_saves(unbroken, tmp_path):
    def saving():
        return saved_steps(tmp_path) and list(tmp_path.glob("checkpoints/*tmp*"))

    def between():
        return saved_steps(tmp_path)[-1] >= 400 and not saving()

    for moment in (saving, between):
        process = start(*LONG, f"--workdir={tmp_path}")
        wait_for(moment, process)
        process.kill()
        assert finish(process).status == -signal.SIGKILL
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 99')
    assert "Resuming from step" in run_here(*LONG, f"--workdir={tmp_path}").stderr
    assert_same_bits(tmp_path, unbroken)
    assert without_timing(tmp_path) == without_timing(unbroken)
    assert (tmp_path / "results.json").read_text() == (unbroken / "results.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first_and_a_second_trainer_is_refused(number, unbroken, tmp_path):
    process = start(*LONG, "--config.checkpoint_every=10000", f"--workdir={tmp_path}")
    wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size, process)
    process.send_signal(signal.SIGSTOP)
    second = run_here(*LONG, f"--workdir={tmp_path}")
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    result = finish(process)
    second.assert_refused("already training")
    (step,) = saved_steps(tmp_path)
    assert result.status == 128 + number
    assert result.stderr.endswith(f"Stopped and saved at step {step}. The same command resumes.\n")
    run_here(*LONG, f"--workdir={tmp_path}").json()
    assert_same_bits(tmp_path, unbroken)


def test_a_signal_during_the_last_save_still_stops_the_rounds(tmp_path, monkeypatch):
    def save(writer, step, *arguments, save=CheckpointWriter.save):
        save(writer, step, *arguments)
        if step == 60:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(CheckpointWriter, "save", save)
    assert run_here("rounds", *QUICK, "--rounds=2", f"--workdir={tmp_path}").status == 128 + signal.SIGTERM
    assert saved_steps(tmp_path / "round_1")[-1] == 60 and not (tmp_path / "round_2").exists()


def test_a_save_does_not_use_up_the_news_of_a_preemption(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("jax.experimental.multihost_utils.reached_preemption_sync_point", asked.append)
    with CheckpointWriter(epath.Path(tmp_path / "checkpoints"), keep=2) as writer:
        writer.save(1, {"weights": np.ones(2)}, last_sound_step=0)
    assert asked == [] and saved_steps(tmp_path) == [1]


def flip_a_bit(checkpoint):
    file = max(checkpoint.glob("default/state.student.average.*/*"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def empty_every_file(checkpoint):
    for path in checkpoint.rglob("*"):
        if path.is_file():
            path.write_bytes(b"")


@pytest.mark.parametrize("damage", [flip_a_bit, empty_every_file, lambda path: shutil.rmtree(path / "default")])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(damage, trained, copied):
    damage(copied / "checkpoints/60")
    assert "as it stood at step 40" in run_here("evaluate", copied).stderr
    result = run_here("train", *QUICK, f"--workdir={copied}")
    assert "checkpoints/60 is damaged" in result.stderr and "Resuming from step 40" in result.stderr
    assert_same_bits(copied, trained)
    assert saved_steps(copied) == [20, 40, 60]
    assert (copied / "damaged_checkpoints/60.1").is_dir()


@pytest.mark.parametrize(
    ("cause", "status"),
    [
        (ValueError("UNAVAILABLE: CURL error"), 1),
        (gcsfs.retry.HttpError({"code": 503, "message": "Backend Error"}), 1),
        (aiohttp.ServerDisconnectedError(), 1),
        (OSError("Bad gateway"), 1),
        (OSError("Forbidden: b/bucket/o"), 2),
    ],
)
def test_an_outage_is_not_taken_for_damage(cause, status, copied, monkeypatch):
    def unreachable(*arguments):
        raise RuntimeError("Could not read an array") from cause

    monkeypatch.setattr("coaching_jax.training.checkpoints._read", unreachable)
    before, result = snapshot(copied), run_here("train", *QUICK, f"--workdir={copied}")
    assert result.status == status and "damaged" not in result.stderr
    assert snapshot(copied) == before


mounts = pytest.mark.skipif(subprocess.call("unshare -rm true", shell=True), reason="needs a mount namespace")


@pytest.mark.slow
@mounts
def test_a_read_only_directory_is_named_and_a_read_only_cache_is_done_without(tmp_path):
    script = """
        mkdir disk && mount -t tmpfs -o ro tmpfs disk
        "$@" --workdir=disk/run 2> refused.log; echo $? > status
        unset JAX_COMPILATION_CACHE_DIR; XDG_CACHE_HOME="$PWD/disk" "$@" --workdir=run
    """
    train = [sys.executable, "-m", "coaching_jax", "train", "--config=digits:supervised"]
    train += overrides(steps=2, student__arch="mlp8", augment__ops="none")
    ended = subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", *train], cwd=tmp_path, capture_output=True)
    refused = Result(int((tmp_path / "status").read_text()), "", (tmp_path / "refused.log").read_text())
    refused.assert_refused("Read-only", "disk/run")
    assert ended.returncode == 0 and b"Warning" not in ended.stderr, ended.stderr


@pytest.mark.slow
@mounts
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(trained, tmp_path):
    script = """
        mkdir disk && mount -t tmpfs -o size=1200k tmpfs disk    # room for one checkpoint and a half
        "$@" 2> full.log; echo $? > status
        mount -o remount,size=9m disk && "$@" && cp -r disk/run run
    """
    train = [sys.executable, "-m", "coaching_jax", "train", *QUICK, "--workdir=disk/run"]
    ended = subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", *train], cwd=tmp_path, capture_output=True)
    Result(int((tmp_path / "status").read_text()), "", (tmp_path / "full.log").read_text()).assert_refused("No space")
    assert b"Resuming from step 20" in ended.stderr
    assert_same_bits(tmp_path / "run", trained)


def test_a_run_with_no_whole_checkpoint_is_not_started_again(copied):
    for step in saved_steps(copied):
        flip_a_bit(copied / f"checkpoints/{step}")
    before = snapshot(copied)
    run_here("train", *QUICK, f"--workdir={copied}").assert_refused("Every checkpoint")
    assert snapshot(copied) == before


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    """The student waits for 20 steps, and then takes a rate that nothing survives."""
    changes = overrides(student__lr=1e30, student__wait_steps=20, checkpoint_every=10, log_every=1000)
    result = run_here("train", *QUICK, *changes, f"--workdir={tmp_path}")
    assert result.status == 3 and "NaN" in result.stderr and "between steps 20 and 30" in result.stderr
    assert saved_steps(tmp_path) == [10, 20]
    assert all(np.isfinite(array).all() for array in stored(tmp_path).values())
    assert not (tmp_path / "results.json").exists()


def test_a_changed_config_is_refused_with_its_differences(copied):
    before = snapshot(copied)
    result = run_here("train", *QUICK, *overrides(student__lr=0.7, seed=3, log_every=7), f"--workdir={copied}")
    result.assert_refused("student.lr: ", "-> 0.7", "seed: 0 -> 3")
    assert "log_every" not in result.stderr
    assert snapshot(copied) == before


@pytest.mark.slow
def test_saves_leave_nothing_behind_in_memory(tmp_path):
    tree, held = {"weights": np.ones(250_000, np.float32)}, []
    tracemalloc.start()
    with CheckpointWriter(epath.Path(tmp_path / "checkpoints"), keep=2) as writer:
        for step in range(1, 61):
            writer.save(step, tree, last_sound_step=0)
            if step in (10, 60):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 5 * tree["weights"].nbytes
    assert saved_steps(tmp_path) == [59, 60]


@pytest.mark.slow
def test_a_resumed_run_does_not_compile_its_step_again_and_a_cut_entry_is_replaced(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    small = overrides(method__name="supervised", student__arch="mlp8", augment__ops="none")
    words = ("train", *QUICK, *small, f"--workdir={tmp_path / 'run'}")

    def run():
        shutil.rmtree(tmp_path / "run/checkpoints/60", ignore_errors=True)
        result = run_apart(*words, XDG_CACHE_HOME=str(tmp_path), JAX_LOG_COMPILES="1")
        assert result.status == 0 and "Error" not in result.stderr, result.stderr
        return "cache hit for 'jit_steps'" in result.stderr

    assert not run()
    (entry,), (used,) = (tmp_path.glob(f"coaching_jax/compiled/jit_steps-*-{kind}") for kind in ("cache", "atime"))
    entry.write_bytes(entry.read_bytes()[:100])  # as a kill leaves it
    used.unlink()
    assert not run()
    assert run()
