"""Each example runs as a user would run it: from a copy, in another folder."""

import os
import re
import runpy
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import rows, run_here

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


def accuracy(printed):
    return float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1])


@pytest.mark.parametrize("name", ["method", "variation", "recipe", "nnx_network", "arrays", "embeddings"])
def test_an_example_learns(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(shutil.copy(EXAMPLES / f"{name}.py", tmp_path), run_name="__main__")
    assert accuracy(capsys.readouterr().out) > 75


def test_a_scripts_network_is_found_again_by_another_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "network.py", tmp_path)
    result = subprocess.run([sys.executable, "network.py"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    top1 = run_here("evaluate", "runs/network", "--trust-code").json()["top1"]
    assert 100 * top1 == pytest.approx(accuracy(result.stdout)) and top1 > 0.75


_OFFLINE = """
import os, runpy, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo", "socket.sendto") and os._exit(9))
runpy.run_path("tracker.py", run_name="__main__")
assert sys.modules["mlflow.telemetry"].get_telemetry_client() is None
"""


def test_the_tracker_gets_the_metrics_and_stays_off_the_network(tmp_path):
    shutil.copy(EXAMPLES / "tracker.py", tmp_path)
    # MLflow is silent where it sees pytest or CI, so this is a user's environment.
    kept = ("PATH", "PYTHON", "JAX_", "XLA_", "XDG_", "TPU_")
    environment = {name: value for name, value in os.environ.items() if name.startswith(kept)} | {"HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", _OFFLINE], cwd=tmp_path, env=environment, text=True)
    assert accuracy(printed) > 75
    store = sqlite3.connect(tmp_path / "mlflow.db")
    losses = store.execute("SELECT step, value FROM metrics WHERE key = 'student_loss' ORDER BY step").fetchall()
    assert losses == [(row["step"], row["student_loss"]) for row in rows(tmp_path / "runs/tracker")]
    assert store.execute("SELECT status FROM runs").fetchall() == [("FINISHED",)]
