"""An --output is never lost to another command, and holds the format that its name promises."""

import json

import pytest

from coaching_jax.data.shards import writer
from coaching_jax.experiment.benchmark import benchmarking
from coaching_jax.experiment.export import exporting
from coaching_jax.experiment.report import figures
from coaching_jax.support import paths
from tests.making import write_classes
from tests.running import run_here


def meanwhile(monkeypatch, module, name, action):
    """Acts once, just before the command calls this function, and so after it has checked its output."""
    original = getattr(module, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(module, name, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(module, name, interrupted)


def test_of_two_exports_at_once_the_later_is_refused(trained, tmp_path, monkeypatch):
    def export(model, name="model"):
        return run_here("export", model, "--format=safetensors", f"--output={tmp_path / name}")

    meanwhile(monkeypatch, exporting, "verify", lambda: export(f"{trained}:teacher").json())
    export(trained).assert_refused("exists already")
    export(f"{trained}:teacher", "teacher").json()
    assert (tmp_path / "model").read_bytes() == (tmp_path / "teacher").read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_report_keeps_a_file_that_appeared_meanwhile(fitted, tmp_path, monkeypatch):
    page = tmp_path / "page.html"
    meanwhile(monkeypatch, figures, "curves", lambda: page.write_text("mine"))
    run_here("report", fitted, f"--output={page}").assert_refused("is no report")
    assert page.read_text() == "mine"


def test_a_benchmark_keeps_a_file_that_appeared_meanwhile(tmp_path, monkeypatch):
    file = tmp_path / "speed.json"
    monkeypatch.setattr(benchmarking, "_time_run", lambda *_: benchmarking._Totals(step_seconds=1))
    meanwhile(monkeypatch, benchmarking, "_time_run", lambda: file.write_text("mine"))
    run_here("benchmark", "--config=digits:supervised", f"--output={file}").assert_refused("exists already")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_shards_keep_a_folder_that_was_claimed_meanwhile(tmp_path, monkeypatch):
    manifest = tmp_path / "shards/shards.json"
    meanwhile(monkeypatch, writer, "write_json", lambda: manifest.write_text(json.dumps({"source": "another"})))
    result = run_here("data", "shard", write_classes(tmp_path / "images", 1), f"--output={manifest.parent}")
    result.assert_refused("exists already")
    assert list(manifest.parent.iterdir()) == [manifest] and "another" in manifest.read_text()


def test_a_folder_takes_the_place_of_no_other(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name / f"of_{name}").mkdir(parents=True)
    paths.move_to_new(tmp_path / "first", tmp_path / "model")
    with pytest.raises(ValueError, match="exists already"):
        paths.move_to_new(tmp_path / "second", tmp_path / "model")
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["of_first"]


def test_a_remote_object_is_created_once_and_its_upload_may_be_repeated(tmp_path):
    url = f"memory://{tmp_path}/model"
    for _ in range(2):
        paths.write_new(url, b"first")
    with pytest.raises(ValueError, match="exists already"):
        paths.write_new(url, b"second")


@pytest.mark.parametrize(
    ("words", "name", "advice"),
    [
        (["report", "."], "x.pdf", "x.html"),
        (["report", "."], "x.JSON", "x.html"),
        (["benchmark", "--config=digits"], "x.csv", "x.json"),
        (["export", ".", "--format=safetensors"], "x.onnx", "x.safetensors"),
        (["export", ".", "--format=onnx"], "x.v2.tflite", "x.v2.onnx"),
        (["export", ".", "--format=savedmodel"], "x.keras", "x"),
        (["data", "shard", "."], "x.tar", "x"),
    ],
)
def test_a_suffix_of_another_format_is_refused(words, name, advice, tmp_path):
    run_here(*words, f"--output={tmp_path / name}").assert_refused(f"Call the --output {advice}.")
    assert list(tmp_path.iterdir()) == []


def test_any_other_suffix_is_part_of_the_name(trained, tmp_path):
    assert run_here("export", trained, "--format=safetensors", f"--output={tmp_path / 'model.v2'}").status == 0
