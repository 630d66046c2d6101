"""`coaching fit` and `coaching predict`, as a user runs them, on a small backbone."""

import json
import shutil

import numpy as np
import pytest
import safetensors
from PIL import Image

import coaching_jax
from coaching_jax.apps.features import learning
from coaching_jax.apps.features.cache import FeatureCache
from coaching_jax.data import images
from coaching_jax.support.paths import cache_directory
from coaching_jax.training.loading import load_model
from tests.apps.fit_files import cached_images, predictions, read_csv, stored, write_csv
from tests.making import COLOURS, encoded, tinted, write_classes
from tests.running import overrides, rows, run_here, snapshot


def test_a_fit_labels_the_pool_and_gives_a_verdict_beside_its_baseline(fitted):
    results, split = stored(fitted, "results.json"), stored(fitted, "config.json")["split"]
    assert (split["labeled"], split["unlabeled"], split["test"]) == (9, 30, 12)
    assert results["test"]["top1"] == results["verdict"]["top1"] == results["verdict"]["baseline_top1"] == 1
    assert results["verdict"]["interval"] == pytest.approx([0.7575, 1], abs=1e-4)
    assert "logistic regression" in results["verdict"]["text"]
    assert [row["reviewed"] for row in predictions(fitted)] == ["no"] * 30 + ["yes"] * 9
    for row in predictions(fitted):
        assert (fitted / row["path"]).is_file() and row["path"].split("/")[-2] == row["label"]
    assert rows(fitted)[-1]["step"] == 100 and "h" in rows(fitted)[-1]


def test_the_stored_model_gives_what_the_fit_wrote_and_scored(fitted):
    predicted = read_csv(run_here("predict", fitted, fitted.parent / "pool", "--top=9").stdout)
    assert list(predicted[0]) == ["path", "label", "confidence", "label_2", "confidence_2", "label_3", "confidence_3"]
    for ours, written in zip(predicted, predictions(fitted)[:30], strict=True):
        assert ours["label"] == written["label"]
        assert float(ours["confidence"]) == pytest.approx(float(written["confidence"]), abs=2e-4)
    score, verdict = (
        run_here("evaluate", fitted, f"--test={fitted.parent}/test").json(),
        run_here("evaluate", fitted).json(),
    )
    assert verdict == stored(fitted, "results.json")["test"]
    assert score["recall"] == verdict["recall"] and score["loss"] == pytest.approx(verdict["loss"], abs=1e-4)


def test_a_model_file_is_always_of_version_2(trained, tmp_path):
    run_here("export", trained, "--format=safetensors", f"--output={tmp_path / 'model'}").json()
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        assert json.loads(file.metadata()["coaching_jax"])["format_version"] == 2


def test_the_cycle_of_review(fitted, default_fit, fit, tmp_path):
    root = shutil.copytree(fitted.parent, tmp_path / "moved [1] é")
    first, file = root / "fit", root / "fit/predictions.csv"
    before = snapshot(first)
    same = default_fit(root / "labeled", first, f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}")
    assert same.stdout.startswith("Accuracy on 12 test images") and snapshot(first) == before

    table = predictions(first)
    table[0] |= {"label": "red"}
    write_csv(file, table)
    default_fit(file, root / "second").assert_refused("line 2", "'blue' to 'red'", "Set 'reviewed' to yes")
    table[0] |= {"reviewed": "Yes"}
    table[1] |= {"reviewed": "x"}
    write_csv(file, table)
    before = snapshot(first)
    default_fit(file, first).assert_refused("labels have changed", "new --workdir")
    assert snapshot(first) == before

    second = fit(file, root / "second")
    assert second.status == 0 and "features of 39 of 39 images are cached" in second.stderr
    assert "on 11 labeled images, cross-validated" in second.stdout and "Too few labels to tell" in second.stdout
    assert stored(root / "second", "config.json")["split"]["unlabeled"] == 28
    # The one wrong label is the one that cross-validation misses, and the first suspect.
    assert stored(root / "second", "results.json")["validation"]["recall"] == {"blue": 1, "green": 1, "red": 0.75}
    suspect = read_csv((root / "second/suspect_labels.csv").read_text(encoding="utf-8-sig"))[0]
    assert (suspect["path"], suspect["label"], suspect["suggested"]) == (table[0]["path"], "red", "blue")


def test_a_label_file_from_a_spreadsheet_gives_the_same_model_as_folders(fitted, default_fit, tmp_path):
    root = shutil.copytree(fitted.parent, tmp_path / "copy")
    lines = [f'"{file.parent.name}";labeled\\{file.parent.name}\\{file.name}' for file in root.glob("labeled/*/*")]
    (root / "labels.csv").write_bytes("\r\n".join(["\ufeffMy labels;", "Label;PATH", ";", *lines]).encode())
    assert (
        default_fit(root / "labels.csv", root / "new", f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}").status
        == 0
    )
    assert (root / "new/model.safetensors").read_bytes() == (fitted / "model.safetensors").read_bytes()


def test_arrays_in_python_with_one_label_a_class(backbone):
    def arrays(seeds):
        return [np.asarray(tinted(colour, seed)) for seed in seeds for colour in COLOURS.values()]

    config = {"student": {"init": f"hf:{backbone}"}, "data.image_size": 28}
    classifier = coaching_jax.fit((arrays([0]), [10, 2, 1]), np.stack(arrays(range(1, 13))), config=config)
    assert classifier.classes == ("1", "2", "10")
    assert classifier.predict(arrays([20, 21])) == ["10", "2", "1"] * 2
    assert classifier.results["verdict"]["text"].startswith("Too few labels") and "validation" not in classifier.results
    with pytest.raises(ValueError, match="as many labels"):
        coaching_jax.fit((arrays([0]), [1, 2]), config=config)


def test_every_file_is_counted_and_no_test_image_is_learned_from(fit, tmp_path, monkeypatch):
    for name, count, seed in (("labeled", 3, 0), ("pool", 8, 100), ("test", 4, 200)):
        write_classes(tmp_path / name, count, seed)
    shutil.copy(tmp_path / "labeled/red/000.jpg", tmp_path / "labeled/red/copy.jpg")
    shutil.copy(tmp_path / "labeled/red/001.jpg", tmp_path / "test/red/seen.jpg")
    shutil.copy(tmp_path / "test/blue/000.jpg", tmp_path / "pool/leaked.jpg")
    for name in ("labeled/red/empty.jpg", "labeled/blue/empty.jpg", "pool/empty.png", "pool/notes.txt", "pool/.hidden"):
        (tmp_path / name).touch()
    (tmp_path / "pool/cut.jpg").write_bytes(encoded(tinted("red", 1, (99, 99)))[:-200])
    pools, fit_head = [], learning.fit_head
    monkeypatch.setattr(learning, "fit_head", lambda *arguments: pools.append(arguments[0]) or fit_head(*arguments))
    result = fit(
        tmp_path / "labeled", tmp_path / "fit", f"--unlabeled={tmp_path / 'pool'}", f"--test={tmp_path / 'test'}"
    )
    for name in ("red/empty.jpg", "blue/empty.jpg", "empty.png", "cut.jpg", "labeled/red/001.jpg"):
        assert name in result.stderr
    split = stored(tmp_path / "fit", "config.json")["split"]
    assert (split["labeled"], split["unlabeled"], split["test"], len(pools[0])) == (8, 24, 13, 8 + 24)
    assert split["skipped"] == {
        "not an image": 1,
        "hidden": 1,
        "copy": 1,
        "test and labeled": 1,
        "test and unlabeled": 1,
        "damaged": 4,
    }
    predicted = run_here("predict", tmp_path / "fit", tmp_path / "pool")
    assert len(read_csv(predicted.stdout)) == 25 and "cut.jpg" in predicted.stderr
    run_here("predict", tmp_path / "fit", tmp_path / "pool/cut.jpg").assert_refused("No image could be read")
    checked = run_here("data", "check", tmp_path / "labeled", f"--test={tmp_path / 'test'}").json()
    assert (checked["train"]["duplicates"]["count"], checked["test"]["also_in_train"]["count"]) == (1, 1)


def test_predict_carries_on_past_a_file_that_goes_while_it_runs(fitted, tmp_path, monkeypatch):
    pool = write_classes(tmp_path, 2)
    monkeypatch.setattr("coaching_jax.experiment.predict.prepare_process", (pool / "blue/000.jpg").unlink)
    result = run_here("predict", fitted, pool)
    assert [row["label"] for row in read_csv(result.stdout)] == ["blue", "green", "green", "red", "red"]
    assert "No such file" in result.stderr and "blue/000.jpg" in result.stderr


def test_an_interrupted_extraction_carries_on(fit, tmp_path, monkeypatch):
    write_classes(tmp_path / "labeled", 13, seed=7000)
    commit = FeatureCache.commit

    def commit_and_stop(cache):
        has_features = bool(cache._pending)
        commit(cache)
        if has_features:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(FeatureCache, "commit", commit_and_stop)
        assert fit(tmp_path / "labeled", tmp_path / "fit").status == 130
    resumed = fit(tmp_path / "labeled", tmp_path / "fit")
    assert resumed.status == 0 and "features of 32 of 39 images are cached" in resumed.stderr
    assert stored(tmp_path / "fit", "results.json")["validation"]["top1"] == 1


def test_another_method_can_be_fitted(fitted, fit, tmp_path):
    root, words = fitted.parent, overrides(method__name="pseudo_label", method__threshold=0.5)
    result = fit(root / "labeled", tmp_path, f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}", *words)
    assert "pseudo_label" in result.stdout and "confident_share" in rows(tmp_path)[-1]
    assert stored(tmp_path, "results.json")["test"]["top1"] == 1


def test_features_are_cached_apart_for_each_size(fitted, fit, tmp_path):
    before = set(cache_directory("features").iterdir())
    result = fit(fitted.parent / "labeled", tmp_path, f"--test={fitted.parent / 'test'}", "--config.data.image_size=14")
    assert result.status == 0 and "are cached" not in result.stderr
    (new,) = set(cache_directory("features").iterdir()) - before
    assert cached_images(new) == 21


def _two_labels(labeled):
    shutil.copy(labeled / "red/000.jpg", labeled / "blue/twin.jpg")


def _too_large(labeled):
    Image.new("1", (images.MAX_PIXELS // 1000 + 1, 1000)).save(labeled / "red/huge.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")  # as the package does
@pytest.mark.parametrize(
    ("spoil", "changes", "words"),
    [
        (lambda labeled: [shutil.rmtree(labeled / name) for name in ("red", "blue")], {}, ["only the class 'green'"]),
        (lambda labeled: (labeled / "purple").mkdir(), {}, ["purple", "no images"]),
        (lambda labeled: (labeled / "red/000.jpg").write_bytes(b""), {}, ["class 'red' is damaged"]),
        (_two_labels, {}, ["two labels", "twin.jpg", "red/000.jpg"]),
        (_too_large, {}, ["huge.png", "89,478,485 pixels"]),
        (shutil.rmtree, {}, ["labeled does not exist"]),
        (None, {"student__init": "hf:not/a/name"}, ["Could not get", "hf:/path/to/folder"]),
        (None, {"data__num_labeled": 2}, ["sets data.num_labeled itself"]),
        (None, {"augment__cutout": 4}, ["student.freeze=none"]),
        (None, {"student__arch": "resnet18"}, ["student.init"]),
        (lambda labeled: (labeled.parent / "fit").symlink_to(labeled / "red"), {}, ["taken for a class"]),
        (None, {"stpes": 4}, ["Did you mean 'steps'"]),
    ],
)
def test_a_mistake_is_refused_by_name_and_leaves_no_file(spoil, changes, words, default_fit, tmp_path):
    labeled = write_classes(tmp_path / "labeled", 1)
    if spoil:
        spoil(labeled)
    default_fit(labeled, tmp_path / "fit", *overrides(**changes)).assert_refused(*words)
    assert not (tmp_path / "fit/config.json").exists()


def test_a_fit_and_a_run_do_not_overwrite_each_other_or_other_files(fitted, default_fit, copied, tmp_path):
    labeled, before = fitted.parent / "labeled", snapshot(fitted)
    default_fit(labeled, copied).assert_refused("not a fit")
    (tmp_path / "coaching").mkdir()
    default_fit(labeled, tmp_path).assert_refused("would overwrite")
    default_fit(labeled, fitted, "--config.seed=1").assert_refused("seed: 0 -> 1")
    run_here("train", "--config=digits", f"--workdir={fitted}").assert_refused("another config")
    run_here("train", f"--config={fitted}/config.json", f"--workdir={tmp_path / 'a'}").assert_refused("coaching fit")
    run_here("finetune", fitted, f"--workdir={tmp_path / 'b'}").assert_refused("fine-tuned already")
    assert snapshot(fitted) == before


@pytest.mark.slow
def test_the_backbone_can_be_trained_too(fitted, default_fit, tmp_path):
    root, short = fitted.parent, overrides(student__freeze="none", steps=4, finetune__steps=2, augment__ops="none")
    result = default_fit(root / "labeled", tmp_path, f"--unlabeled={root / 'pool'}", *short)
    assert "2 labeled images that were held out" in result.stdout
    assert stored(tmp_path / "coaching", "config.json")["split"]["labeled"] == 7
    assert run_here("evaluate", tmp_path, f"--test={root / 'test'}").json()["top1"] == 1
    trained, frozen = (load_model(str(path)).weights["params"] for path in (tmp_path, fitted))
    change = abs(trained["backbone"]["inner"]["patches"]["kernel"] - frozen["backbone"]["inner"]["patches"]["kernel"])
    assert 0 < change.max() < 1e-3


@pytest.mark.slow
def test_training_from_nothing_is_compared_with_the_labels_alone(fitted, default_fit, tmp_path):
    changes = overrides(student__init="none", student__arch="mlp16", steps=60, finetune__steps=2, augment__ops="none")
    result = default_fit(fitted.parent / "labeled", tmp_path, f"--test={fitted.parent / 'test'}", *changes)
    assert "same network on the labels alone" in result.stdout
    verdict = stored(tmp_path, "results.json")["verdict"]
    assert verdict["top1"] == verdict["baseline_top1"] == 1
