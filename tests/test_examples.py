"""Each example runs as a user would run it: from a copy, in another folder."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import run_here

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


def accuracy(printed):
    return float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1])


@pytest.mark.parametrize("name", ["method", "variation", "arrays", "embeddings"])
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
