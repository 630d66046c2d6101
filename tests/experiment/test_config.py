"""Presets, overrides, config files, and the mistakes that people make with them."""

import collections
import json
import re
from pathlib import Path

import pytest
from flax.traverse_util import flatten_dict

import coaching_jax
from coaching_jax.configs import PRESETS
from coaching_jax.methods import METHODS
from coaching_jax.training.settings import Settings
from tests.running import run_apart, run_here, snapshot

# The paper's Tables 4, 5 and 6, for CIFAR-10, SVHN and ImageNet.
TABLE_4 = {
    "student.weight_decay": (0.0005, 0.001, 0.0002),
    "student.label_smoothing": (0, 0, 0.1),
    "student.bn_decay": (0.99, 0.99, 0.99),
    "student.lr": (0.4, 0.05, 1.28),
    "steps": (50_000, 50_000, 40_000),
    "student.warmup_steps": (2500, 0, 2000),
    "batch_size": (1024, 128, 2048),
    "student.dropout": (0.4, 0.5, 0.2),
}
TABLE_5 = {
    "student.weight_decay": (0.0005, 0.0005, 0.0002),
    "student.label_smoothing": (0, 0, 0.1),
    "student.bn_decay": (0.99, 0.99, 0.99),
    "student.lr": (0.3, 0.4, 1.28),
    "steps": (1_000_000, 1_000_000, 500_000),
    "student.warmup_steps": (5000, 5000, 5000),
    "batch_size": (128, 128, 2048),
    "student.dropout": (0.5, 0.6, 0.25),
    "method.uda_weight": (2.5, 1, 20),
    "method.uda_temperature": (0.7, 0.8, 0.7),
}
COMMON = {
    "weight_decay": (0.0005, 0.0005, 0.0002),
    "label_smoothing": (0.1, 0.1, 0.1),
    "bn_decay": (0.99, 0.99, 0.99),
    "warmup_steps": (2000, 2000, 1000),
}
TABLE_6 = {
    **{f"{role}.{key}": values for key, values in COMMON.items() for role in ("student", "teacher")},
    "steps": (1_000_000, 1_000_000, 500_000),
    "batch_size": (128, 128, 2048),
    "student.lr": (0.3, 0.15, 0.8),
    "student.dropout": (0.35, 0.45, 0.1),
    "teacher.lr": (0.125, 0.05, 0.5),
    "teacher.dropout": (0.5, 0.65, 0.1),
    "method.uda_weight": (1.0, 2.5, 16.0),
    "method.uda_temperature": (0.8, 1.25, 0.75),
    "method.feedback": ("cosine",) * 3,
    "method.labels": ("sample",) * 3,
    "teacher.ema_decay": (0, 0, 0),
}
PSEUDO_LABEL = TABLE_4 | {key.replace("student", "teacher"): values for key, values in TABLE_4.items()}
TABLES = {
    "supervised": TABLE_4,
    "pseudo_label": PSEUDO_LABEL | {"method.threshold": (0.95, 0.975, 0.7)},
    "uda": TABLE_5,
    "coaching": TABLE_6,
}
EVERY_METHOD = {
    "student.arch": ("wrn28_2", "wrn28_2", "resnet50"),
    "student.ema_decay": (0.99, 0.99, 0.99),
    "data.num_labeled": (4000, 1000, "10%"),
    "data.num_validation": (5000, 5000, "2%"),
    "data.split": ("ordered",) * 3,
    "augment.ops": ("all", "svhn", "all"),
    "augment.cutout": (16, 16, 0),  # a departure from the paper
    "unlabeled_batch_size": (0, 0, 0),
}


def printed(*words):
    return flatten_dict(run_here("config", *words).json(), sep=".")


@pytest.mark.parametrize("method", TABLES)
def test_the_papers_presets_are_its_tables(method):
    configs = [printed(f"{preset}:{method}") for preset in ("cifar10", "svhn", "imagenet10")]
    expected = TABLES[method] | EVERY_METHOD
    assert {key: tuple(config[key] for config in configs) for key in expected} == expected


def test_config_lists_every_preset_and_each_prints_without_none():
    listed = {line.split()[0]: line.split()[1:] for line in run_here("config").stdout.splitlines()}
    files = {file.stem for file in (Path(__file__).parents[2] / "configs").glob("*.py")}
    assert listed.keys() == set(PRESETS) == files - {"__init__", "default", "published"}
    for preset, methods in listed.items():
        for method in methods:
            config = printed(f"{preset}:{method}")
            assert config["method.name"] == method and None not in config.values()


def test_overrides_are_read_as_people_type_them():
    config = printed(
        "--config.steps=1e6",
        "digits",
        "--config.remat",
        "True",
        "--config.data.num_labeled=all",
        "--config.student.lr=1",
    )
    assert [config[key] for key in ("steps", "remat", "data.num_labeled", "student.lr")] == [10**6, True, "all", 1.0]
    assert printed("digits", "--config.method.name=uda") == printed("digits:uda")


def test_config_files(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import coaching_jax\n"
        "def get_config(method='coaching'):\n"
        "    config = coaching_jax.get_config(f'svhn:{method}')\n"
        "    config.steps = 7\n"
        "    return config\n"
    )
    assert printed(f"{tmp_path}/mine.py:uda") == printed("svhn:uda", "--config.steps=7")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):  # the last is how PowerShell redirects
        (tmp_path / "mine.json").write_text(run_here("config", tmp_path / "mine.py").stdout, encoding=encoding)
        assert printed(tmp_path / "mine.json") == printed("svhn", "--config.steps=7")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--config=digit"], "Did you mean 'digits'"),
        (["--config=digits:supervized"], "Did you mean 'supervised'"),
        (["--config=cifar10_mpl:uda"], "no settings for uda"),
        (["--config=missing.py"], "missing.py does not exist"),
        (["--config.studnet.lr=1"], "Did you mean 'student.lr'"),
        (["--config.student=1"], "Unknown config key 'student'"),
        (["--config.method.feedback=cosin"], "Did you mean 'cosine'"),
        (["--config.student.arch=resnet5"], "Did you mean 'resnet50'"),
        (["--config.teacher.arch=wrn27_2"], "6n + 4"),
        (["--config.augment.ops=rotate,invrt"], "Did you mean 'invert'"),
        (["--config.steps=1.5"], "steps must be a whole number"),
        (["--config.steps=0"], "steps must be a whole number from 1"),
        (["--config.steps"], "needs a value"),
        (["--config.student.lr=nan"], "student.lr must be"),
        (["--config.student.dropout=1"], "student.dropout must be"),
        (["--config.data.num_labeled=some"], "or 'all'"),
        (["--config.data.num_labeled=5000"], "more images than the 1,297"),
        (["--config.data.num_labeled=5"], "leave out 5 of its 10 classes"),
        (["--config.data.path=/no/such/folder"], "/no/such/folder does not exist"),
        (["--config.teacher.init=/no/such/run"], "/no/such/run is not a run directory"),
        (["--config.data.eval_size=12"], "eval_size=12"),
        (["--config.augment.crop=inception"], "cannot be streamed"),
        (["--config.method.feedback=cosine", "--config.method.labels=soft"], "no gradient"),
        (["--config.method.feedback=exact", "--config.method.labels=argmax"], "method.labels=soft"),
        (["--config.method.feedback=taylor", "--config.method.gradient_decay=0.9"], "reads no labeled gradient"),
        (["--config.method.consistency=vat", "--config.method.alignment=true"], "part of UDA's loss"),
        (["--config.teacher.dropblock=0.1"], "needs a ResNet"),
        (["--config.method.feedback=dot", "--config.student.optimizer=muon"], "linear in the gradient"),
        (["--config.method.follow_decay=0.9", "--config.teacher.arch=mlp8"], "must be student.arch"),
        (["--config.start_from_teacher=true", "--config.teacher.arch=mlp8"], "must be teacher.arch"),
        (["--config.start_from_teacher=true", "--config.student.init=run"], "one start"),
        (["--config=digits:uda", "--config.start_from_teacher=true"], "uda has none"),
        (["--steps=3"], "unrecognized arguments"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message, tmp_path):
    run_here("train", "--config=digits", *words, f"--workdir={tmp_path}").assert_refused(message)
    assert snapshot(tmp_path) == {}


def test_a_mistake_ends_the_process_with_one_line(tmp_path):
    result = run_apart("trian")
    result.assert_refused("Did you mean 'train'")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("name", ["config.json", "results.json", "metrics.jsonl"])
def test_a_directory_with_someone_elses_files_is_refused(name, tmp_path):
    (tmp_path / name).write_text("{}")
    run_here("train", "--config=digits", f"--workdir={tmp_path}").assert_refused(name)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


def test_a_run_from_a_later_release_is_refused(copied):
    record = json.loads((copied / "config.json").read_text())
    (copied / "config.json").write_text(json.dumps(record | {"format_version": 3}))
    run_here("evaluate", copied).assert_refused("format version 3", "Upgrade")


def test_a_mistyped_key_fails_in_python_too():
    with pytest.raises(AttributeError, match="lr"):
        coaching_jax.get_config("digits").student.lrr = 1


def defaults_of(section, name):
    """As docs/config.md writes it: the most common value, and then those that differ, with whose they are."""
    owners = collections.defaultdict(list)
    for method in METHODS if section == "method" and name != "name" else ["coaching"]:
        config = Settings.of_method(method).to_dict()
        for part in ("teacher", "student") if section == "student" else [section]:
            if name in (values := config[part] if part else config):
                text = json.dumps(values[name]).strip('"').removesuffix(".0") or '""'
                owners[text].append(method if section == "method" else part)
    usual, *others = sorted(owners, key=lambda text: -len(owners[text]))
    return f"`{usual}`" + "".join(f" ({', '.join(owners[text])}: `{text}`)" for text in others)


def test_the_reference_gives_every_key_and_its_default():
    documented, section = set(), ""
    for line in (Path(__file__).parents[2] / "docs/config.md").read_text().splitlines():
        if line.startswith("## `"):
            section = re.search(r"\w+", line)[0]
        elif line.startswith("| `"):
            names = re.findall(r"`(\w+)`", line.split("|")[1])
            documented |= {(section, name) for name in names}
            assert line.split("|")[2].strip() == ", ".join(defaults_of(section, name) for name in names)
    keys = {("", *key)[-2:] for method in METHODS for key in flatten_dict(Settings.of_method(method).to_dict())}
    assert documented == {key for key in keys if key[0] != "teacher"}
