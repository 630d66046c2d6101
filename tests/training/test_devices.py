"""The number of devices and of processes changes nothing."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.making import write_data_set
from tests.running import (
    assert_same_bits,
    finish,
    overrides,
    rows,
    run_all_apart,
    run_apart,
    run_here,
    saved_steps,
    start,
    stored,
    wait_for,
)

pytestmark = pytest.mark.slow

EIGHT = {"JAX_NUM_CPU_DEVICES": "8"}


def assert_close(first, second):
    first, second = stored(first), stored(second)
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-4, rtol=0, err_msg=name)


def from_step(step, workdir, copy):
    shutil.copytree(workdir, copy)
    for later in (saved for saved in saved_steps(copy) if saved > step):
        shutil.rmtree(copy / f"checkpoints/{later}")
    return copy


def test_one_device_and_eight_agree_and_resume_each_other(tmp_path):
    """The paper's CIFAR-10 step: sampled labels, BatchNorm, dropout and all of RandomAugment."""
    command = ["train", "--config=cifar10", *overrides(steps=20, checkpoint_every=10, batch_size=16, dtype="float32")]
    command += overrides(data__name="digits", data__image_size=8, data__num_labeled=100, data__num_validation=100)
    command += overrides(
        student__arch="cnn4", teacher__arch="cnn4", student__lr=0.03, teacher__lr=0.03, augment__crop=1
    )
    one = tmp_path / "one"
    run_here(*command, f"--workdir={one}").json()

    # Under fsdp, each device holds a part of each kernel.
    on_eight = {"eight": [], "fsdp": ["--config.sharding=fsdp"]}
    on_eight |= {f"to_{name}": flags for name, flags in on_eight.items()}
    for name in ("to_eight", "to_fsdp"):
        from_step(10, one, tmp_path / name)
    log = run_all_apart(
        [[*command, *flags, f"--workdir={tmp_path / name}"] for name, flags in on_eight.items()], **EIGHT
    )
    assert log.count("Devices: 8 x cpu") == 4 and log.count("Resuming from step 10") == 2

    for name in ("eight", "fsdp"):
        copy = from_step(10, tmp_path / name, tmp_path / f"from_{name}")
        assert "Resuming from step 10" in run_here(*command, f"--workdir={copy}").stderr
    for name in (*on_eight, "from_eight", "from_fsdp"):
        assert saved_steps(tmp_path / name) == [10, 20]
        assert_close(one, tmp_path / name)


_SHARE_ON_A_DEVICE = """
import jax
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.experiment.benchmark.made_up import made_up_source
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.trainer import Trainer
from coaching_jax.training.mesh import make_mesh
from tests.making import take_all

settings = load_settings("digits", {"sharding": "fsdp", "steps": 2, "augment.ops": "none", "data.num_classes": 10})
source = made_up_source(settings.data)
builder = StateBuilder(settings, source.summary, make_mesh())
state = builder.first_state(builder.first_weights(source.sample(), {}))
arrays = jax.tree.leaves(take_all(Trainer(settings, source, builder.mesh, state), state).learners)
held = [sum(array.addressable_shards[device].data.nbytes for array in arrays) for device in range(8)]
print(max(held) / sum(array.nbytes for array in arrays))
"""


def test_fsdp_holds_under_a_quarter_of_the_weights_and_the_optimizers_state_on_each_of_eight_devices():
    share = subprocess.check_output([sys.executable, "-c", _SHARE_ON_A_DEVICE], env=os.environ | EIGHT)
    assert 1 / 8 <= float(share) < 1 / 4


def test_a_batch_that_the_devices_cannot_split_is_refused(tmp_path):
    result = run_apart("train", "--config=digits", "--config.batch_size=30", f"--workdir={tmp_path}", **EIGHT)
    result.assert_refused("batch_size=30", "8 devices", "Try 32")


def job_of_two():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"COACHING_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "COACHING_NUM_PROCESSES": "2"}


def test_two_processes_match_one_save_together_and_resume_on_one(tmp_path):
    run_here("data", "shard", write_data_set(tmp_path / "data"), f"--output={tmp_path / 'shards'}", "--shards=4").json()
    command = ["train", "--config=imagenet10", *overrides(steps=80, batch_size=8, log_every=1, eval_every=10)]
    command += overrides(
        data__path=tmp_path / "shards", data__image_size=8, data__num_labeled="50%", augment__ops="none"
    )
    command += overrides(student__arch="cnn2", teacher__arch="mlp8", student__lr=0.002, teacher__lr=0.002)
    shared, alone = tmp_path / "shared", tmp_path / "alone"
    job = job_of_two()
    processes = [
        start(
            *command,
            "--config.sharding=fsdp",
            f"--workdir={shared}",
            **job,
            COACHING_PROCESS_ID=number,
            JAX_NUM_CPU_DEVICES="2",
        )
        for number in "01"
    ]
    try:
        wait_for(
            lambda: (shared / "metrics.jsonl").exists() and (shared / "metrics.jsonl").read_text().count("\n") >= 10,
            *processes,
        )
        processes[1].send_signal(signal.SIGTERM)
        first, second = map(finish, processes)
    finally:
        for process in processes:
            process.kill()
    (step,) = saved_steps(shared)
    for result in (first, second):
        assert result.status == 128 + signal.SIGTERM and f"saved at step {step}." in result.stderr
    assert "Devices: 4 x cpu" in first.stderr and "Devices" not in second.stderr
    assert len(list(shared.glob("events.*"))) == 1

    assert f"Resuming from step {step}" in run_here(*command, f"--workdir={shared}").stderr
    run_here(*command, f"--workdir={alone}").json()
    assert [row["step"] for row in rows(shared)] == list(range(1, 81))
    for ours, theirs in zip(rows(shared)[: step + 10], rows(alone), strict=False):
        for name in theirs.keys() & {"student_loss", "teacher_loss", "validation_loss"}:
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4), (name, ours["step"])


# Runs commands on one host. After each, it prints the bytes that the host has moved in checkpoints and in gathers.
_MEASURED_HOST = """
import json, os, signal, sys
import orbax.checkpoint as ocp
import tensorstore
from jax.experimental import multihost_utils
from coaching_jax.cli.main import main

def allgather(array, tiled=False, allgather=multihost_utils.process_allgather):
    gathered.append(array.nbytes)
    return allgather(array, tiled)

def finalize(handler, directory, finalize=ocp.PyTreeCheckpointHandler.finalize):
    if "killed/checkpoints/4" in str(directory) and os.environ["KILLS"]:  # the shards are written, and not committed
        os.kill(os.getpid(), signal.SIGKILL)
    finalize(handler, directory)

def moved(way):
    (metric,) = tensorstore.experimental_collect_matching_metrics(f"/tensorstore/kvstore/file/bytes_{way}", True)
    return sum(value["value"] for value in metric["values"])

multihost_utils.process_allgather = allgather
ocp.PyTreeCheckpointHandler.finalize = finalize
for words in json.loads(sys.argv[1]):
    gathered, before = [], {way: moved(way) for way in ("read", "written")}
    assert main(words) == 0
    counts = {way: moved(way) - before[way] for way in before} | {"gathered": sum(gathered)}
    print("moved", json.dumps(counts), flush=True)
"""


def on_two_hosts(commands, kills=""):
    """Returns each host's result, and what it moved in each command."""
    program = [sys.executable, "-c", _MEASURED_HOST, json.dumps(commands)]
    job = os.environ | job_of_two() | {"KILLS": kills}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen(program, env=job | {"COACHING_PROCESS_ID": number}, **pipes) for number in "01"]
    try:
        first = finish(hosts[0])
        if first.status:
            hosts[1].kill()
        results = [first, finish(hosts[1])]
    finally:
        hosts[1].kill()
    lines = [[line for line in result.stdout.splitlines() if line.startswith("moved ")] for result in results]
    return results, [[json.loads(line.removeprefix("moved ")) for line in of_host] for of_host in lines]


def test_under_fsdp_each_of_two_hosts_saves_and_restores_its_own_half_and_a_kill_loses_only_one_save(tmp_path):
    small = overrides(steps=4, checkpoint_every=2, sharding="fsdp", augment__ops="none")
    whole, killed, damaged, fork = (tmp_path / name for name in ("whole", "killed", "damaged", "fork"))

    def train(workdir):
        return ["train", "--config=digits", *small, *overrides(student__arch="mlp1024"), f"--workdir={workdir}"]

    (first, _), moved = on_two_hosts([train(whole), train(killed)], kills="yes")
    assert first.status == -signal.SIGKILL, first.stderr
    assert saved_steps(killed) == [2] and list(killed.glob("checkpoints/4*"))
    size = sum(array.nbytes for array in stored(whole).values())
    for (of_whole,) in moved:
        assert 0.3 * size < of_whole["written"] / 2 < 0.6 * size and of_whole["gathered"] < 0.02 * size

    (shard,) = shutil.copytree(whole, damaged).glob("checkpoints/4/default/state.student.params.head.kernel/1.0")
    shard.write_bytes(shard.read_bytes()[:100])  # only the second host reads it
    results, moved = on_two_hosts([train(killed), ["train", f"--from={whole}@2", f"--workdir={fork}"], train(damaged)])
    assert [result.status for result in results] == [0, 0], results
    assert results[0].stderr.count("Resuming from step 2") == 3 and "another host" in results[0].stderr
    for resumed, forked, _ in moved:
        for of_command in (resumed, forked):
            assert 0.3 * size < of_command["read"] < 0.6 * size and of_command["gathered"] < 0.02 * size
    for run in (killed, damaged, fork):
        assert_same_bits(whole, run)
