"""Imports go down the layers only, and TensorFlow stays where it is used."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import coaching_jax

PACKAGE = Path(coaching_jax.__file__).parent
LAYERS = [
    ("__init__", "__main__"),
    ("cli", "api"),
    ("workflows",),
    ("launch",),
    ("experiment",),
    ("assembly",),
    ("configuration",),
    ("request",),
    ("configs",),
    ("settings",),
    ("training",),
    ("data",),
    ("methods", "augment"),
    ("feedback",),
    ("learner",),
    ("models", "optimizers", "losses", "batch"),
    ("schema", "json_files", "search_space"),
    ("errors", "paths", "progress"),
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


def test_only_one_package_imports_tensorflow():
    assert {file.parent.as_posix() for file, module in imports() if module[0] == "tensorflow"} == {"data/tf"}


def test_tensorflow_is_imported_in_silence():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, "-c", "import jax, coaching_jax.data.tf"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")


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
    assert len(result.stderr.splitlines()) == 2  # the data, and the last step: no library has a word in it
    assert (tmp_path / "results.json").exists() and not list(tmp_path.glob("events.*"))
