"""Every benchmark runs at toy size, and prints figures that make sense. No test judges a speed.

A new process takes seconds to import JAX. So the scripts run in this process, and so do most commands that they start.
"""

import argparse
import ast
import contextlib
import importlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from threadpoolctl import threadpool_limits

from benchmarks.accuracy import fast_recipe, image_collections, long_tail, miniatures
from benchmarks.speed import diagnostics_cost, gpu, kills, tpu_estimates, winograd
from benchmarks.support import commands
from benchmarks.support.arguments import config_flags
from coaching_jax.apps.fit import recipe
from coaching_jax.cli.arguments import parse
from coaching_jax.data.source import Summary
from coaching_jax.experiment.compare.arms import read_arms
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.training.mesh import make_mesh
from tests.making import COLOURS, tinted, write_data_set
from tests.running import run_here, stored

slow = pytest.mark.slow

ROOT = Path(__file__).parents[1]
BENCHMARKS = ROOT / "benchmarks"
MODULES = sorted(BENCHMARKS.rglob("*.py"))
SCRIPTS = {
    file.relative_to(BENCHMARKS).as_posix()
    for file in [*BENCHMARKS.rglob("*.sh"), *(file for file in MODULES if '"__main__"' in file.read_text())]
}

TOY_STEP = {
    "student.arch": "mlp8",
    "teacher.arch": "mlp8",
    "batch_size": 4,
    "unlabeled_batch_size": 4,
    "data.image_size": 8,
    "augment.ops": "none",
    "augment.crop": 0,
    "augment.cutout": 0,
    "student.optimizer": "sgd",
    "teacher.optimizer": "sgd",
}
TOY_SPLIT = {"data.num_labeled": 6, "data.num_validation": 6}
TOY_RUN = TOY_STEP | TOY_SPLIT | {"steps": 2}
POOL = 60
TEST = 12
TOY_STUDENT = {"student.arch": "mlp8", "data.image_size": 8, "steps": 2}


def run(script, *words, **constants):
    """Runs a script with other values for some of its constants, and returns what it printed."""
    module = importlib.import_module("benchmarks." + script.removesuffix(".py").replace("/", "."))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", [script, *map(str, words)]))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(threadpool_limits(1))  # on arrays this small, more threads only spin
        for name, value in constants.items():
            stack.enter_context(mock.patch.object(module, name, value))
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        module.main()
    return printed.getvalue()


def json_lines(printed):
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def table_rows(printed):
    lines = [line for line in printed.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def numbers(text):
    return [float(number) for number in re.findall(r"(?<![\w.])-?\d+(?:\.\d+)?", text)]


def run_coaching(*words):
    result = run_here(*words)
    assert result.status == 0, result.stderr
    return result


def check_config(words):
    """Fails unless the command parses, and the keys of its config exist and fit together."""
    arguments = parse(words)
    if arguments.command == "compare":
        assert len(read_arms(arguments.config, arguments.methods, arguments.overrides)) > 1
    elif vars(arguments).get("config"):
        assert load_settings(arguments.config, arguments.overrides).steps > 0


@pytest.fixture(autouse=True)
def tiny_hub(backbone, siglip, monkeypatch):
    """The hub serves the tiny encoders in place of the real ones."""
    folders = {"facebook": backbone, "google": Path(siglip.removeprefix("--siglip=hf:"))}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, **_: folders[repo.split("/")[0]] / name)


@pytest.fixture
def short_fits(monkeypatch):
    """The benchmarks of `fit` take its default recipe, and train hundreds of heads with it."""
    short = {"steps": 2, "log_every": 1, "batch_size": 8, "unlabeled_batch_size": 8}
    monkeypatch.setattr(recipe, "_FROZEN", recipe._FROZEN | short | {"finetune.steps": 1, "finetune.batch_size": 8})


@pytest.fixture
def toy_commands(monkeypatch):
    """Runs the scripts' commands in this process. A test can add keys to a command, by its name in the result."""
    keys = {}

    def run_logged(*words, **_):
        return run_coaching(*words, *config_flags(keys.get(words[0], {}))).status

    def measure(*words):
        run_logged(*words)
        return {"measured": words[0]}

    monkeypatch.setattr(commands, "run_logged", run_logged)
    monkeypatch.setattr(commands, "measure", measure)
    return keys


@pytest.fixture
def commands_of(tmp_path):
    """Runs a shell script with a `coaching` that only prints its arguments, and returns those."""
    (tmp_path / "coaching").write_text('#!/usr/bin/env bash\necho "${*@Q}"\nexit "$STATUS"\n')
    (tmp_path / "coaching").chmod(0o755)

    def record(script, *words, status=0):
        environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "STATUS": str(status)}
        printed = subprocess.check_output([BENCHMARKS / script, *words], env=environment, text=True)
        return [shlex.split(line) for line in printed.splitlines()]

    return record


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data_set(tmp_path_factory.mktemp("benchmarks") / "data")


@pytest.fixture(scope="module")
def collection_files(tmp_path_factory):
    """Two collections that are easy to learn, and whose colours differ."""
    root = tmp_path_factory.mktemp("collections")
    palettes = {"bright": list(COLOURS.values()), "pale": [(250, 250, 150), (150, 250, 250), (250, 150, 250)]}
    for name, colours in palettes.items():
        for number in range(POOL + TEST):
            folder = root / name / list(COLOURS)[number % 3]
            folder.mkdir(parents=True, exist_ok=True)
            tinted(colours[number % 3], number).save(folder / f"{number:04d}.jpg")
    return root


@pytest.fixture
def collections(collection_files, short_fits, monkeypatch):
    for name, value in {"POOL": POOL, "TEST": TEST, "VALIDATION": 12}.items():
        monkeypatch.setattr(image_collections, name, value)
    monkeypatch.setitem(recipe._FROZEN, "data.image_size", 28)
    return collection_files


# The suite


def test_every_script_is_run_by_a_test():
    assert set(re.findall(r'\b(?:run|commands_of)\(\s*"([\w/]+\.\w+)"', Path(__file__).read_text())) == SCRIPTS


def test_every_script_has_a_row_in_the_index():
    assert set(re.findall(r"^\| \[.*?\]\((.*?)\)", (BENCHMARKS / "README.md").read_text(), re.MULTILINE)) == SCRIPTS


@slow  # it imports every script, and with one of them TensorFlow
def test_every_documented_command_of_a_benchmark_parses():
    def stop_after_parsing(parser, *_):
        _, unknown = parse_known_args(parser)
        assert all(word.startswith("--config.") for word in unknown), unknown
        raise StopIteration

    parse_known_args = argparse.ArgumentParser.parse_known_args
    pages = [ROOT / "README.md", BENCHMARKS / "README.md", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages)
    assert set(re.findall(r"benchmarks/([\w/]+\.(?:py|sh))", text)) <= SCRIPTS
    found = re.findall(r"python -m benchmarks\.([\w.]+)([^`'#\n]*)", text)
    assert len(found) > 20
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop_after_parsing):
        for module, words in found:
            with pytest.raises(StopIteration):
                run(module.replace(".", "/") + ".py", *words.split())


def test_no_benchmark_patches_or_uses_a_private_name():
    found = []
    for file in MODULES:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.alias) and (node.name.startswith("_") or "mock" in node.name):
                found.append((file.name, node.name))
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                is_ours = ast.unparse(node.value) in ("self", "torch") or node.attr == "_replace"
                found += [] if is_ours else [(file.name, node.attr)]
    assert found == []


def test_a_command_is_measured_without_its_parents_memory():
    figures = commands.measure("config")
    assert figures.keys() == {"seconds", "peak_mib"}
    assert 5 < figures["peak_mib"] < 150  # far less than this process, which holds JAX


def test_a_command_that_fails_names_its_log(tmp_path):
    words = ["data", "check", str(tmp_path / "absent")]
    log = tmp_path / "new/run.log"
    assert commands.run_logged(*words, log=log, cores=os.sched_getaffinity(0), allowed=[2]) == 2
    with pytest.raises(RuntimeError, match=r"status 2\. See .*run\.log"):
        commands.run_logged(*words, log=log)
    assert log.read_text().count("error: ") == 2


# Speed


@slow
def test_step(data):
    words = ["--networks=wrn28_2", f"--data={data}", "--rounds=2", "--seconds=0.001", *config_flags(TOY_RUN)]
    printed = run("speed/step.py", *words, "--config.data.num_classes=3", "--arms", "supervised", "cosine", "loop")
    header, *rows = table_rows(printed)
    supervised, cosine, loop = (dict(zip(header, row, strict=True)) for row in rows)
    assert [row["arm"] for row in (supervised, cosine, loop)] == ["supervised", "cosine", "loop"]
    assert supervised["time_ratio"] == supervised["flop_ratio"] == "1.00"
    assert 2 < float(cosine["flop_ratio"]) < 8
    assert float(loop["time_ratio"]) > 0


@slow
def test_gpu_runs_every_part_without_tensorflow(data, tmp_path, monkeypatch):
    for name in {"tensorflow", *(name for name in sys.modules if name.startswith("coaching_jax.data.tf"))}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr("coaching_jax.experiment.benchmark.timing.SECONDS", 0.01)

    def run_part(part, seconds, output):
        _, module, *words = part.words
        if module == "coaching_jax":
            run_coaching(*words)
        elif module == "benchmarks.speed.augmentation":
            run("speed/augmentation.py", *words)
        else:
            assert module == "benchmarks.speed.step"
            run("speed/step.py", *words)
        return {"status": "done"}

    def run_gpu(*words, run_part=run_part):
        with pytest.raises(SystemExit) as ended:
            run("speed/gpu.py", *words, f"--data={data}", f"--output={tmp_path}", "--toy", run_part=run_part)
        assert not ended.value.code

    def saved(name):
        return json.loads((tmp_path / name).read_text())

    run_gpu("search")
    assert [trial["state"] for trial in saved("study/study.json")["trials"]] == ["complete"] * 2

    run_gpu("profile")
    assert saved("benchmark.json")["steps_per_second"] > 0
    for network in ("wrn28_2", "resnet50"):
        assert 0 < sum(saved(f"{network}.json")["rows"][0]["kernels"].values()) <= 1.001
    assert min(saved("augmentation.json")["microseconds_per_image"].values()) > 0

    run_gpu("accuracy", f"--config={tmp_path / 'study/best_config.json'}")
    assert [saved(f"{name}/results.json")["test"]["examples"] for name in saved("accuracy.json")] == [9] * 4
    run_gpu("accuracy", run_part=None)  # nothing that is done runs again


@slow
def test_gpu_says_how_each_part_ended(tmp_path):
    def status(program, seconds=400):
        return gpu.run_part(gpu.Part("part", seconds, ["-c", program]), seconds, tmp_path)["status"]

    modules = "benchmarks.speed.step, benchmarks.speed.augmentation, coaching_jax.experiment.benchmark.benchmarking"
    assert status(f"import sys; sys.modules['tensorflow'] = None; import {modules}") == "done"
    assert status("import time; time.sleep(400)", seconds=0.1) == "out of time"
    assert status("1 / 0") == "failed"
    assert "ZeroDivisionError" in (tmp_path / "part.log").read_text()


@slow
def test_diagnostics_cost():
    flags = config_flags(TOY_STEP | {"method.feedback_every": 1})
    step, diagnostics, checks, together, states = run("speed/diagnostics_cost.py", "--steps=6", *flags).splitlines()
    assert numbers(step)[0] > 0
    assert numbers(checks)[1] > 0
    assert numbers(together)[0] == pytest.approx(numbers(diagnostics)[0] + numbers(checks)[1], abs=0.02)
    assert numbers(states)[0] < 1e-6  # float32's rounding


def test_a_healthy_run_makes_every_other_check():
    settings = load_settings("cifar10_fast", {"steps": 8400, "eval_every": 4200, "log_every": 100})
    # A check is due every 700 steps. Those that remain are at 700, 2100 and 3500, then at 5600 and 7000.
    assert diagnostics_cost.count_checks(settings, list("abc")) == 5


@slow
def test_winograd():
    toy = TOY_STEP | {"student.arch": "quicknet4", "method.name": "supervised", "augment.cutmix": 0}
    _, with_it, without_it, saved = run("speed/winograd.py", "--cycles=3", *config_flags(toy)).splitlines()
    assert min(numbers(with_it)[0], numbers(without_it)[0]) > 0
    assert numbers(saved)[0] < 100


def test_only_one_arm_takes_winograds_convolution():
    settings = load_settings("cifar10_fast")
    summary = Summary(list("abc"), channels=3, labeled=3, unlabeled=3)
    for arm, builder in winograd.BUILDERS.items():
        for role in settings.networks:
            assert builder(settings, summary, make_mesh()).network(role).backbone.for_cpu == (arm == "with")


@slow
def test_tpu_estimates_with_the_cpus_compiler():
    rows = json_lines(run("speed/tpu_estimates.py", *config_flags(TOY_STEP), mesh_of=lambda tpu: make_mesh()))
    assert [row["arm"] for row in rows] == ["augmentation", "supervised", "cosine", "high_data"]
    assert [row["gradients_reduced"] for row in rows[1:]] == [0, 0, 0]  # there is one device


def test_tpu_estimates_reads_the_sizes_of_results():
    text = "%a = (f32[2,3]{1,0}, f32[5]{0}) all-reduce(f32[7] %x)\n%b = f32[11]{0} add(%y, %z)"
    assert tpu_estimates.result_sizes(text, "all-reduce") == [6, 5]


@slow
def test_pipeline(data, tmp_path):
    sizes = {"SIZE": 8, "BATCH": 2, "RECORDS_PER_SHARD": 20, "ROUNDS": 1, "RESUMES": [(2, 400_000)]}
    printed = run(
        "speed/pipeline.py", data / "train", f"--workdir={tmp_path}", separate_process=ThreadPoolExecutor, **sizes
    )
    rates, resume = json_lines(printed)
    ours, bare, ratio = (rates["median_min_max"][name][0] for name in ("ours", "bare", "ratio"))
    assert ratio == pytest.approx(ours / bare, abs=0.01)
    assert (resume["shards"], resume["step"]) == ("40_records", 400_000)
    assert resume["peak_mib"] > 0


@slow
def test_parquet(tmp_path):
    report = json.loads(run("speed/parquet.py", f"--workdir={tmp_path}", "--toy", separate_process=ThreadPoolExecutor))
    assert report["open_100_first"]["records"] == report["open_100_again"]["records"] == 100
    assert report["stream_parquet"]["images_per_second"] > 0 < report["stream_tfrecords"]["cpu_ms_per_image"]


@slow
def test_fetching_from_the_disk(data, tmp_path):
    sizes = {"SHARDS": 2, "RECORDS_PER_SHARD": 20, "BATCH": 2, "STEPS_PER_ROUND": 20}
    printed = run("speed/fetching.py", data, f"--workdir={tmp_path}", is_installed=lambda package: False, **sizes)
    about, disk = json_lines(printed)
    assert 300 < about["bytes_a_record"] < 3000
    median, least, most = disk["records_per_second"]
    assert 0 < least <= median <= most


@slow
def test_scaling(toy_commands):
    toy_commands["train"] = TOY_RUN
    job = {"images": 36, "classes": 3, "steps": 2, "checkpoints": 2}
    rows = json_lines(run("speed/scaling.py", USUAL=job, JOBS={"usual": job}))
    assert [row["command"] for row in rows] == ["train", "report", "predict", "data check", "data shard"]
    assert [row["measured"] for row in rows] == ["train", "report", "predict", "data", "data"]


@slow
def test_kills(tmp_path, monkeypatch):
    monkeypatch.setattr(kills, "IMAGES_TO_SHARD", 200)
    (counts,) = json_lines(run("speed/kills.py", "--kills=1", "--commands=shard"))
    assert counts == {"command": "shard", "kills": 1, "same": 1, "different": 0, "failed": 0}
    for words in kills.prepare_commands(tmp_path).values():
        check_config([*words, "directory"])


@slow
def test_features(data):
    printed = run("speed/features.py", data / "train", "--images=4", "--rounds=3", is_installed=lambda *packages: False)
    (report,) = json_lines(printed)
    least, median, _ = sorted(report["images_per_second"]["ours"])
    assert least > 0
    assert report["medians"] == {"ours": median}


@slow
def test_fit_scale(toy_commands, short_fits):
    toy_commands["distill"] = TOY_STUDENT
    words = ["--images=120", "--commands", "fit", "suggest", "distill"]
    _, *rows = json_lines(run("speed/fit_scale.py", *words, LABELED=6, CLASSES=3, REPEATS=1))
    assert [row.get("measured") for row in rows] == ["suggest", "distill", "fit", "fit", None]
    assert min(rows[-1]["fit"] + rows[-1]["CoachingClassifier"]) > 0


@slow
def test_labeling(data, small):
    printed = run("speed/labeling.py", data / "train", "--images=36", "--keys=2", "--kills=1", *small)
    _, waits = json_lines(printed)
    assert waits["labeled"] >= 1  # the last label may still be on its way
    assert 0 <= waits["median_milliseconds"] <= waits["most"]
    assert printed.endswith("none that was confirmed was lost in 1 kills.\n")


@slow
def test_students_step():
    flags = config_flags(TOY_STUDENT | {"steps": 100})
    _, ours = run("speed/students.py", "step", *flags, is_installed=lambda *packages: False).splitlines()
    median, least, most = map(float, re.fullmatch(r"ours: (.*) \((.*)-(.*)\) ms a step.", ours).groups())
    assert 0 < least <= median <= most


# Accuracy


@slow
def test_label_spreading():
    (result,) = json_lines(run("accuracy/label_spreading.py", "--trials=1", "--trial-seeds=1", "--seeds=2"))
    assert 70 < result["test_top1"] < 100
    assert 0 < result["standard_error"] < 10


@slow
def test_comparisons(commands_of, tmp_path):
    for name in ("estimators", "fashion_mnist", "digits_methods", "fashion_methods", "feedback_alone"):
        (words,) = commands_of("accuracy/comparisons.sh", name, f"--workdir={tmp_path / name}")
        check_config(words)
    toy = ["--seeds=1", "--methods=supervised", "--config.steps=2", "--config.augment.ops=none"]
    (words,) = commands_of("accuracy/comparisons.sh", "estimators", f"--workdir={tmp_path / 'toy'}", *toy)
    assert re.search(r"supervised\W+1\W+\d", run_coaching(*words).stdout)


@slow
def test_imagenet_presets(commands_of, data, tmp_path):
    parts = {}
    for part, status in (("seeds", 0), ("rounds", 0), ("shards", 0), ("literal", 3)):
        parts[part] = commands_of("accuracy/imagenet_presets.sh", data, tmp_path, part, status=status)
        for words in parts[part]:
            check_config(words)
    assert {part: len(found) for part, found in parts.items()} == {"seeds": 4, "rounds": 1, "shards": 2, "literal": 2}
    assert run_coaching(*parts["seeds"][0], *config_flags(TOY_RUN)).json()["test"]["examples"] == 9
    with pytest.raises(subprocess.CalledProcessError):  # these runs must be stopped
        commands_of("accuracy/imagenet_presets.sh", data, tmp_path, "literal", status=0)


@slow
def test_fast_recipe(toy_commands, data, tmp_path):
    words = [data, f"--workdir={tmp_path}", "--seeds=1", "--labels=6", *config_flags(TOY_RUN)]
    _, supervised, rounds = table_rows(
        run("accuracy/fast_recipe.py", *words, "--arms", "supervised", "rounds", ROUNDS=1)
    )
    assert (supervised[0], rounds[0]) == ("supervised", "rounds")
    assert float(rounds[2]) == pytest.approx(float(supervised[1]) - float(rounds[1]), abs=0.02)
    for flags in fast_recipe.ARMS.values():
        check_config(["train", *flags, "--workdir=directory"])


@slow
def test_long_tail(data, tmp_path):
    toy = TOY_STEP | {"steps": 2, "start_on_labels": 0, "method.feedback_every": 1, "data.num_validation": 6}
    constants = {"LABELS": {"data.num_labeled": 12}, "POOLS": {"even": {}}}
    arms = ["feedback_offsets", "held_out_fit"]
    words = [data, f"--workdir={tmp_path}", "--seeds=1", "--arms", *arms, *config_flags(toy)]
    _, *table = table_rows(run("accuracy/long_tail.py", *words, **constants))
    assert [row[0] for row in table] == arms
    for arm, num_labeled in zip(arms, (12, 6), strict=True):
        workdir = tmp_path / "seed_1/even" / arm
        assert json.loads((workdir / "config.json").read_text())["split"]["labeled"] == num_labeled
        assert stored(workdir)["state/memory/offsets"].all()
    for arm in long_tail.ARMS.values():
        check_config(["train", f"--config={arm.preset}", *config_flags(arm.changes), "--workdir=directory"])


@slow
def test_miniatures(toy_commands, data, tmp_path):
    scale = miniatures.Scale("mlp8", 30, images_per_step=8, image_size=8, labeled=6, validation=6, pool_per_class=10)
    words = [data, f"--workdir={tmp_path}", "--only=cifar10:supervised", "--config.augment.ops=none"]
    _, (name, steps, student, teacher, baseline, share) = table_rows(
        run("accuracy/miniatures.py", *words, CIFAR100=scale)
    )
    assert (name, steps, teacher, share) == ("`cifar10:supervised`", "30", "", "1.00")
    assert float(student) == float(baseline) > 50


@slow
def test_collapse_figure(trained, tmp_path):
    run("accuracy/collapse_figure.py", trained, trained, tmp_path / "figure.png")
    pixels = np.asarray(Image.open(tmp_path / "figure.png").convert("RGB"))
    assert pixels.shape == (286, 1210, 3)
    assert np.all(pixels == (0xD5, 0x5E, 0x00), axis=-1).sum() > 20  # the colour of the second run's curves


@slow
def test_fit(collections):
    arms = ["fast", "best", "numbers", "wrong_names", "no_feedback", "logistic_both", "spreading", "self_training"]
    header, baseline, *gains = table_rows(
        run("accuracy/fit.py", collections, "--labels=1", "--draws=2", "--arms", *arms)
    )
    assert header == ["Pool", "Labels", "Arm", "bright", "pale", "Mean"]
    assert [row[2] for row in gains] == [f"{arm}, gain" for arm in arms]
    score = numbers(baseline[-1])[0]
    assert 60 < score <= 100
    assert all(40 < score + numbers(row[-1])[0] < 100.2 for row in gains)


@slow
def test_fit_on_other_pools_and_with_other_settings(collections):
    pools = ["skewed", "strangers", "wrong_labels", "one_class"]
    words = [collections, "--labels=1", "--draws=2", "--validation", "--try=student.lr=1"]
    printed = run("accuracy/fit.py", *words, "--pools", *pools)
    arms = ["logistic", "fast, gain", "fast+student.lr=1, gain"]
    assert [(row[0], row[2]) for row in table_rows(printed)[1:]] == [(pool, arm) for pool in pools for arm in arms]
    assert re.findall(r"^Without (\w+):", printed, re.MULTILINE) == ["bright", "pale"]


@slow
def test_skewed_pools(collections):
    _, *rows = table_rows(run("accuracy/skewed_pools.py", collections, "--labels=2", "--draws=2"))
    assert [row[0] for row in rows] == ["rare"] * 6 + ["skewed"] * 6 + ["whole"] * 6
    means = {(pool, figure): numbers(mean)[0] for pool, _, figure, *_, mean in rows}
    assert 60 < means["whole", "baseline, balanced"] + means["whole", "gain, balanced"] < 100.2
    assert 0 <= means["skewed", "error of the shares"] < 30


@slow
def test_fit_honesty(collections):
    lines = run("accuracy/fit_honesty.py", collections, "--draws=1").splitlines()
    interval, width, *calibration, flipped, unflipped, bright, pale = lines
    assert numbers(interval)[1] == 8  # draws
    assert 1 <= numbers(width)[0] < 2
    assert [numbers(line)[0] for line in calibration] == [1, 4, 16]
    assert all(0 <= numbers(line)[1] < 70 for line in calibration)
    assert numbers(flipped)[3] > 50  # the recall
    assert numbers(unflipped)[1] == 0
    for line in (bright, pale):
        of_others, of_its_own = numbers(line)
        assert of_others > of_its_own


@slow
def test_suggestions(collections):
    rows = table_rows(run("accuracy/suggestions.py", collections, "--labels=2", "--seeds=2"))
    _, random, _, gain, until_found = rows
    assert 60 < numbers(random[-1])[0] + numbers(gain[-1])[0] < 100.2
    assert all(3 <= numbers(cell)[0] <= 6 for cell in until_found[2:])

    _, at_budget, _ = table_rows(run("accuracy/suggestions.py", collections, "--labels=6", "--seeds=1", "--page"))
    assert at_budget[:2] == ["6", "2"]
    assert float(at_budget[-1]) > 60

    _, by_chance, suggested = table_rows(run("accuracy/suggestions.py", collections, "--seeds=3", "--rare"))
    assert 1 <= numbers(suggested[-1])[0] < numbers(by_chance[-1])[0]


@slow
def test_distill_and_the_speed_of_its_onnx_file(collections, toy_commands, tmp_path):
    keys = "".join(f"+{key}={value}" for key, value in TOY_STUDENT.items())
    words = [collections, f"--workdir={tmp_path}", "--collections=bright", "--labels=1", "--draws=1"]
    words += ["--arms", f"fast{keys}", f"alone{keys}"]
    rows = table_rows(run("accuracy/distill.py", *words))
    figures = {(arm.split("+")[0], name): float(mean) for arm, _, name, _, mean in rows}
    assert figures["fast", "teacher"] > 60
    difference = figures["alone", "student"] - figures["fast", "student"]
    assert figures["alone", f"minus the student of fast{keys}"] == pytest.approx(difference, abs=0.11)
    resumed = run("accuracy/distill.py", *words, score_distilled=None, score_on_labels_alone=None)
    assert table_rows(resumed) == rows

    (file,) = tmp_path.glob("*/int8.onnx")
    _, timed = json_lines(run("speed/students.py", "onnx", file))
    assert timed["megabytes"] == file.stat().st_size / 1e6
    assert timed["milliseconds"] > 0
