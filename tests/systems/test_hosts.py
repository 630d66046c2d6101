"""Two hosts, each in a network namespace of its own, train rounds in a busy bucket and are killed at random moments."""

import contextlib
import json
import os
import random
import subprocess
import sys

import pytest

from tests.making import write_data_set
from tests.running import finish, overrides, run_apart, wait_for
from tests.systems.bucket import free_port, serving

BRIDGE = "10.7.0.1"  # tests/systems/run makes it
ADDRESSES = ("10.7.0.2", "10.7.0.3")
KILLS = 10
ROUNDS = [
    *("rounds", "--config=imagenet10", "--rounds=2"),
    *overrides(steps=12, batch_size=4, log_every=2, eval_every=12, checkpoint_every=4, keep_checkpoints=2),
    *overrides(data__path="gs://bucket/shards", data__image_size=8, data__num_labeled="50%", augment__ops="none"),
    *overrides(student__arch="mlp8", teacher__arch="mlp8", student__lr=0.002, teacher__lr=0.002),
]
_ENDING = """
import json, sys
from coaching_jax.support import trees
from coaching_jax.training import checkpoints
from coaching_jax.training.log_files import read_rows
from coaching_jax.training.run_directory import RunDirectory

for number in (1, 2):
    run = RunDirectory.at(f"{sys.argv[1]}/round_{number}")
    state = trees.checksum(trees.by_name(checkpoints.read_newest(run.checkpoints).tree))
    losses = [(row["step"], row.get("student_loss")) for row in read_rows(run.metrics)]
    print(json.dumps([state.tolist(), json.loads(run.results.read_text()), losses]))
"""


def shell(command):
    subprocess.run(command, shell=True, check=True)


@contextlib.contextmanager
def host(number, folder):
    """Gives the words that run a command on it. As on Debian, the first knows its own name as 127.0.1.1."""
    names = folder / f"hosts{number}"
    names.write_text(f"127.0.0.1 localhost\n{ADDRESSES[0] if number else '127.0.1.1'} first\n")
    # A CPU's collectives connect to the machine's own name, so that is its address.
    setup = f"hostname {ADDRESSES[number]} && mount --bind {names} /etc/hosts && touch {names}.ready && exec sleep 1d"
    with subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sh", "-c", setup]) as holder:
        try:
            wait_for((folder / f"hosts{number}.ready").exists, holder)
            enter = f"nsenter --target {holder.pid} --net --uts --mount"
            shell(f"ip link add out{number} type veth peer name wire netns {holder.pid}")
            shell(f"ip link set out{number} master switch up")
            for step in ("link set lo up", f"address add {ADDRESSES[number]}/24 dev wire", "link set wire up"):
                shell(f"{enter} ip {step}")
            yield enter.split()
        finally:
            holder.kill()


class Pod:
    def __init__(self, hosts, bucket, folder):
        self.hosts, self.bucket, self.folder = hosts, bucket, folder
        self.environment = os.environ | bucket.environment

    def start(self, workdir):
        """Returns once the hosts have found each other."""
        job = {"COACHING_COORDINATOR": f"first:{free_port()}", "COACHING_NUM_PROCESSES": "2"}
        processes = [
            subprocess.Popen(
                [*enter, sys.executable, "-m", "coaching_jax", *ROUNDS, f"--workdir={workdir}"],
                env=self.environment
                | job
                | {"COACHING_PROCESS_ID": str(number), "XDG_CACHE_HOME": f"{self.folder}/cache{number}"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for number, enter in enumerate(self.hosts)
        ]
        next((line for line in processes[0].stderr if line.startswith("Round 1")), None)
        return processes

    def complete(self, workdir):
        """Gives the number of requests to the bucket, from the start of the first round."""
        processes = self.start(workdir)
        before = self.bucket.requests
        for result in list(map(finish, processes)):
            assert result.status == 0, result.stderr
        return self.bucket.requests - before

    def ending(self, workdir):
        """Of each round: the checksum of its last checkpoint, its results and its log."""
        lines = subprocess.check_output([sys.executable, "-c", _ENDING, workdir], env=self.environment).splitlines()
        return list(map(json.loads, lines))


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    with host(0, folder) as first, host(1, folder) as second, serving(BRIDGE) as bucket:
        words = ["data", "shard", write_data_set(folder / "data"), "--output=gs://bucket/shards", "--shards=4"]
        run_apart(*words, **bucket.environment).json()
        yield Pod([first, second], bucket, folder)


@pytest.fixture(scope="module")
def unbroken(pod):
    """Its ending and its number of requests. From then on, the bucket refuses some."""
    requests = pod.complete("gs://bucket/unbroken")
    ending = pod.ending("gs://bucket/unbroken")
    pod.bucket.refused_share = 0.003
    return ending, requests


@pytest.mark.parametrize("number", range(KILLS))
def test_killed_rounds_end_as_the_unbroken_ones(number, pod, unbroken):
    ending, requests = unbroken
    workdir = f"gs://bucket/killed{number}"
    processes = pod.start(workdir)
    share = 0.6 if number == 0 else random.Random(number).uniform(0.05, 0.9)
    moment = pod.bucket.requests + share * requests  # not by the clock, since the machine's load may change
    wait_for(lambda: pod.bucket.requests >= moment, *processes)
    for process in processes[1:] if number == 0 else processes:  # the host that is left must stop by itself
        process.kill()
    assert all(finish(process).status for process in processes)
    pod.complete(workdir)
    assert pod.ending(workdir) == ending
    assert number < KILLS - 1 or pod.bucket.refusals.keys() == {429, 503}
