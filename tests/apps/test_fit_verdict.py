"""What `fit` sees and says: the whole image, near copies, unknown images, two encoders and the classes' names."""

import re

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from coaching_jax.apps.features import learning, text
from coaching_jax.apps.features.encoder import Encoder
from coaching_jax.apps.features.full_model import without_head
from coaching_jax.apps.features.head import Head
from coaching_jax.apps.fit import fitting, networks
from coaching_jax.training.loading import load_model
from tests.apps.fit_files import predictions, read_csv, stored
from tests.making import COLOURS, photo, tinted, write_classes
from tests.running import overrides, run_here


@pytest.mark.slow
def test_near_copies_share_a_fold_count_once_and_are_reported(fit, tmp_path):
    for seed in range(12):  # the labels mean nothing
        folder = tmp_path / "labeled" / "ab"[seed % 2]
        folder.mkdir(parents=True, exist_ok=True)
        picture = photo(seed, (96, 96))
        picture.save(folder / f"{seed}.jpg")
        picture.rotate(2, Image.BILINEAR).save(folder / f"{seed}_turned.jpg")
        ImageEnhance.Brightness(picture).enhance(0.9).save(folder / f"{seed}_dimmed.jpg")
    assert "36 images are near copies, in 12 groups" in fit(tmp_path / "labeled", tmp_path / "fit").stdout
    verdict = stored(tmp_path / "fit", "results.json")["verdict"]
    assert verdict["examples"] == 12 and verdict["interval"][0] < 0.5 < verdict["interval"][1]

    for name, picture in {
        "a/copy": photo(0, (96, 96)).rotate(-2, Image.BILINEAR),
        "b/new": photo(50, (96, 96)),
    }.items():
        (tmp_path / "test" / name).parent.mkdir(parents=True)
        picture.save(tmp_path / f"test/{name}.jpg")
    assert fit(tmp_path / "labeled", tmp_path / "tested", f"--test={tmp_path / 'test'}").status == 0
    verdict = stored(tmp_path / "tested", "results.json")["verdict"]
    assert verdict["examples"] == 1 and any(
        str(tmp_path / "test/a/copy.jpg") in group for group in verdict["near_copies"]
    )


def test_a_subject_at_one_end_of_a_long_image_is_seen(fit, tmp_path):
    for part, count in (("train", 3), ("test", 6)):
        for number, (name, colour) in enumerate(COLOURS.items()):
            (tmp_path / "set" / part / name).mkdir(parents=True)
            for index in range(count):
                image = tinted((128, 128, 128), 1000 * count + 100 * number + index, (90, 30))
                image.paste(colour, (0, 0, 28, 30))
                image.save(tmp_path / "set" / part / name / f"{index}.png")
    for framing in ("whole", "square"):
        assert fit(tmp_path / "set", tmp_path / framing, f"--config.data.framing={framing}").status == 0
    whole, square = (stored(tmp_path / name, "results.json")["test"]["top1"] for name in ("whole", "square"))
    assert whole == 1 and square < 0.7


def test_the_verdict_says_which_mix_it_is_for_and_no_right_label_is_a_suspect(fit, tmp_path):
    write_classes(tmp_path / "labeled", 5)
    write_classes(tmp_path / "pool", 1, seed=100)
    for seed in range(40):
        tinted(COLOURS["red"], 300 + seed).save(tmp_path / f"pool/red/{seed}.jpg")
    said = fit(tmp_path / "labeled", tmp_path / "fit", f"--unlabeled={tmp_path / 'pool'}").stdout
    assert "for an even mix of these classes" in said and "Accuracy for that mix" in said
    assert re.search(r"seem to be 9\d% 'red'", said) and "'blue' is rare. Its recall is 100%, and its precision" in said
    verdict = stored(tmp_path / "fit", "results.json")["verdict"]
    assert verdict["pool_shares"] == pytest.approx({"red": 41 / 43, "green": 1 / 43, "blue": 1 / 43}, abs=0.02)
    assert verdict["pool_top1"] == verdict["classes"]["blue"]["precision"] == 1
    assert all(row["path"].split("/")[-2] == row["label"] for row in predictions(tmp_path / "fit"))
    assert (tmp_path / "fit/suspect_labels.csv").read_text("utf-8-sig") == "path,label,confidence,suggested\n"


def assert_is_the_baseline(workdir, said, pool):
    verdict = stored(workdir, "results.json")["verdict"]
    assert "This model is the baseline itself" in said
    assert verdict["is_baseline"] and verdict["top1"] == verdict["baseline_top1"] == 1
    for ours, written in zip(read_csv(run_here("predict", workdir, pool).stdout), predictions(workdir), strict=False):
        assert ours["path"].split("/")[-2] == ours["label"] == written["label"]
        assert float(ours["confidence"]) == pytest.approx(float(written["confidence"]), abs=2e-4)


def test_a_head_that_held_out_labels_show_to_be_worse_gives_way_to_the_baseline(fitted, fit, tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "fit_head", lambda features, labels, teacher, *_: Head(-3 * teacher, []))
    pool = fitted.parent / "pool"
    said = fit(fitted.parent / "labeled", tmp_path, f"--unlabeled={pool}").stdout
    assert_is_the_baseline(tmp_path, said, pool)


@pytest.mark.slow
def test_so_does_a_whole_network(fitted, default_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "load_model", lambda name: load_model(name).with_logits_scaled(-1))
    pool = fitted.parent / "pool"
    short = overrides(student__freeze="none", steps=4, finetune__steps=2, augment__ops="none")
    said = default_fit(write_classes(tmp_path / "labeled", 15, 500), tmp_path / "fit", f"--unlabeled={pool}", *short)
    assert_is_the_baseline(tmp_path / "fit", said.stdout, pool)


def test_unknown_images_are_flagged(fitted, trained, tmp_path):
    Image.new("RGB", (24, 20), "yellow").save(tmp_path / "stranger.png")
    run_here("export", fitted, "--format=safetensors", f"--output={tmp_path / 'model'}").json()
    for model in (fitted, tmp_path / "model"):
        rows = read_csv(
            run_here("predict", model, tmp_path / "stranger.png", fitted.parent / "pool", "--unknown").stdout
        )
        assert list(rows[0]) == ["path", "label", "confidence", "novelty", "unknown"]
        assert rows[0]["unknown"] == "yes" and [row["unknown"] for row in rows[1:]].count("yes") <= 2
    written = predictions(fitted)
    assert list(written[0])[-2:] == ["novelty", "unknown"]
    assert float(written[0]["novelty"]) == pytest.approx(float(rows[1]["novelty"]), abs=0.01)
    run_here("predict", trained, tmp_path / "stranger.png", "--unknown").assert_refused("--unknown cannot be used")


@pytest.mark.slow
def test_best_has_two_encoders_and_exports_without_the_text_tower(fitted, fit, siglip, tmp_path):
    root, best = fitted.parent, tmp_path / "best"
    result = fit(root / "labeled", best, f"--unlabeled={root / 'pool'}", f"--test={root / 'test'}", siglip)
    assert list(stored(best, "results.json")["verdict"]["gains"]) == ["unlabeled images", "names", "feedback"]
    assert "--quality=best" not in result.stdout
    predicted = read_csv(run_here("predict", best, root / "pool").stdout)
    for ours, written in zip(predicted, predictions(best), strict=False):
        assert ours["path"].split("/")[-2] == ours["label"] == written["label"]
        assert float(ours["confidence"]) == pytest.approx(float(written["confidence"]), abs=2e-4)
    assert run_here("export", best, "--format=onnx", f"--output={tmp_path / 'a'}").json()["largest_difference"] < 1e-5

    # A student of this fit finds both encoders' features in the cache.
    fingerprints = stored(best, "config.json")["fit"]["fingerprints"]
    identities = [Encoder(model, "float32").identity for model in without_head(load_model(str(best)))]
    assert identities == [fingerprints["backbone"], fingerprints["siglip"]]


@pytest.mark.slow
def test_names_alone_give_a_classifier(fitted, small, siglip, tmp_path, monkeypatch):
    """A random text tower knows no colour. In its place, a text means the first image of the colour that it names."""

    def text_kernel(model, texts):
        pixels = [np.asarray(tinted(COLOURS[next(c for c in COLOURS if c in text)], 9, (28, 28))) for text in texts]
        network, weights = model.network()
        features = np.asarray(network.outputs(weights, np.array(pixels)).features)
        return 100 * (features / np.linalg.norm(features, axis=1, keepdims=True)).T

    monkeypatch.setattr(fitting, "text_kernel", text_kernel)
    (tmp_path / "classes.csv").write_text("Label;Description\r\n0;blue sky\r\n1;green grass\r\n2;red rose\r\n")
    words = ["fit", f"--unlabeled={fitted.parent / 'pool'}", siglip, *small]
    for name, classes, expected in (
        ("a", "red,green,blue", list(COLOURS)),
        ("b", tmp_path / "classes.csv", list("012")),
    ):
        result = run_here(*words, f"--classes={classes}", f"--workdir={tmp_path / name}")
        assert "Confidence is not calibrated" in result.stdout and "names' weight" in result.stdout
        assert [row["label"] for row in predictions(tmp_path / name)] == np.repeat(expected, 10).tolist()
    new = f"--workdir={tmp_path / 'c'}"
    run_here(*words, "--classes=0,1", new).assert_refused("do not tell them apart")
    run_here(*words, "--classes=red", new).assert_refused("two names or more")
    run_here(*words, "--classes=red,blue", "--quality=fast", new).assert_refused("Only --quality=best")
    run_here(*words, new).assert_refused("--labeled images, or the names")
    run_here(*words, "--classes=red,dark red", new).assert_refused("'dark red' wins on every image")


def test_texts_are_read_as_siglip_learned_them(siglip):
    repo = siglip.partition("hf:")[2]
    plain, loud, long = text.tokenize(repo, ["a b", "A,  b!", "a " * 100])
    assert plain.tolist() == loud.tolist() and len(long) == 64 and long[-1] == plain[-1] != long[-2]
    vectors = text.encode_texts(repo, list("abcde"))
    np.testing.assert_allclose(text.encode_texts(repo, ["e"])[0], vectors[4], atol=1e-6)
    assert abs(vectors[0] - vectors[1]).max() > 1e-4
