"""launch/slurm.sh under the real Slurm, with two tasks on this machine's CPU."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.running import overrides, rows, saved_steps, wait_for

STEPS = 500
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    if not shutil.which("slurmctld"):
        pytest.skip("Slurm is not installed.")
    (tmp_path / "slurm.conf").write_text(CONFIG.format(folder=tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with contextlib.ExitStack() as stack:
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        deadline = time.monotonic() + 30
        while output("sinfo", "--noheader", "--format=%T") != "idle":
            if time.monotonic() > deadline:
                pytest.skip(
                    "Slurm did not start: " + "".join(log.read_text()[-1000:] for log in tmp_path.glob("*.log"))
                )
            time.sleep(0.5)
        stack.callback(output, "scancel", "--user=root")
        yield


@pytest.mark.may_skip
def test_a_job_of_two_tasks_saves_when_it_is_requeued_and_resumes(slurm, tmp_path):
    run, log = tmp_path / "run", tmp_path / "job.txt"
    # The script as it is, but for its GPUs, which this machine lacks.
    script = (Path(__file__).parents[2] / "launch/slurm.sh").read_text().replace("#SBATCH --gpus-per-node=8\n", "")
    (tmp_path / "job.sh").write_text(script)
    words = ["train", "--config=digits:supervised", *overrides(steps=STEPS, log_every=10), f"--workdir={run}"]
    options = ["--parsable", "--ntasks-per-node=2", "--cpus-per-task=1", f"--output={log}"]
    job = subprocess.check_output(["sbatch", *options, tmp_path / "job.sh", *words], text=True).strip()
    wait_for(lambda: (run / "metrics.jsonl").exists() and rows(run))
    subprocess.run(["scontrol", "requeue", job], check=True)
    wait_for(lambda: output("squeue", "--noheader", "--format=%T") == "PENDING")
    (step,) = saved_steps(run)
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)  # it would wait two minutes
    wait_for(lambda: not output("squeue", "--noheader"))

    assert 0 < step < STEPS and f"Resuming from step {step}." in log.read_text()
    assert "Devices: 2 x cpu" in log.read_text()
    assert json.loads((run / "results.json").read_text())["step"] == STEPS
    assert "ExitCode=0:0" in output("scontrol", "show", "job", job)
