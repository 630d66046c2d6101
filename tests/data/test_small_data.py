"""Readers of the data sets that fit on a device, their splits, and the order in which they are drawn."""

import dataclasses
import gzip
import json
import struct

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from coaching_jax.data.collection import Arrays, LazyArray, numbered
from coaching_jax.data.opening import open_roles, open_source
from coaching_jax.data.sampling import Sampler, shuffled
from coaching_jax.data.settings import DataSettings, Framing
from coaching_jax.data.splits import split
from coaching_jax.experiment.preparing import data_change
from coaching_jax.support.errors import UserError
from tests.data.reading import read_part
from tests.making import write_classes, write_data_set
from tests.running import QUICK, run_here


def examples(count, channels=3, seed=0):
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (count, 32, 32, channels), np.uint8), np.uint8(random.permutation(count) % 10)


def write_idx(folder, train, test, suffix=".gz"):
    for prefix, (pixels, labels) in (("train", train), ("t10k", test)):
        for name, array in (("images-idx3", pixels[..., 0]), ("labels-idx1", labels)):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            (folder / f"{prefix}-{name}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)


def write_cifar(folder, train, test):
    def records(pixels, labels):
        return np.concatenate([labels[:, None], pixels.transpose(0, 3, 1, 2).reshape(len(labels), -1)], axis=1)

    for number, batch in enumerate(np.split(records(*train), 5), start=1):
        batch.tofile(folder / f"data_batch_{number}.bin")
    records(*test).tofile(folder / "test_batch.bin")


def write_svhn(folder, train, test):
    for part, (pixels, labels) in (("train", train), ("test", test)):
        content = {"X": pixels.transpose(1, 2, 3, 0), "y": np.where(labels == 0, 10, labels)[:, None]}
        scipy.io.savemat(folder / f"{part}_32x32.mat", content)


FORMATS = {
    "idx.gz": (write_idx, 1, "train-images-idx3-ubyte.gz"),
    "idx": (lambda *arguments: write_idx(*arguments, suffix=""), 1, "train-labels-idx1-ubyte"),
    "cifar": (write_cifar, 3, "data_batch_3.bin"),
    "svhn": (write_svhn, 3, "train_32x32.mat"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_published_formats_are_read_in_order_and_a_cut_or_missing_file_is_named(name, tmp_path):
    write, channels, file = FORMATS[name]
    train, test = examples(20, channels), examples(10, channels, seed=1)
    (folder := tmp_path / "data [1]").mkdir()
    write(folder, train, test)
    for read, (pixels, labels) in ((read_part(folder), train), (read_part(folder, "test"), test)):
        np.testing.assert_array_equal(read.pixels, pixels)
        np.testing.assert_array_equal(read.labels, labels)

    whole = (folder / file).read_bytes()
    for length in (0, 3, len(whole) // 2, len(whole) - 9):
        (folder / file).write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{file} is damaged or truncated"):
            read_part(folder).decoded(Framing(4))
    (folder / file).unlink()
    with pytest.raises(UserError, match="No training data" if name == "svhn" else file.removesuffix(".gz")):
        open_roles(DataSettings(path=str(folder)))


def test_stl10_stores_columns_first_and_cifar100_the_coarse_label_first(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    (tmp_path / "train_X.bin").write_bytes(pixels.transpose(0, 3, 2, 1).tobytes())
    (tmp_path / "train_y.bin").write_bytes(bytes([10, 1]))
    read = read_part(tmp_path).decoded(Framing(96))
    assert (read.pixels.tolist(), read.labels.tolist()) == (pixels.tolist(), [9, 0])

    (folder := tmp_path / "cifar").mkdir()
    (folder / "train.bin").write_bytes(bytes([19, 99]) + pixels[0, :32, :32].transpose(2, 0, 1).tobytes())
    assert (read_part(folder).pixels.tolist(), read_part(folder).labels) == (pixels[:1, :32, :32].tolist(), 99)


def test_a_label_outside_the_classes_is_refused(tmp_path):
    pixels, labels = examples(20)
    write_cifar(tmp_path, (pixels, labels + 3), examples(10))
    with pytest.raises(UserError, match="outside its 10 classes"):
        read_part(tmp_path)


def test_tfds_gives_the_papers_split_although_it_shuffles(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    pixels, labels = examples(120)

    class LikeCifar(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"id": tfds.features.Text(), "image": tfds.features.Image(shape=(32, 32, 3))}
            features["label"] = tfds.features.ClassLabel(names=list("abcdefghij"))
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {
                "train": self._generate_examples("train", 0, 100),
                "test": self._generate_examples("test", 100, 120),
            }

        def _generate_examples(self, prefix, start, stop):
            for index in range(start, stop):
                yield index, {"id": f"{prefix}_{index:05d}", "image": pixels[index], "label": labels[index]}

    settings = DataSettings(name="like_cifar", num_labeled=50, num_validation=10, split="ordered")
    source = open_source(settings)  # prepares it, as a first run would
    stored_ids = [int(example["id"][6:]) for example in LikeCifar().as_dataset(split="train").as_numpy_iterator()]
    assert stored_ids != sorted(stored_ids)
    assert source.summary.classes == list("abcdefghij")
    np.testing.assert_array_equal(source.resident, pixels[10:100])
    for name, rows in (("validation", slice(0, 10)), ("labeled", slice(10, 60)), ("test", slice(100, 120))):
        ((images, found),) = source.evaluation_sets[name].batches(
            rows.stop - rows.start, slice(0, rows.stop - rows.start)
        )
        np.testing.assert_array_equal(images, pixels[rows])
        np.testing.assert_array_equal(found, labels[rows])
    for path in (LikeCifar().data_path, LikeCifar().data_path.parents[1]):
        assert len(open_roles(DataSettings(name="like_cifar", path=str(path))).labeled[0]) == 100
    with pytest.raises(UserError, match="cifar1O"):
        open_roles(DataSettings(name="cifar1O"))


def test_every_file_in_the_folders_is_counted(tmp_path, log):
    data = write_data_set(tmp_path / "data")
    write_classes(tmp_path / "more", 2)
    for name, content in {
        "red/.DS_Store": b"x",
        "red/notes.txt": b"x",
        "red/cut.jpg": b"\xff\xd8\xff",
        "stray.jpg": b"x",
    }.items():
        (data / "train" / name).write_bytes(content)
    (tmp_path / "more/as downloaded.tar").write_bytes(b"x")
    write_classes(data / "masks", 1)
    (data / "train/red/gone.jpg").symlink_to("nowhere")
    settings = DataSettings(path=str(data), unlabeled=str(tmp_path / "more"), num_labeled=9, num_validation=6)
    counts = dataclasses.asdict(open_source(settings).summary)
    assert "red/cut.jpg" in log.text and "masks is not read" in log.text
    assert [counts[part] for part in ("labeled", "unlabeled", "validation", "test")] == [9, 21 + 6, 6, 9]
    reasons = ("hidden", "not an image", "damaged", "outside the class folders", "broken link")
    assert counts["skipped"] == dict.fromkeys(reasons, 1) | {"not an image": 2}

    (data / "train/blue/000.jpg").unlink()
    assert data_change(counts, open_source(settings).summary) == "split.unlabeled was 27 and is 26"


def test_a_run_does_not_resume_on_changed_data(copied):
    (copied / "results.json").unlink()
    record = json.loads((copied / "config.json").read_text())
    record["split"]["unlabeled"] += 1
    (copied / "config.json").write_text(json.dumps(record))
    run_here("train", *QUICK, f"--workdir={copied}").assert_refused("The data has changed")


def test_folders_that_cannot_train_are_refused(tmp_path):
    def refused(message, **changes):
        with pytest.raises(UserError, match=message):
            open_source(DataSettings(path=str(tmp_path), **changes))

    refused("No training data")
    write_data_set(tmp_path)
    refused("sorted by class", split="ordered")
    for number in range(11):
        (tmp_path / f"train/red/empty{number}.jpg").touch()
    refused("Too many images")
    (tmp_path / "test/red").rename(tmp_path / "test/pink")
    refused("classes that training did not: 'pink'")
    (tmp_path / "train/white").mkdir()
    refused("white has no images")


def test_a_class_may_be_called_train(tmp_path):
    (write_classes(tmp_path, 2) / "red").rename(tmp_path / "train")
    assert read_part(tmp_path, given_as="test").classes == ("blue", "green", "train")
    assert read_part(tmp_path, expects_parts=True).classes == ("blue", "green", "train")


@given(st.lists(st.integers(8, 40), min_size=2, max_size=6), st.integers(0, 2**31 - 1), st.integers(1, 3))
def test_a_stratified_split_is_disjoint_and_balanced(sizes, seed, per_class):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    train = Arrays(classes=numbered(len(sizes)), labels=labels, array=LazyArray.of(np.empty((len(labels), 0, 0, 1))))
    parts = split(
        train, DataSettings(num_labeled=per_class * len(sizes), num_validation=len(labels) // 4, split_seed=seed)
    )
    assert sorted([*parts.validation, *parts.pool]) == list(range(len(labels)))
    assert set(parts.labeled) <= set(parts.pool)
    assert np.bincount(labels[parts.labeled]).tolist() == [per_class] * len(sizes)
    assert abs(np.bincount(labels[parts.validation], minlength=len(sizes)) - np.array(sizes) / 4).max() <= 1.5


def test_the_digits_test_set_is_the_same_for_every_split():
    one, other = (
        open_source(DataSettings(name="digits", image_size=8, num_validation=197, split_seed=seed)) for seed in (0, 1)
    )
    assert one.summary.fingerprint != other.summary.fingerprint
    np.testing.assert_array_equal(*(source.evaluation_sets["test"].collection.pixels for source in (one, other)))
    assert not {image.tobytes() for image in one.resident} & {
        i.tobytes() for i in one.evaluation_sets["test"].collection.pixels
    }


@given(st.integers(1, 5000), st.integers(0, 2**32), st.integers(0, 10**7), st.sampled_from([1, 8]))
def test_every_pass_draws_every_example_once(size, seed, epoch, run):
    assert sorted(shuffled(np.arange(epoch * size, (epoch + 1) * size), size, seed, run)) == list(range(size))


def test_the_shuffle_is_uniform_and_never_changes():
    passes = shuffled(np.arange(40 * 4000), 40, seed=0).reshape(4000, 40)
    for values in (passes[:, 0], (passes[:, 1] - passes[:, 0]) % 40):
        counts = np.bincount(values, minlength=40)[1:]
        assert np.sum((counts - counts.mean()) ** 2 / counts.mean()) < 80  # chi-square, 38 degrees
    # A stored run resumes in this order.
    assert shuffled(np.arange(10**9, 10**9 + 3), 1_281_167, seed=3).tolist() == [435188, 693788, 1272259]


@given(st.integers(0, 10**6), st.integers(0, 200), st.sampled_from([1, 2, 4]))
def test_a_batch_depends_on_the_step_alone(first, later, processes):
    draws = Sampler(5, 8, 12).draws(first, 30, 9000, 1, 8)
    whole = [next(draws) for _ in range(later + 1)][-1]
    shares = [
        next(Sampler(5, 8, 12, number, processes).draws(first + later, 30, 9000, 1, 8)) for number in range(processes)
    ]
    for part in (0, 1):
        np.testing.assert_array_equal(np.concatenate([share[part] for share in shares]), whole[part])
