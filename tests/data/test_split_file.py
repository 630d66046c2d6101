"""A run records its split in split.csv, and that file repeats the split."""

import collections
import csv
import dataclasses
import shutil
import unicodedata

import numpy as np
import pytest

from coaching_jax.data.opening import open_source
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.split_file import encode_split
from coaching_jax.support.errors import UserError
from tests.making import write_data_set
from tests.running import QUICK, assert_same_bits, overrides, rows, run_here


def read(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))


def test_a_run_lists_every_image_without_the_withheld_labels_and_the_file_repeats_it(trained, tmp_path):
    listed = read(trained / "split.csv")
    counts = collections.Counter((row["part"], bool(row["label"])) for row in listed)
    assert counts == {("labeled", True): 40, ("unlabeled", False): 1060, ("validation", True): 197, ("test", True): 500}
    assert len({row["id"] for row in listed}) == len(listed)

    other_keys = overrides(data__split_seed=7, data__num_labeled=90, data__split_file=trained / "split.csv")
    run_here("train", *QUICK, *other_keys, f"--workdir={tmp_path}").json()
    assert_same_bits(trained, tmp_path)
    assert read(tmp_path / "split.csv") == listed


def test_a_file_of_that_name_is_not_overwritten(tmp_path):
    (tmp_path / "split.csv").write_text("mine")
    run_here("train", *QUICK, f"--workdir={tmp_path}").assert_refused("would overwrite")
    assert (tmp_path / "split.csv").read_text() == "mine"


def test_the_labeled_and_the_unlabeled_images_are_scored(trained):
    labeled, unlabeled = (run_here("evaluate", trained, f"--split={part}").json() for part in ("labeled", "unlabeled"))
    assert (labeled["examples"], labeled["loss"]) == (40, pytest.approx(rows(trained)[-1]["labeled_loss"]))
    assert unlabeled["examples"] == 1060 and 0.4 < unlabeled["top1"] < labeled["top1"]


def test_images_that_never_had_labels_cannot_be_scored(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 8), np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=[0, 1, 0, 1, -1, -1, -1, -1])
    data = overrides(data__path=tmp_path / "data.npz", data__num_labeled="all", data__num_validation=0, steps=1)
    run_here("train", "--config=digits:supervised", *data, "--config.augment.ops=none", f"--workdir={tmp_path}").json()
    run_here("evaluate", tmp_path, "--split=unlabeled").assert_refused("never had labels")


def written(settings, file, inception=False):
    source = open_source(settings, inception)
    file.write_bytes(encode_split(*source.listed))
    return source.summary


def given_back(file, path, inception=False):
    return open_source(DataSettings(path=str(path), image_size=8, split_file=str(file)), inception).summary


@pytest.fixture
def folders(tmp_path):
    data = write_data_set(tmp_path / "data")
    for part in ("train", "test"):
        (data / part / "red").rename(data / part / "=red, é")
    return DataSettings(path=str(data), image_size=8, num_labeled=6, num_validation=3)


def test_files_are_named_as_text_and_found_after_a_move_with_a_damaged_one_among_them(folders, tmp_path):
    damaged = min(tmp_path.glob("data/train/blue/*"))
    damaged.write_bytes(b"no image")
    summary = written(folders, tmp_path / "split.csv")
    listed = read(tmp_path / "split.csv")
    assert {row["label"] for row in listed} == {"", "blue", "green", "'=red, é"}
    assert not any(row["id"].startswith(("=", f"blue/{damaged.name}")) for row in listed)
    (tmp_path / "split.csv").write_text(unicodedata.normalize("NFD", (tmp_path / "split.csv").read_text()))
    assert given_back(tmp_path / "split.csv", shutil.move(tmp_path / "data", tmp_path / "moved")) == summary


def test_a_row_stands_for_a_range_of_records(folders, tmp_path):
    run_here("data", "shard", folders.path, f"--output={tmp_path / 'shards'}", "--shards=4").json()
    settings = dataclasses.replace(folders, path=str(tmp_path / "shards"), split="ordered")
    summary = written(settings, tmp_path / "split.csv", inception=True)
    end = summary.labeled + summary.unlabeled
    assert [(row["id"], row["part"]) for row in read(tmp_path / "split.csv")] == [
        ("train[0:6]", "labeled"),
        (f"train[6:{end}]", "unlabeled"),
        (f"train[{end}:{end + 3}]", "validation"),
        (f"test[0:{summary.test}]", "test"),
    ]
    assert given_back(tmp_path / "split.csv", settings.path, inception=True) == summary


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,part\ntrain[0:5000],labeled", "line 2: 'train.0:5000.' is not among the training images"),
        ("id,part\ntrain[0:50],labeled\ntrain[3],validation", "line 3: .* is in two parts"),
        ("id,part\ntrain[0],labled", "line 2: .* Did you mean 'labeled'"),
        ("id,part\ntrain[0],test", "line 2: .* the test images are another set"),
        ("id,part,label\ntrain[0],labeled,cat", "line 2: .* and not 'cat'"),
        ("id,part\ntrain[0],labeled", "leave out 9 of its 10 classes"),
        ("id,label\ntrain[0],0", "needs the columns id and part"),
        ("", "needs the columns id and part"),
    ],
)
def test_a_file_that_does_not_fit_the_data_is_refused(content, message, tmp_path):
    (tmp_path / "split.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        open_source(DataSettings(name="digits", image_size=8, split_file=str(tmp_path / "split.csv")))
