"""Every benchmark runs, at toy size."""

import json
import os
import subprocess
import sys

import pytest

from tests.making import write_data_set


@pytest.mark.slow
def test_the_script_for_a_gpu_runs_every_part_without_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('This machine has no TensorFlow.')")
    output = tmp_path / "figures"
    data = write_data_set(tmp_path / "data")
    command = [sys.executable, "-m", "benchmarks.speed.gpu", f"--data={data}", f"--output={output}", "--toy"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stdout + result.stderr
    parts = {file.stem: json.loads(file.read_text()) for file in output.glob("*.json")}
    assert parts["benchmark"]["steps_per_second"] > 0
    assert parts["speed"]["rows"][0]["arm"] == "supervised"
    assert {"warp_by_gather", "warp_in_two_passes"} <= parts["augmentation"]["microseconds_per_image"].keys()
    assert parts["accuracy"]["test"]["examples"] == 9
    assert [part["status"] for part in parts["summary"].values()] == ["done"] * 4
