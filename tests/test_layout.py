"""Imports go down the layers only, and TensorFlow stays where it is used."""

import ast
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

import coaching_jax

PACKAGE = Path(coaching_jax.__file__).parent
LAYERS = [
    ("__init__", "__main__"),
    ("cli", "api", "sklearn", "extend"),
    ("apps",),
    ("launch",),
    ("experiment",),
    ("configs",),
    ("training",),
    ("inference",),
    ("data",),
    ("methods", "augment"),
    ("core",),
    ("models",),
    ("support",),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports():
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (
                    (file.relative_to(PACKAGE).with_suffix(""), (prefix + name.name).split(".")) for name in node.names
                )


def test_imports_go_down_only():
    ours = [(file.parts[0], module[1]) for file, module in imports() if module[0] == "coaching_jax" and module[1:]]
    assert len(ours) > 100
    assert [(a, b) for a, b in ours if a != b and DEPTH[a] >= DEPTH[b]] == []


def test_only_the_public_surface_imports_the_apps():
    importers = {file.parts[0] for file, module in imports() if module[:2] == ["coaching_jax", "apps"]}
    assert importers == {"apps", "cli", "api", "sklearn"}


def test_only_one_package_imports_tensorflow():
    assert {file.parent.as_posix() for file, module in imports() if module[0] == "tensorflow"} == {"data/tf"}


@pytest.mark.slow
def test_the_command_line_imports_tensorflow_in_silence():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    program = (
        "from coaching_jax.support import process; process.configure_command_line(); import jax, coaching_jax.data.tf"
    )
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_data_in_memory_trains_without_tensorflow_or_tensorboard(tmp_path):
    program = (
        "import sys; sys.modules.update(tensorflow=None, tensorboard=None, tensorflow_datasets=None)\n"
        "from coaching_jax.cli.main import main\n"
        "assert 'jax' not in sys.modules\n"
        "sys.exit(main())"
    )
    words = ["train", "--config=digits:supervised", "--config.steps=2", f"--workdir={tmp_path}"]
    result = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(result.stderr.splitlines()) == 4  # the data, and the last step: no library has a word in it
    assert (tmp_path / "results.json").exists() and not list(tmp_path.glob("events.*"))


_AS_A_GUEST = """
import ctypes, logging, os, sys

def settings():
    loggers = [logging.getLogger(name) for name in ("", "coaching_jax", "absl")]
    return [(logger.level, logger.propagate, list(logger.handlers), list(logger.filters)) for logger in loggers]

import absl.logging, jax  # each sets things for itself
before = settings(), os.environ.get("TF_CPP_MIN_LOG_LEVEL")
sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and "mallopt" in details and os._exit(9))
import coaching_jax, coaching_jax.sklearn

config = coaching_jax.get_config("digits:supervised")
config.steps = 2
coaching_jax.train(config, sys.argv[1])
coaching_jax.load(sys.argv[1])
assert (settings(), os.environ.get("TF_CPP_MIN_LOG_LEVEL")) == before
"""


@pytest.mark.slow
def test_the_library_leaves_the_log_and_the_allocator_alone(tmp_path):
    result = subprocess.run([sys.executable, "-c", _AS_A_GUEST, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


_STEPS_WITH_A_HIDDEN_LAYER = """
import resource, sys
from coaching_jax.support import process
process.configure_command_line()
import jax, jax.numpy as jnp
from coaching_jax.experiment import preparing
preparing.prepare_process()

step = jax.jit(lambda x: x @ jnp.tanh(x.T @ x))
x = jnp.ones((8, int(sys.argv[1])))
for _ in range(int(sys.argv[2])):
    step(x).block_until_ready()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(usage.ru_minflt * resource.getpagesize(), usage.ru_maxrss * 1024)
"""
_LIBC, _LIBC_VERSION = platform.libc_ver()
with_new_glibc = pytest.mark.skipif(_LIBC != "glibc" or Version(_LIBC_VERSION) < Version("2.36"), reason="glibc 2.36")


def bytes_faulted_and_at_peak(width, steps):
    command = [sys.executable, "-c", _STEPS_WITH_A_HIDDEN_LAYER, str(width), str(steps)]
    return np.loadtxt(subprocess.check_output(command, text=True).splitlines()).T


@pytest.mark.slow
@with_new_glibc
def test_on_the_command_line_steps_reuse_their_activations_memory():
    faulted, _ = bytes_faulted_and_at_peak(width=5000, steps=24)
    assert np.median(np.diff(faulted)) < 0.1 * 4 * 5000**2


@pytest.mark.slow
@with_new_glibc
def test_large_activations_do_not_pile_up():
    _, peak = bytes_faulted_and_at_peak(width=8500, steps=8)
    assert peak[-1] - peak[0] < 1.5 * 4 * 8500**2


def test_the_presets_and_a_mistyped_path_are_answered_without_jax(tmp_path):
    commands = [
        ["config"],
        ["fit", "--labeled=no", "--workdir=new"],
        ["train", "--config=digit", "--workdir=new"],
        ["train", "--config=no.py", "--workdir=new"],
        ["train", "--config=digits", "--config.data.path=no", "--workdir=new"],
        ["evaluate", "no@5:teacher"],
        ["train", "--from=no@best", "--workdir=new"],
        ["predict", ".", "no"],
        ["report", ".", "no"],
        ["data", "check", "no"],
    ]
    program = "import sys; sys.modules['jax'] = None; from coaching_jax.cli.main import main\n"
    program += f"assert [main(words) for words in {commands}] == [0] + [2] * {len(commands) - 1}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "cifar10_fast" in result.stdout and result.stderr.count("does not exist") == 8
