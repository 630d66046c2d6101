"""Every command that takes a MODEL or writes a file does so in a bucket."""

import json
import os
import subprocess
import sys

import pytest

from tests.making import write_classes
from tests.running import QUICK
from tests.systems.bucket import serving

_RUN_ALL = "import json, sys; from coaching_jax.cli.main import main; sys.exit(any(map(main, json.loads(sys.argv[1]))))"
_LIST = "import gcsfs; print(*gcsfs.GCSFileSystem().find('bucket'), sep='\\n')"
_SPOIL_AND_READ = """
import sys, gcsfs, numpy as np
from coaching_jax.data.roles import open_pool

shards = open_pool("gs://bucket/shards")  # indexed while they are whole
bucket, path = gcsfs.GCSFileSystem(), "bucket/shards/train-00001-of-00002"
if sys.argv[1] == "missing":
    bucket.rm_file(path)
if sys.argv[1] == "cut":
    bucket.pipe_file(path, bucket.cat_file(path)[:900])
try:
    print(len(shards.read(np.arange(len(shards)))), "images")
except (ValueError, OSError) as error:
    print(type(error).__name__, error)
"""


@pytest.fixture
def bucket():
    with serving("127.0.0.1") as bucket:
        yield bucket


@pytest.fixture
def python(bucket, tmp_path):
    def run(*words):
        environment = os.environ | bucket.environment
        del environment["JAX_COMPILATION_CACHE_DIR"], environment["JAX_COMPILATION_CACHE_MAX_SIZE"]
        command = [sys.executable, "-c", *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    ("fault", "words"),
    [("missing", "FileNotFoundError"), ("cut", "has been cut"), ("forbidden", "PermissionError")],
)
def test_a_shard_that_fails_during_a_run_is_named(fault, words, python, bucket, tmp_path):
    images = str(write_classes(tmp_path / "images", 4))
    python(_RUN_ALL, json.dumps([["data", "shard", images, "--shards=2", "--output=gs://bucket/shards"]]))
    assert python(_SPOIL_AND_READ, "none").stdout == "12 images\n"
    bucket.forbidden = "train-00001" if fault == "forbidden" else ""
    result = python(_SPOIL_AND_READ, fault)
    assert words in result.stdout and "gs://bucket/shards/train-00001-of-00002" in result.stdout, result.stderr


def test_runs_fits_exports_and_reports(python, backbone, tmp_path):
    images = str(write_classes(tmp_path / "images", 3))
    small = [f"--config.student.init=hf:{backbone}", "--config.data.image_size=28"]
    commands = [
        ["train", *QUICK, "--workdir=gs://bucket/run"],
        ["finetune", "gs://bucket/run", "--config.finetune.steps=2", "--workdir=gs://bucket/tuned"],
        ["evaluate", "gs://bucket/tuned"],
        ["fit", f"--labeled={images}", *small, "--workdir=gs://bucket/fit"],
        ["export", "gs://bucket/fit", "--format=safetensors", "--output=gs://bucket/model.safetensors"],
        ["export", "gs://bucket/model.safetensors", "--format=onnx", "--output=gs://bucket/model.onnx"],
        ["export", "gs://bucket/run", "--format=savedmodel", "--output=gs://bucket/saved"],
        ["predict", "gs://bucket/model.safetensors", images],
        ["report", "gs://bucket/run", "gs://bucket/fit", "--output=gs://bucket/report.html"],
        ["benchmark", "--config=digits:supervised", "--output=gs://bucket/speed.json"],
    ]
    result = python(_RUN_ALL, json.dumps(commands))
    assert result.returncode == 0, result.stderr
    assert f"{images}/red/000.jpg,red," in result.stdout
    names = python(_LIST).stdout.splitlines()
    expected = ("model.onnx", "saved/saved_model.pb", "report.html", "speed.json", "fit/predictions.csv")
    assert {f"bucket/{name}" for name in expected} <= set(names)
    assert any(name.startswith("bucket/run/compiled/jit_steps") for name in names)
    assert not (tmp_path / "gs:").exists()  # as a local folder
    assert "exists already" in python(_RUN_ALL, json.dumps(commands[5:6])).stderr
