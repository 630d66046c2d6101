"""`coaching launch`, against a stand-in for gcloud. tests/systems has the real one."""

import importlib.metadata
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import time
import types
import zipfile
from pathlib import Path

import pytest

from coaching_jax.launch import gcloud, supervisor
from coaching_jax.launch.package import build_wheel
from coaching_jax.launch.slices import Slice
from tests.running import Result, run_here, wait_for
from tests.workers import NASTY, PLACE, TRAIN, WORKDIR, saved_logs, write_stubs


class Cloud:
    def __init__(self, root):
        self.root = root

    def script(self, *fates):
        (self.root / "script.json").write_text(json.dumps(fates))

    def lines(self, name):
        file = self.root / name
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def requests(self):
        return [call[3] for call in self.lines("calls") if call[3] in ("create", "delete")]


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    # Without the site packages, Python starts several times as fast.
    command = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("stand_in_gcloud.py"))])
    write_stubs(tmp_path)
    (tmp_path / "bin/gcloud").write_text(f'#!/bin/sh\nexec {command} "$@"')
    (tmp_path / "bin/gcloud").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("TOKEN", raising=False)
    monkeypatch.setenv("STAND_IN_CLOUD", str(tmp_path))
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(gcloud, "check_ssh_key", lambda: None)  # tests/systems has it, with the real ssh
    yield Cloud(tmp_path)
    run_here("launch", "down", *PLACE)


def with_workers(test):
    """Marks a test that runs the workers' scripts, each in processes of its own."""
    needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the workers' scripts use setsid and flock")
    return pytest.mark.slow(needs_linux(test))


@with_workers
def test_up_starts_the_command_once_with_its_words_intact(cloud):
    cloud.script("stay")
    result = run_here("launch", "up", *PLACE, "--", *TRAIN)
    assert result.status == 0
    assert "costs money" in result.stderr and "coaching launch down --tpu=v5e-16" in result.stderr
    wait_for(lambda: len(list(cloud.root.glob("slice/*/pid"))) == 2)
    assert "left alone" in run_here("launch", "up", *PLACE, "--", *TRAIN).stderr
    run_here("launch", "up", *PLACE, "--supervise", "--", *TRAIN, "--config.seed=1").assert_refused("another command")
    assert cloud.lines("runs") == [["1", *TRAIN]] * 2
    assert not list(cloud.root.rglob("pwned"))
    status = run_here("launch", "status", *PLACE).json()
    assert (status["workers"], status["step"], status["time_left"]) == (["running", "running"], 1, "0:01:40")
    assert run_here("launch", "logs", *PLACE).stdout.count("Step 1 of 2") == 2
    assert run_here("launch", "down", *PLACE).status == 0
    assert saved_logs(cloud.root) == ["Step 1 of 2\nStopped and saved\n"] * 2
    assert run_here("launch", "status", *PLACE).json()["state"] == "ABSENT"
    run_here("launch", "logs", *PLACE, "--follow").assert_refused("is ABSENT", "WORKDIR/logs")
    assert cloud.requests() == ["create", "delete"]


@with_workers
def test_the_supervisor_survives_preemptions_and_stops_paying_at_the_end(cloud):
    cloud.script("preempt", "preempt")
    assert run_here("launch", "up", *PLACE, "--spot", "--supervise", "--", *TRAIN).status == 0
    assert cloud.requests() == ["create", "delete"] * 3
    assert cloud.lines("runs") == [["1", *TRAIN]] * 6


@with_workers
@pytest.mark.parametrize(("status", "starts"), [("2", 1), ("3", 1), ("134", 1 + supervisor.MAX_RESTARTS)])
def test_a_crash_is_tried_again_and_a_mistake_or_a_collapse_is_not(status, starts, cloud):
    cloud.script(status)
    run_here("launch", "up", *PLACE, "--supervise", "--", *TRAIN).assert_refused(f"status {status}", "Step 1 of 2")
    assert len(cloud.lines("runs")) == 2 * starts
    assert saved_logs(cloud.root) == ["Step 1 of 2\n" * starts] * 2
    assert cloud.requests() == ["create", "delete"]


@with_workers
def test_a_hang_is_killed_and_restarted(cloud):
    cloud.script("hang")
    result = run_here("launch", "up", *PLACE, "--supervise", "--", *TRAIN)
    assert result.status == 0 and result.stderr.count("no step for 30 minutes") == 1
    assert len(cloud.lines("runs")) == 4 and cloud.requests() == ["create", "delete"]


@with_workers
def test_waiting_for_a_worker_that_compiles_is_no_hang_and_ends_at_max_hours(cloud, monkeypatch):
    cloud.script("one compiles")
    assert run_here("launch", "up", *PLACE, "--max-hours=1", "--", *TRAIN).status == 0
    wait_for(lambda: len(list(cloud.root.glob("slice/*/pid"))) == 2)
    run_here("launch", "up", *PLACE, "--max-hours=0.5", "--", *TRAIN).assert_refused("without this --max-hours")

    pauses = []  # each lasts 25 minutes on the supervisor's clock
    clock = types.SimpleNamespace(
        sleep=pauses.append, monotonic=time.monotonic, time=lambda: time.time() + 1500 * len(pauses)
    )
    monkeypatch.setattr(supervisor, "time", clock)
    result = run_here("launch", "up", *PLACE, "--supervise", "--max-hours=5", "--", *TRAIN)
    result.assert_refused("keeps its earlier --max-hours", "--max-hours ended")
    assert len(pauses) == 3 and "no step" not in result.stderr
    assert len(cloud.lines("runs")) == len(saved_logs(cloud.root)) == 2 and cloud.requests() == ["create", "delete"]


@with_workers
def test_code_packages_and_variables_reach_the_workers_and_no_value_is_shown(cloud, tmp_path, monkeypatch):
    cloud.script("stay")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text("WIDTH = 1")
    monkeypatch.setenv("TOKEN", token := "s3cret $(touch pwned)\n'second' s3cret")
    flags = [f"--code={tmp_path / 'code'}", "--pip=einops>=0.8", "--pip=a[b]", "--env=TOKEN", "--env=MODE=s3cret=1"]
    results = [run_here("launch", "up", *PLACE, *flags, *more, "--", *TRAIN) for more in (["--dry-run"], [])]
    wait_for(lambda: len(list(cloud.root.glob("slice/*/pid"))) == 2)

    home = cloud.root / "slice/worker1"
    seen = json.loads((home / "seen").read_text())
    assert (seen["TOKEN"], seen["MODE"]) == (token, "s3cret=1")
    assert Path(seen["PYTHONPATH"].split(":")[0], "mine.py").read_text() == "WIDTH = 1"
    assert (home / "coaching/uv_arguments").read_text().split()[-2:] == ["einops>=0.8", "a[b]"]
    assert (home / "coaching/environment_mode").read_text() == "600\n"
    results += [run_here("launch", action, *PLACE) for action in ("logs", "status", "down")]
    assert [result.status for result in results] == [0] * 5 and "s3cret" not in str(results)
    assert "Logging in with ***\n***\n" in saved_logs(cloud.root)[0]
    # `calls` has every command that was run.
    assert {file.name for file in cloud.root.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()} == {
        "seen"
    }


@with_workers
def test_an_expired_login_is_named_at_once_with_what_it_costs(cloud):
    cloud.script("login expires")
    result = run_here("launch", "up", *PLACE, "--supervise", "--", *TRAIN)
    (cloud.root / "logged_in_again").touch()
    result.assert_refused("login has expired", "gcloud auth login")
    assert "Trying again" not in result.stderr and "costs money" in result.stderr.splitlines()[-1]
    assert "left alone" in run_here("launch", "up", *PLACE, "--", *TRAIN).stderr


@with_workers
def test_the_workers_get_this_machines_version_of_every_dependency(cloud):
    cloud.script("stay")
    assert run_here("launch", "up", *PLACE, "--", *TRAIN).status == 0
    constraints = (cloud.root / "slice/worker1/coaching/constraints.txt").read_text()
    pinned = dict(line.split("==") for line in constraints.split())
    for name in ("jax", "jaxlib", "numpy", "tensorstore", "protobuf", "ml-dtypes", "pyasn1"):
        assert pinned[name] == importlib.metadata.version(name)
    assert "tensorflow-cpu" in pinned and not {"coaching-jax", "pytest"} & pinned.keys()
    assert "--constraint constraints.txt" in dry_run("up", "--", *TRAIN)[4][-4]


@with_workers
def test_a_copy_that_reached_no_worker_is_a_failure(cloud):
    cloud.script("no key")
    run_here("launch", "up", *PLACE, "--", *TRAIN).assert_refused("Could not prepare all")
    assert cloud.lines("runs") == [] and cloud.requests() == ["create", "delete"]


@with_workers
def test_a_shortage_is_waited_out_with_longer_and_longer_pauses(cloud, monkeypatch):
    pauses = []
    monkeypatch.setattr(supervisor, "time", types.SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic))
    cloud.script("preempt", "no capacity", "no capacity", "no capacity")
    result = run_here("launch", "up", *PLACE, "--spot", "--supervise", "--", *TRAIN)
    assert result.status == 0 and result.stderr.count("no more capacity") == 3
    assert [pause / supervisor.POLL_SECONDS for pause in pauses if pause > supervisor.POLL_SECONDS] == [2, 4, 8]
    assert cloud.requests() == ["create", "delete"] * 5


def test_the_wait_for_a_slice_has_a_limit(cloud):
    cloud.script(*["no capacity"] * 1000)
    words = ["launch", "up", *PLACE, "--supervise", "--max-wait=0.0005", "--", *TRAIN]
    run_here(*words).assert_refused("No slice came within", "no more capacity")
    assert not (cloud.root / "slice").exists()


def test_down_waits_until_the_request_can_be_deleted(cloud):
    (cloud.root / "slice").mkdir()
    (cloud.root / "slice/states").write_text("PROVISIONING PROVISIONING ACTIVE")
    (cloud.root / "slice/metadata").write_text("{}")
    assert run_here("launch", "down", *PLACE).status == 0
    assert cloud.requests() == ["delete"] and not (cloud.root / "slice").exists()


@with_workers
def test_a_config_file_goes_to_the_workers(cloud, tmp_path):
    cloud.script("stay")
    (tmp_path / "my config.json").write_text('{"batch_size": 32}')
    run_here("launch", "up", *PLACE, "--", "train", "--config", tmp_path / "my config.json", WORKDIR)
    wait_for(lambda: len(list(cloud.root.glob("slice/*/pid"))) == 2)
    assert cloud.lines("runs")[0][2:4] == ["--config", "my config.json"]
    assert (cloud.root / "slice/worker1/my config.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tpu=v5e-60", "--", *TRAIN], "Unknown TPU slice"),
        (["--tpu=tpu7x-64", "--", *TRAIN], "jobset.yaml"),
        (["--max-wait=nan", "--", *TRAIN], "a number above 0"),
        (["--name=My Pod", "--", *TRAIN], "--name"),
        ([], "takes a command"),
        (["--spot", "--reserved", "--", *TRAIN], "not allowed with"),
        (["--max-hours=inf", "--", *TRAIN], "at most 8760"),
        (["--code=absent", "--", *TRAIN], "is not a folder"),
        (["--code=", "--", *TRAIN], "is not a folder"),
        (["--pip=-r requirements.txt", "--", *TRAIN], "NAME==VERSION"),
        (["--env=TOKEN", "--", *TRAIN], "has not exported TOKEN"),
        (["--env=MY TOKEN=s3cret", "--", *TRAIN], "NAME=VALUE"),
        (["--", *TRAIN, "--env=TOKEN=s3cret"], "goes before"),
        (["--", *TRAIN, "--config.stpes=3"], "Did you mean 'steps'"),
        (["--", *TRAIN, "--config.batch_size=1000"], "16 devices"),
        (["--", *TRAIN[:-1]], "--workdir"),
        (["--", "compare", *TRAIN[1:], "--seeds=1", "--methods=coaching,udda"], "Did you mean 'uda'"),
        (["--", "compare", *TRAIN[1:], "--seeds=1", "--methods=coaching,uda+batch_size=1000"], "16 devices"),
        (
            ["--", "compare", *TRAIN[1:], "--seeds=1", "--methods=coaching,best.json+steps=9"],
            "Put best.json in a bucket",
        ),
        (["--", "tune", *TRAIN[1:], "--trials=1", "--space=space.json"], "Put space.json in a bucket"),
        (["--", "train", "--config=absent.py", WORKDIR], "absent.py does not exist"),
        (["--", "train", "--from=/mount/run", "--config.stpes=3", WORKDIR], "Did you mean 'steps'"),
        (["--", "finetune", "/mount/run", "--config.student.optimizer=mine:sgd", WORKDIR], "could not import mine"),
        (["--", "report", "gs://b/run", "--output=gs://b/run.pdf"], "not .pdf"),
        (["--supervise", "--", *TRAIN[:-1], "--workdir=runs/a"], "deleted with the slice"),
        (["--max-hours=1", "--", *TRAIN[:-1], "--workdir=~/a"], "deleted with the slice"),
        (["--supervise", "--", "report", "gs://b/run"], "deleted with the slice"),
    ],
)
def test_a_mistake_costs_nothing_and_a_dry_run_shows_it(words, message, cloud):
    for flags in ([], ["--dry-run"]):
        result = run_here("launch", "up", *PLACE, *flags, *words)
        result.assert_refused(message)
        assert cloud.lines("calls") == [] and "s3cret" not in result.stderr


@pytest.mark.parametrize("action", ["check", "up"])
def test_a_dry_run_checks_a_config_file(action, cloud, tmp_path):
    file = tmp_path / "config.json"
    words = ["launch", action, *PLACE, "--dry-run", "--", "train", f"--config={file}", WORKDIR]
    for content, message in (('{"stpes": 3}', "Did you mean 'steps'"), ('{"batch_size": 1000}', "16 devices")):
        file.write_text(content)
        run_here(*words).assert_refused(message)
    file.write_text('{"batch_size": 32}')
    result = run_here(*words)
    assert result.status == 0 and ("config is sound" in result.stderr) == (action == "check")


@pytest.mark.parametrize("action", ["check", "up"])
@pytest.mark.parametrize("command", [["train", "--config.steps=90"], ["rounds", "--rounds=2"]])
def test_a_fork_is_checked_with_its_parents_config(action, command, copied, tmp_path):
    def launch(*words, parent=copied):
        workdir = [f"--workdir={tmp_path / 'fork'}"] * (action == "up")
        return run_here("launch", action, *PLACE, "--dry-run", "--", *command, f"--from={parent}", *workdir, *words)

    record = json.loads((copied / "config.json").read_text())
    (copied / "config.json").write_text(json.dumps(record | {"batch_size": 24, "unlabeled_batch_size": 32}))
    launch().assert_refused("batch_size=24", "16 devices")
    assert launch("--config.batch_size=32").status == 0 and not (tmp_path / "fork").exists()
    launch("--config.method.vat_radios=1").assert_refused("vat_radius")
    launch(parent=copied / "checkpoints").assert_refused("is not a run directory")


def dry_run(action, *words):
    result = run_here("launch", action, *PLACE, "--dry-run", *words)
    assert result.status == 0, result.stderr
    return [shlex.split(line) for line in result.stdout.splitlines()]


def test_a_dry_run_prints_the_commands_and_runs_none(cloud):
    commands = dry_run("up", "--spot", "--", "rounds", "--rounds=17", "--config=imagenet10", "--workdir=gs://b/run")
    assert [command[4] for command in commands] == ["create", "describe", "ssh", "scp", "ssh", "ssh"]
    assert {"--accelerator-type=v5litepod-16", "--runtime-version=v2-alpha-tpuv5-lite", "--spot"} < set(commands[0])
    assert cloud.lines("calls") == []


@pytest.mark.parametrize(("script", "data", "count"), [("table1.sh", [], 3), ("table2.sh", ["gs://b/in", NASTY], 7)])
def test_every_command_of_the_papers_tables_is_sound(script, data, count, tmp_path):
    (echo := tmp_path / "echo").write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    echo.chmod(0o755)
    words = [Path(__file__).parents[2] / "launch" / script, NASTY, *data]
    lines = subprocess.check_output(words, env=os.environ | {"COACHING": str(echo)}, text=True).splitlines()
    assert len(lines) == count
    for command in map(json.loads, lines):
        assert any(f"{NASTY}/" in word for word in command)
        assert dry_run("up", "--tpu=v5e-4", "--", *command)


def test_slices_are_numbered_by_cores_or_by_chips():
    found = [(s.chips, s.topology) for s in map(Slice.parse, ("v4-64", "v5p-8", "v5litepod-32", "v6e-256"))]
    assert found == [(32, "2x4x4"), (4, "2x2x1"), (32, "4x8"), (256, "16x16")]


@pytest.mark.slow
def test_the_wheel_installs_and_holds_the_presets(tmp_path):
    wheel = build_wheel(tmp_path)
    assert "coaching_jax/configs/imagenet10.py" in zipfile.ZipFile(wheel).namelist()
    options = ["--no-index", "--no-deps", "--no-compile", f"--target={tmp_path / 'site'}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True, capture_output=True)
    (metadata,) = tmp_path.glob("site/*.dist-info/METADATA")
    assert 'jax[tpu]; extra == "tpu"' in metadata.read_text()


def offline(*command, **environment):
    result = subprocess.run(["unshare", "-rn", *command], capture_output=True, text=True, env=os.environ | environment)
    return Result(result.returncode, result.stdout, result.stderr)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
def test_the_real_tpu_compiler_finds_no_all_to_all():
    small = ["--config.student.arch=cnn8", "--config.teacher.arch=cnn8", "--config.augment.ops=sample_pairing"]
    words = ["launch", "check", "--tpu=v5e-16", "--", "train", "--config=cifar10_mpl", *small]
    report = offline(sys.executable, "-m", "coaching_jax", *words).json()
    assert report["fits"] and 0 < report["memory_gib"] < 1 and report["gflops"] > 0
    assert report["collectives"]["all-reduce"] > 0
    assert report["collectives"]["all-to-all"] == report["collectives"]["all-gather"] == 0
