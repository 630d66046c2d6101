"""Inputs that could be misread in silence, each with its right result."""

import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import coaching_jax
from coaching_jax.support.paths import cache_directory
from tests.apps.fit_files import predictions, read_csv, stored, write_csv
from tests.making import COLOURS, tinted, write_classes
from tests.running import run_here

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/onnx_predict.py"


def counts(workdir):
    split = stored(workdir, "config.json")["split"]
    return split["classes"], split["labeled"], split["unlabeled"], split["test"]


def flat_images(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        tinted(list(COLOURS.values())[number % 2], number).save(folder / f"{number}.jpg")
    return folder


def test_parts_are_not_taken_for_classes(fit, tmp_path):
    write_classes(tmp_path / "set/Training", 2)
    write_classes(tmp_path / "set/Testing", 1, seed=50)
    assert fit(tmp_path / "set", tmp_path / "fit").status == 0
    assert counts(tmp_path / "fit") == (list(COLOURS), 6, 0, 3)


def test_three_parts_are_each_named_with_their_use(fit, fitted, tmp_path):
    root = tmp_path / "set"
    for part, count in (("train", 3), ("valid", 2), ("test", 1)):
        write_classes(root / part, count, seed=100 * count)
    said = fit(root, tmp_path / "fit").stderr
    assert f"To learn from: {root}/train, by class folders: 9 labeled (blue: 3, green: 3, red: 3)." in said
    assert f"To learn from: {root}/valid" in said and f"To score: {root}/test" in said
    assert run_here("data", "check", root).json()["validation"]["per_class"] == dict.fromkeys(COLOURS, 2)

    shutil.rmtree(root / "test")
    scored = run_here("evaluate", fitted, f"--test={root}")
    assert scored.json()["examples"] == 6 and f"To score: {root}/valid" in scored.stderr


@pytest.mark.parametrize("name", ["no_label", "_unlabeled", "Unlabeled"])
def test_a_folder_of_images_with_no_label_is_no_class(name, fit, tmp_path):
    flat_images(write_classes(tmp_path / "set", 2, seed=50) / name, 4)
    assert "4 unlabeled" in fit(tmp_path / "set", tmp_path / "fit").stderr
    assert counts(tmp_path / "fit") == (list(COLOURS), 6, 4, 0)


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label\n0.jpg,a\n1.jpg,b\n2.jpg,\n",
        "image,choice\n0.jpg,a\n1.jpg,b\n2.jpg,\n",
        "id,label\n0,a\n1,b\n2,\n",
        "path,label\n0.jpg,a\n1.jpg,b\n2.jpg,\n",
    ],
)
def test_other_headers_bare_ids_and_blank_labels_are_read(text, fit, tmp_path):
    (flat_images(tmp_path, 3) / "labels.csv").write_text(text)
    assert fit(tmp_path / "labels.csv", tmp_path / "fit").status == 0
    assert counts(tmp_path / "fit") == (["a", "b"], 2, 1, 0)


def test_nan_is_no_class_and_one_number_is_not_two(backbone, fit, tmp_path):
    files = sorted(flat_images(tmp_path, 4).iterdir())
    config = {"student.init": f"hf:{backbone}", "data.image_size": 28}
    assert coaching_jax.fit((files[:3], ["a", "b", float("nan")]), config=config).classes == ("a", "b")
    with pytest.raises(ValueError, match=r"is '1\.0' the class '1'"):
        coaching_jax.fit((files, ["1", "1.0", "2", "2"]), config=config)
    (tmp_path / "labels.csv").write_text("path,label\n0.jpg,1\n1.jpg,1.0\n2.jpg,2\n3.jpg,2\n")
    fit(tmp_path / "labels.csv", tmp_path / "fit").assert_refused("line 3", "is '1.0' the class '1'")


def test_a_slip_in_a_reviewed_file_is_warned_of(fitted, fit, tmp_path):
    root = shutil.copytree(fitted.parent, tmp_path / "copy")
    rows = predictions(root / "fit")
    for row in rows[10:12]:
        row |= {"label": "greeen", "reviewed": "yes"}
    write_csv(root / "fit/predictions.csv", rows)
    said = fit(root / "fit/predictions.csv", root / "second").stderr
    assert "Warning: 'greeen' (2) is taken for a new class. If it is 'green', spell it so." in said


def test_paths_are_relative_to_a_link_and_not_to_its_target(tmp_path):
    flat_images(tmp_path / "snapshot", 2)
    flat_images(tmp_path / "blobs", 1)
    (tmp_path / "blobs/3f2a").write_text("path,label\n0.jpg,a\n1.jpg,b\n")
    (tmp_path / "snapshot/labels.csv").symlink_to("../blobs/3f2a")
    assert run_here("data", "check", tmp_path / "snapshot/labels.csv").json()["train"]["per_class"] == {"a": 1, "b": 1}


def test_a_network_drives_thumbnails_are_passed_over(tmp_path):
    thumbnails = write_classes(tmp_path, 1) / "red/@eaDir/000.jpg"
    thumbnails.mkdir(parents=True)
    tinted("red", 5).save(thumbnails / "SYNOPHOTO_THUMB_M.jpg")
    report = run_here("data", "check", tmp_path).json()["train"]
    assert report["per_class"]["red"] == 1 and report["skipped"] == {"hidden": 1}


def write_gray_classes(root, convert, suffix):
    for part, count in (("train", 3), ("test", 4)):
        for name, level in (("dark", 60), ("light", 190)):
            (root / part / name).mkdir(parents=True)
            for index in range(count):
                gray = np.asarray(tinted((level,) * 3, 10 * count + index + level).convert("L"))
                Image.fromarray(convert(gray)).save(root / part / name / f"{index}{suffix}")
    return root


@pytest.mark.parametrize(
    ("convert", "suffix"),
    [(np.uint16, ".png"), (np.float32, ".tif"), (lambda gray: 16 * np.uint16(gray), ".png")],
    ids=["8 bits in 16", "floats to 255", "12 bits in 16"],
)
def test_deep_images_score_as_their_8_bit_forms_in_the_onnx_example_too(convert, suffix, fit, tmp_path):
    assert fit(write_gray_classes(tmp_path / "plain", np.uint8, ".png"), tmp_path / "plain_fit").status == 0
    assert "Warning" not in fit(write_gray_classes(tmp_path / "deep", convert, suffix), tmp_path / "fit").stderr
    ours, plain = (stored(tmp_path / name, "results.json")["test"] for name in ("fit", "plain_fit"))
    assert ours["top1"] == plain["top1"] == 1 and ours["loss"] == pytest.approx(plain["loss"], abs=0.05)

    run_here("export", tmp_path / "fit", "--format=onnx", f"--output={tmp_path / 'model.onnx'}").json()
    files = sorted(tmp_path.glob("deep/test/*/0.*"))
    printed = subprocess.check_output([sys.executable, EXAMPLE, tmp_path / "model.onnx", *files], text=True)
    expected = read_csv(run_here("predict", tmp_path / "fit", *files).stdout)
    for line, row in zip(printed.splitlines(), expected, strict=True):
        _, label, confidence = line.split("\t")
        assert (label, float(confidence)) == (row["label"], pytest.approx(float(row["confidence"]), abs=2e-4))

    if suffix == ".png":
        (tmp_path / "colour.png").write_bytes(imagecodecs.png_encode(np.full((8, 8, 3), 190, np.uint16)))
        words = [sys.executable, EXAMPLE, tmp_path / "model.onnx", tmp_path / "colour.png"]
        refused = subprocess.run(words, capture_output=True, text=True)
        assert refused.returncode and "16-bit colour" in refused.stderr


def test_blank_images_are_warned_of(fitted, tmp_path):
    Image.fromarray(np.uint16(tinted("red", 0).convert("L"))).save(tmp_path / "faint.png")
    assert "Warning: blank images" in run_here("predict", fitted, tmp_path / "faint.png").stderr


@pytest.mark.parametrize("damage", [bytes(2048), b"\xff" * 512, b"\0" * 64], ids=["zeros", "ones", "few"])
def test_a_damaged_row_of_the_cache_is_computed_again(damage, fitted, default_fit, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    words = [f"--unlabeled={fitted.parent / 'pool'}"]
    assert default_fit(fitted.parent / "labeled", tmp_path / "first", *words).status == 0
    (file,) = cache_directory("features").glob("dinov2*")
    (row,) = sqlite3.connect(file).execute("SELECT features FROM features WHERE rowid = 20").fetchone()
    with file.open("r+b") as opened:
        opened.seek(file.read_bytes().index(row[100:140]))
        opened.write(damage)
    second = default_fit(fitted.parent / "labeled", tmp_path / "second", *words)
    assert second.status == 0 and "of 39 of 39 images are cached" not in second.stderr
    for first, again in zip(predictions(tmp_path / "first")[:30], predictions(tmp_path / "second"), strict=False):
        assert first["label"] == again["label"]
        assert float(first["confidence"]) == pytest.approx(float(again["confidence"]), abs=2e-3)


def test_a_finished_fit_whose_model_is_cut_says_so(fitted, default_fit, tmp_path):
    root = shutil.copytree(fitted.parent, tmp_path / "copy")
    os.truncate(root / "fit/model.safetensors", 5000)
    again = default_fit(root / "labeled", root / "fit", f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}")
    again.assert_refused("is damaged", "new --workdir")


def test_a_link_to_itself_and_endless_folders_are_named_and_passed_over(fitted, tmp_path):
    flat_images(tmp_path, 2)
    (tmp_path / "self.jpg").symlink_to("self.jpg")
    (tmp_path / "up").symlink_to(".")
    subprocess.run(["mkdir", "-p", tmp_path / ("d/" * 1100)], check=True)
    result = run_here("predict", fitted, tmp_path)
    subprocess.run(["rm", "-r", tmp_path / "d"], check=True)  # Python's own removal would recurse too deep
    assert len(read_csv(result.stdout)) == 2
    assert "self.jpg (broken link)" in result.stderr and "more than 64 folders deep" in result.stderr


def test_a_class_with_a_line_break_is_refused_at_first(fit, tmp_path):
    (write_classes(tmp_path / "set", 1) / "red").rename(tmp_path / "set/dark\nred")
    fit(tmp_path / "set", tmp_path / "fit").assert_refused("'dark\\nred'", "line break")


def test_a_write_past_the_size_limit_names_its_file(fitted, fit, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        exported = run_here("export", fitted, "--format=safetensors", f"--output={tmp_path / 'copy.safetensors'}")
        words = [f"--unlabeled={fitted.parent / 'pool'}", f"--test={fitted.parent / 'test'}"]
        refitted = fit(fitted.parent / "labeled", tmp_path / "fit", *words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    exported.assert_refused("File too large", tmp_path / "copy.safetensors")
    refitted.assert_refused("File too large", tmp_path / "fit/model.safetensors")
    assert json.loads((tmp_path / "fit/config.json").read_text()) and not list(tmp_path.rglob("*.partial"))
