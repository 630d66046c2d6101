"""`coaching distill`, as a user runs it, with a small student."""

import functools
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from selenium.webdriver.support.wait import WebDriverWait

import coaching_jax
from coaching_jax.data.settings import Framing
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.training import loop
from coaching_jax.training.loading import load_model
from tests.apps.fit_files import read_csv, stored
from tests.browsing import from_npm, texts
from tests.making import COLOURS, photo, tinted, write_classes
from tests.running import assert_same_bits, overrides, rows, run_here, snapshot
from tests.running import stored as checkpoint

pytestmark = pytest.mark.slow

SMALL = overrides(student__arch="cnn4", student__image_size=16, student__lr=0.03, checkpoint_every=20)
SHORT = [*SMALL, "--config.steps=60"]


@pytest.fixture(scope="module")
def distilled(fitted, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("distilled") / "student"
    result = run_here("distill", fitted, f"--workdir={workdir}", *SHORT)
    assert result.status == 0, result.stderr
    assert "features of 51 of 51 images are cached" in result.stderr  # the fit's own images, and no encoder ran
    assert result.stdout == stored(workdir, "results.json")["verdict"]["text"] + "\n"
    return workdir


def test_the_student_is_set_beside_its_teacher_and_is_a_model(distilled, fitted, tmp_path):
    results = stored(distilled, "results.json")
    verdict = results["verdict"]
    assert results["test"]["top1"] == verdict["top1"] == verdict["teacher"]["top1"] == verdict["agreement"]["top1"] == 1
    assert (
        verdict["agreement"]["examples"] == 12 + 3
        and verdict["student"]["megabytes"] < verdict["teacher"]["megabytes"] / 10
    )
    assert "100.0% (75.8% to 100.0%)" in verdict["text"] and "Milliseconds an image" in verdict["text"]
    assert rows(distilled)[-1]["student_loss"] < rows(distilled)[0]["student_loss"] / 2

    scored = run_here("evaluate", distilled, f"--test={fitted.parent / 'test'}").json()
    assert scored["loss"] == pytest.approx(results["test"]["loss"], abs=1e-4)
    assert run_here("evaluate", distilled).json() == results["test"]
    ours, theirs = (
        read_csv(run_here("predict", model, fitted.parent / "test").stdout) for model in (distilled, fitted)
    )
    confidences = [np.mean([float(row["confidence"]) for row in table]) for table in (ours, theirs)]
    assert confidences[0] == pytest.approx(confidences[1], abs=0.05)
    run_here("predict", distilled, fitted.parent / "test", "--unknown").assert_refused("distilled student has none")
    assert run_here("report", distilled, f"--output={tmp_path / 'page.html'}").status == 0
    assert "student and its teacher disagree" in (tmp_path / "page.html").read_text()


def test_it_resumes_exactly_and_overwrites_nothing(distilled, fitted, trained, tmp_path):
    copy = shutil.copytree(distilled, tmp_path / "copy")
    before = snapshot(copy)
    assert "finished already" in run_here("distill", fitted, f"--workdir={copy}", *SHORT).stderr
    run_here("distill", distilled, f"--workdir={copy}", *SHORT).assert_refused("teacher's weights have changed")
    run_here("distill", fitted, f"--workdir={fitted}", *SHORT).assert_refused("another config")
    run_here("distill", fitted, f"--workdir={trained}", *SHORT).assert_refused("not a fit")
    assert snapshot(copy) == before

    for name in ("results.json", "model.safetensors"):
        (copy / name).unlink()
    shutil.rmtree(copy / "checkpoints/60")
    run_here("predict", copy, fitted.parent / "test").assert_refused("has not finished")
    assert "Resuming from step 40" in run_here("distill", fitted, f"--workdir={copy}", *SHORT).stderr
    assert_same_bits(copy, distilled)
    assert (copy / "model.safetensors").read_bytes() == (distilled / "model.safetensors").read_bytes()


def test_the_feedback_trains_the_teachers_head_and_without_it_that_stays(distilled, fitted, tmp_path):
    words = overrides(method__feedback="exact", method__feedback_every=1)
    assert run_here("distill", fitted, f"--workdir={tmp_path}", *SHORT, *words).status == 0
    frozen, coached = (checkpoint(run)["state/teacher/params/head/kernel"] for run in (distilled, tmp_path))
    ratio = frozen / load_model(str(fitted)).weights["params"]["head"]["kernel"]
    assert np.nanstd(ratio) < 1e-5 and abs(coached - frozen).max() > 1e-6 and "h" in rows(tmp_path)[-1]


def test_any_model_teaches_a_pretrained_student_with_no_label_in_a_budget_of_time(distilled, tmp_path, monkeypatch):
    """The teacher is an export that is no fit, so it names no images and has no projection."""
    (tmp_path / "teacher").write_bytes(load_model(str(distilled)).encode())
    images = [np.asarray(tinted(colour, seed)) for seed in range(12) for colour in COLOURS.values()]
    config = {"student.init": str(distilled), "student.image_size": 16}
    with pytest.raises(ValueError, match="names no images"):
        coaching_jax.distill(tmp_path / "teacher", workdir=tmp_path / "student", config=config)

    clock = iter(range(10**6))  # a second passes at each look, and the rehearsal looks once for its 8 steps
    fake_time = type("Clock", (), {"monotonic": lambda: next(clock), "time_ns": lambda: 0})
    for module in ("student", "distilling"):
        monkeypatch.setattr(f"coaching_jax.apps.distill.{module}.time", fake_time)
    student = coaching_jax.distill(
        tmp_path / "teacher", images, workdir=tmp_path / "student", minutes=0.55, config=config
    )
    assert student.results["step"] == stored(tmp_path / "student", "config.json")["steps"] == (33 - 20 - 3 - 1) * 8
    assert student.predict(images[:3]) == list(COLOURS) and student.results["validation"]["top1"] == 1
    assert "no labels to score on" in student.results["verdict"]["text"]


def test_the_teachers_own_labels_are_all_taught_on_and_not_scored(fitted, fit, tmp_path):
    """The teacher would pass them on, however wrong it is about other images."""
    assert fit(fitted.parent / "labeled", tmp_path / "fit", f"--unlabeled={fitted.parent / 'pool'}").status == 0
    words = ["distill", tmp_path / "fit", f"--workdir={tmp_path / 'student'}", *SHORT]
    result = run_here(*words)
    assert "Give --test for an accuracy" in result.stdout and "Accuracy" not in result.stdout
    (tmp_path / "student/results.json").unlink()
    assert run_here(*words).status == 0
    verdict = stored(tmp_path / "student", "results.json")["verdict"]
    assert "top1" not in verdict and "top1" not in verdict["teacher"]
    run_here("report", tmp_path / "student", f"--output={tmp_path / 'page.html'}")
    assert "agreement with its teacher" in (tmp_path / "page.html").read_text()


def test_without_a_test_set_half_of_other_labels_are_kept_from_the_student(fitted, tmp_path, monkeypatch):
    taught = []
    train = loop.train
    monkeypatch.setattr(loop, "train", lambda *given: taught.append(given[1]) or train(*given))
    words = [f"--labeled={write_classes(tmp_path / 'labeled', 4, 700)}", f"--unlabeled={fitted.parent / 'pool'}"]
    result = run_here("distill", fitted / "model.safetensors", *words, f"--workdir={tmp_path / 'student'}", *SHORT)
    assert (
        "on 6 labeled images that the student never saw" in result.stdout and "To compare, give --test" in result.stdout
    )
    assert (len(taught[0].labeled), len(taught[0].pool)) == (6, 42 - 6 - 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--config.teacher.arch=cnn4"], "sets teacher.arch itself"),
        (["--minutes=1", "--config.steps=3"], "--minutes chooses the steps"),
        (["--minutes=0"], "above 0"),
        (["--config.student.arch=cnn"], "Unknown architecture"),
        (["--labeled=strange"], "does not know the class 'pink'"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_file(words, message, fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (write_classes(tmp_path / "strange", 1) / "red").rename("strange/pink")
    run_here("distill", fitted, "--workdir=student", *SMALL, *words).assert_refused(message)
    assert not Path("student/config.json").exists()


def test_a_teacher_of_gray_images_teaches_too(trained, tmp_path):
    model = load_model(str(trained))
    (tmp_path / "gray").write_bytes(
        StoredModel("", model.arch, model.classes, Framing(8, 1, 1), model.weights).encode()
    )
    words = [
        f"--unlabeled={write_classes(tmp_path / 'pool', 4)}",
        f"--workdir={tmp_path / 'student'}",
        "--config.steps=2",
    ]
    assert run_here("distill", tmp_path / "gray", *words, *SMALL).status == 0
    assert coaching_jax.load(tmp_path / "student").classes == model.classes


def test_the_example_classifies_in_a_browser(distilled, fitted, browser, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "examples/web/index.html", tmp_path)
    (tmp_path / "node_modules").symlink_to(from_npm("onnxruntime-web").parent)
    exported = run_here("export", distilled, "--format=onnx", f"--output={tmp_path / 'model.onnx'}")
    (tmp_path / "model.json").write_text(exported.stdout)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{server.server_port}/")
        wait = WebDriverWait(browser, 120, 0.05)
        wait.until(lambda _: texts(browser, "output") == ["Ready."])
        for row in read_csv(run_here("predict", distilled, *fitted.parent.glob("test/*/000.jpg")).stdout):
            browser.find_element("css selector", "input").send_keys(row["path"])
            wait.until(lambda _, row=row: texts(browser, "output")[0].startswith(row["label"]))
            percent = int(texts(browser, "output")[0].split()[1].removesuffix("%"))
            assert percent == pytest.approx(100 * float(row["confidence"]), abs=3)
        photo().save(tmp_path / "photo.tiff")  # which a browser cannot decode
        browser.find_element("css selector", "input").send_keys(str(tmp_path / "photo.tiff"))
        wait.until(lambda _: texts(browser, "output")[0].startswith("Error: photo.tiff"))
        (tmp_path / "model.onnx").write_text("no model")
        browser.execute_cdp_cmd("Network.clearBrowserCache", {})
        browser.refresh()
        wait.until(lambda _: texts(browser, "output")[0].startswith("The model could not be loaded"))
        server.shutdown()
