"""Data sets that are arrays: in Python and in .npz files, of any type and any number of channels."""

import shutil

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coaching_jax
from coaching_jax.data.opening import open_roles, open_source
from coaching_jax.data.settings import DataSettings, Framing
from tests.making import write_classes
from tests.running import assert_same_bits, overrides, run_here

KEYS = {"steps": 40, "checkpoint_every": 20, "student.arch": "mlp8", "augment.ops": "color,equalize,rotate"}
KEYS |= {"data.num_labeled": "all", "data.num_validation": 0}


def spectra(count, seed):
    """Five channels of values far from 0 to 1. The class is the channel that is brightest."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).normal(-300, 20, (count, 10, 10, 5))
    images[np.arange(count), :, :, labels] += 200
    return images, labels


@pytest.fixture(scope="module")
def data():
    images, labels = spectra(30, 0)
    labels[9:] = -1
    test_images, test_labels = spectra(12, 1)
    parts = {"images": images, "labels": labels, "test_images": test_images, "test_labels": test_labels}
    return parts | {"classes": ["z", "y", "x"]}


def train(workdir, data):
    config = coaching_jax.get_config("digits:supervised")
    config.update_from_flattened_dict(KEYS)
    return coaching_jax.train(config, workdir, data=data)


@pytest.mark.slow
def test_floats_with_five_channels_train_resume_evaluate_predict_and_export(data, tmp_path):
    run, file = tmp_path / "run", tmp_path / "data.npz"
    results = train(run, data)
    assert results["test"]["recall"] == {"x": 1, "y": 1, "z": 1}
    assert run_here("evaluate", run).json() == results["test"]
    shutil.rmtree(shutil.copytree(run, tmp_path / "resumed") / "checkpoints/40")
    resume = ["train", f"--config={run / 'config.json'}", f"--workdir={tmp_path / 'resumed'}"]
    run_here(*resume).assert_refused("given in Python")
    with pytest.raises(ValueError, match=r"split\.levels"):
        train(tmp_path / "resumed", data | {"images": data["images"] * 2})
    train(tmp_path / "resumed", data)
    assert_same_bits(run, tmp_path / "resumed")

    np.savez(file, **data)
    words = overrides(**KEYS, data__path=file)
    assert run_here("train", "--config=digits:supervised", *words, f"--workdir={tmp_path / 'file'}").json() == results
    assert run_here("evaluate", tmp_path / "file").json() == results["test"]
    assert run_here("evaluate", run, f"--test={file}").json() == results["test"]
    assert "shows no images" not in run_here("report", tmp_path / "file", f"--output={tmp_path / 'a.html'}").stderr

    classifier = coaching_jax.load(run)
    assert (
        classifier.predict(data["test_images"][:3])
        == ["z", "y", "x"]
        == [*(classifier.predict(image)[0] for image in data["test_images"][:3])]
    )
    run_here("export", run, "--format=onnx", f"--output={tmp_path / 'model.onnx'}").json()
    sized = data["test_images"][:, :8, :8].astype(np.float32)
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": sized})
    np.testing.assert_allclose(theirs, classifier.predict_proba(sized), atol=1e-5)
    run_here("predict", run, write_classes(tmp_path / "photos", 1)).assert_refused("5 channels")


@given(
    labels=st.lists(st.sampled_from([-1, 2, 10]), max_size=6).map(lambda more: [10, 2, *more]),
    kind=st.sampled_from([int, float, str, object]),
    dtype=st.sampled_from(["uint8", "int64", "uint16", "float32", "float64"]),
    channels=st.sampled_from([(), (1,), (2,), (3,)]),
)
def test_every_image_keeps_its_label_and_its_values(labels, kind, dtype, channels):
    white = {"uint16": 4095, "float32": 1}.get(dtype, 255)
    shares = np.linspace(0, 1, len(labels))
    images = np.multiply.outer(white * shares, np.ones((4, 4, *channels))).astype(dtype)
    source = open_source(DataSettings(image_size=4), given=(images, np.array(labels).astype(kind)))
    known = np.array(labels) != -1
    assert source.summary.classes == ["2", "10"]
    assert [source.summary.classes[label] for label in source.labels] == [str(n) for n in labels if n != -1]
    expected = 255 * np.concatenate([shares[known], shares[~known]])
    np.testing.assert_allclose(source.resident.mean(axis=(1, 2, 3)), expected, atol=1)


def test_floats_are_framed_as_files_are_and_lose_no_precision():
    pixels = np.random.default_rng(0).integers(100, 156, (2, 9, 12, 3), np.uint8)
    as_bytes, as_floats = (open_roles(DataSettings(), (images, [0, 1])).labeled[0] for images in (pixels, pixels / 255))
    framed = as_floats.decoded(Framing(6, levels=as_floats.levels)).pixels
    np.testing.assert_allclose(framed, as_bytes.decoded(Framing(6)).pixels, atol=1.2)
    assert (framed % 1).any()


def test_kerass_names_and_paths_are_read(tmp_path):
    files = sorted(write_classes(tmp_path, 2).glob("*/*"))
    given = {"x_train": files, "y_train": [[0], [-1], [1], [1], [2], [-1]], "x_test": files[3:4], "y_test": [1]}
    summary = open_source(DataSettings(image_size=4), inception=True, given=given).summary
    assert (summary.labeled_per_class, summary.unlabeled, summary.test) == ([1, 1, 1], 2, 1)


IMAGES = np.zeros((2, 8, 8), np.uint8)


def test_a_file_of_unlabeled_images_gives_those_with_a_label_too(tmp_path):
    np.savez(tmp_path / "more.npz", train_images=IMAGES, train_labels=[0, -1], unlabeled=IMAGES)
    settings = DataSettings(image_size=8, unlabeled=str(tmp_path / "more.npz"))
    assert open_source(settings, given=(IMAGES, [0, 1])).summary.unlabeled == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (IMAGES, "pair of images and labels"),
        ({"images": IMAGES, "lables": [0, 1]}, "Did you mean 'labels'"),
        ((IMAGES, [-1, -1]), "No image of data has a label"),
        ((IMAGES, [0, 1, 1]), "each of the 2 images"),
        ((IMAGES, np.eye(2)), "one class for each"),
        ((IMAGES, [0.5, 1]), "whole number or a name"),
        ((np.zeros((2, 64)), [0, 1]), "CoachingClassifier"),
        ((np.zeros((2, 3, 8, 8)), [0, 1]), "channels must come last"),
        (([IMAGES[0], IMAGES[0, :4]], [0, 1]), "one size"),
        ((IMAGES * np.nan, [0, 1]), "NaN"),
        ({"images": IMAGES, "labels": [0, 2], "classes": ["a", "b"]}, "no index"),
        ({"images": IMAGES, "labels": [0, 1], "unlabeled": IMAGES + 0.5}, "learned from uint8"),
    ],
)
def test_a_mistake_in_the_arrays_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        open_source(DataSettings(image_size=8), given=data)


@pytest.mark.parametrize("spoil", ["pickle", "cut", "empty", "npy"])
def test_a_file_that_is_no_plain_npz_is_refused(spoil, tmp_path):
    file = tmp_path / "data.npz"
    np.savez(file, images=IMAGES, labels=np.array([0, 1], object if spoil == "pickle" else int))
    if spoil == "npy":
        with file.open("wb") as opened:
            np.save(opened, IMAGES)
    file.write_bytes(file.read_bytes()[: {"cut": 200, "empty": 0}.get(spoil)])
    with pytest.raises(ValueError, match=r"no whole \.npz"):
        open_source(DataSettings(path=str(file)))
