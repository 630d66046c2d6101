"""Inputs that users have reported against such tools, each with its right result."""

import contextlib
import dataclasses
import io
import json
import shutil
import tarfile

import numpy as np
import pytest

from coaching_jax.apps.fit import fitting
from coaching_jax.data.listing import Images, list_own_images, list_table
from coaching_jax.data.opening import open_roles, open_source
from coaching_jax.data.parts import ReadOptions
from coaching_jax.data.roles import open_to_score
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.table import USED, Role
from coaching_jax.sklearn import CoachingClassifier
from coaching_jax.support.errors import UserError
from tests.data import formats
from tests.data.exporting import put
from tests.data.formats import numbers_in, pixels_of, png
from tests.data.test_roles import PARTS
from tests.running import run_here


def source_of(path="", given=None, **keys):
    keys = {key: value if isinstance(value, int) else str(value) for key, value in keys.items()}
    return open_source(DataSettings(path=str(path), image_size=4, **keys), given=given)


def counts(path="", given=None, **keys):
    summary = source_of(path, given, **keys).summary
    return summary.labeled, summary.unlabeled, summary.validation, summary.test


def fit_counts(*images):
    table = list_table(Images(*images), needs_two_classes=True)
    return tuple(len(table.rows(role)) for role in (Role.LABELED, Role.UNLABELED, Role.TEST))


def only(*names):
    return {name: PARTS[name] for name in names}


def put_images(root, paths, first=0):
    for number, path in enumerate(paths, first):
        put(root / path, png(number))


def label_file(root, labels, header="path,label"):
    put_images(root, [f"{number}.png" for number in range(len(labels))])
    put(root / "labels.csv", "\n".join([header, *(f"{number}.png,{label}" for number, label in enumerate(labels))]))
    return root / "labels.csv"


@pytest.mark.parametrize("name", ["npz", "class_folders", "label_file", "parquet"])
def test_a_validation_part_is_scored_and_no_training_image_is_set_aside(name, tmp_path):
    source = source_of(formats.FORMATS[name].write(tmp_path, only("train", "validation")), num_validation=3)
    assert (source.summary.labeled, source.summary.validation) == (8, 2)
    assert numbers_in(source.evaluation_sets["validation"].collection.pixels) == [10, 11]


def test_shards_keep_every_part_and_test_images_never_choose_a_step(tmp_path):
    folders = formats.class_folders(tmp_path / "all", PARTS)
    run_here("data", "shard", folders, f"--output={tmp_path / 'shards'}").json()
    source = source_of(tmp_path / "shards", validation=tmp_path / "shards")
    assert sorted(numbers_in(source.evaluation_sets["validation"].collection.pixels)) == [10, 11]
    assert counts(tmp_path / "shards", unlabeled=tmp_path / "shards") == (8, 2, 2, 3)

    two = formats.class_folders(tmp_path / "two", only("train", "test"))
    run_here("data", "shard", two, f"--output={tmp_path / 'two_shards'}").json()
    classic = formats.classic_shards(tmp_path / "classic", only("train", "test"))
    for data in (two, tmp_path / "two_shards", formats.npz(tmp_path, only("train", "test"))):
        with pytest.raises(UserError, match="has no validation part"):
            counts(data, validation=data)
    for data, validation in ((two, two / "test"), (tmp_path / "shards", tmp_path / "shards@test"), (classic, classic)):
        with pytest.raises(UserError, match="never choose a step"):
            counts(data, validation=validation)
    assert counts(two, validation=two / "test", test="none") == (8, 0, 3, 0)
    assert counts(folders, test=folders / "valid", num_validation=2) == (6, 2, 2, 2)


def test_without_a_test_score_the_test_images_stay_out_unless_they_are_given_a_role(tmp_path, log):
    formats.class_folders(tmp_path, only("test") | {"train": [*PARTS["train"], (20, 0)]})
    assert counts(tmp_path, unlabeled=tmp_path, test="none") == (8, 0, 0, 0)
    assert counts(tmp_path, unlabeled=tmp_path / "test", test="none") == (9, 3, 0, 0)
    copy = shutil.copytree(tmp_path / "test", tmp_path / ".copy")
    assert counts(tmp_path, validation=copy, test="none") == (8, 0, 3, 0)
    (tmp_path / "test/empty class").mkdir()
    assert counts(tmp_path, test="none") == (9, 0, 0, 0) and "test is not read" in log.text


@pytest.mark.parametrize("keys", ["X_valid y_valid", "valid_images valid_labels", "dev_x dev_y"])
def test_a_validation_part_may_have_any_usual_name(keys):
    validation = zip(keys.split(), (pixels_of(PARTS["validation"]), [0, 1]), strict=True)
    assert counts(given=formats.python_arrays(None, only("train")) | dict(validation), num_validation=3) == (8, 0, 2, 0)


def test_test_files_in_a_label_file_or_in_the_pool_are_left_out_and_counted(tmp_path):
    formats.class_folders(tmp_path, only("train", "test", "unlabeled"))
    shutil.copy(tmp_path / "test/0/00.png", tmp_path / "unlabeled/renamed.png")
    rows = [f"{file.relative_to(tmp_path)},{file.parent.name}" for file in tmp_path.glob("t*/*/*")]
    put(tmp_path / "noisy.csv", "\n".join(["path,label", *rows]))
    source = source_of(tmp_path / "noisy.csv", test=tmp_path / "test", unlabeled=tmp_path)
    assert sorted(numbers_in(source.resident)) == [*range(8), 30, 31]
    assert source.summary.skipped == {"test and labeled": 3, "test and unlabeled": 1, "not an image": 1}
    assert fit_counts(tmp_path / "noisy.csv", tmp_path, tmp_path / "test") == (8, 2, 3)
    assert counts(tmp_path, unlabeled=tmp_path / "test") == (8, 2, 0, 3)
    with pytest.raises(UserError, match="never learned from"):
        counts(tmp_path / "train", test=tmp_path / "train")


def test_the_shards_of_a_pool_leave_out_the_held_out_parts_of_their_source(tmp_path):
    root = formats.class_folders(tmp_path / "set", PARTS)
    report = run_here("data", "shard", root, "--unlabeled", f"--output={tmp_path / 'pool'}").json()
    assert (report["train"]["images"], report["skipped"]) == (10, {"test and unlabeled": 5})


def test_the_presets_own_folder_is_found_in_a_directory_of_data_sets(tmp_path):
    formats.parquet(tmp_path / "other", only("train"))
    put(tmp_path / "stl10.tar", b"")
    formats.stl10(tmp_path / "stl10", only("train", "test", "unlabeled"))
    assert counts(tmp_path, name="stl10") == (8, 2, 0, 3)


def test_training_images_that_are_set_aside_do_not_return_through_the_pool(tmp_path):
    source = source_of(label_file(tmp_path, "ababab"), unlabeled=tmp_path, num_validation=2)
    assert len(source.resident) == 4


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("split", "train val TEST"),
        ("Subset", "training dev testing"),
        ("data set", "train valid test"),
        ("Usage", "Training val PublicTest"),
        ("split_1", "train2017 val2017 test2017"),
        ("mode", "train val test"),
    ],
)
@pytest.mark.parametrize("given", ["labels.csv", "."])
def test_a_column_gives_the_parts(column, values, given, tmp_path):
    train, validation, test = values.split()
    cells = [f"{label},{part}" for part in (train, train, train, validation, test, test) for label in "ab"]
    label_file(tmp_path, cells, f"path,label,{column}")
    assert counts(tmp_path / given) == (6, 0, 2, 4)
    assert fit_counts(tmp_path / given) == (8, 0, 4)


def test_other_columns_of_parts(tmp_path, log):
    assert counts(label_file(tmp_path, ["a,False", "b,False", "a,True"], "path,label,is_valid")) == (2, 0, 1, 0)
    file = label_file(tmp_path, ["a,", "b,train", "a,holdout"], "path,label,split")
    assert counts(file) == (2, 0, 0, 0) and "labels.csv@holdout is not read" in log.text
    assert counts(file, test=f"{file}@holdout") == (2, 0, 0, 1)
    assert "labels.csv@train is not read" in open_to_score(f"{file}@holdout", ReadOptions()).warnings[0]
    with pytest.raises(UserError, match="Its parts are: 0, 1"):
        counts(label_file(tmp_path, ["a,0", "b,1"], "path,label,split"))
    table = formats.dataset_dict(tmp_path, only("train"))["train"].add_column("split", ["train"] * 6 + ["test"] * 2)
    assert counts(given=table) == (6, 0, 0, 2)
    table = table.remove_columns("split").add_column("Set", ["train", "Train", None] * 2 + ["val", "valid"])
    assert counts(given=table) == (6, 0, 2, 0)


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("is_test", "0 0 0 1", (3, 0, 0, 1)),
        ("is_training_image", "1 1 0 0", (2, 0, 0, 2)),
        ("is_valid", "True True True False", (4, 0, 0, 0)),
        ("set", "train train other test", (2, 0, 0, 1)),
        ("set,split", "test,train train,train train,val train,test", (2, 0, 1, 1)),
        ("stage", "larva adult dev adult", (4, 0, 0, 0)),
        ("vehicle", "train bus train test", (4, 0, 0, 0)),
    ],
)
def test_a_column_gives_the_parts_only_where_it_is_about_them(columns, cells, expected, tmp_path):
    rows = [f"{label},{cell}" for label, cell in zip("abab", cells.split(), strict=True)]
    assert counts(label_file(tmp_path, rows, f"path,label,{columns}")) == expected


def test_columns_that_leave_the_parts_in_doubt_are_refused(tmp_path):
    with pytest.raises(UserError, match="Both 'is_val' and 'is_test'"):
        counts(label_file(tmp_path, ["a,0,0", "b,0,0", "a,1,0", "b,0,1"], "path,label,is_val,is_test"))
    label_file(tmp_path, ["a,test", "b,test"], "path,label,split")
    with pytest.raises(UserError, match="No training data"):
        counts(tmp_path)


@pytest.mark.slow
def test_tfds_splits(tmp_path, log):
    stl = formats.tfds(tmp_path / "stl", only("train", "test", "unlabeled") | {"extra": [(40, 0), (41, 1), (42, 1)]})
    assert counts(stl) == counts(stl, unlabeled=stl) == (8, 2, 0, 3) and "@extra is not read" in log.text
    assert counts(stl, unlabeled=f"{stl}@extra") == (8, 5, 0, 3)
    assert counts(stl, validation=f"{stl}@extra") == (8, 2, 3, 3)
    assert counts(f"{stl}@extra") == (3, 2, 0, 3)
    (pool,) = open_roles(DataSettings(name="digits", unlabeled=str(stl))).unlabeled
    assert len(pool) == 2
    with pytest.raises(UserError, match="Did you mean 'extra'"):
        counts(f"{stl}@extr")

    secret = formats.tfds(tmp_path / "secret", only("train", "validation") | {"test": [(20, None), (21, None)]})
    assert numbers_in(source_of(secret).evaluation_sets["test"].collection.pixels) == [10, 11]


def test_tiny_imagenet(tmp_path):
    training = [f"train/{name}/images/{name}_{number}.JPEG" for name in ("n01", "n02") for number in range(2)]
    put_images(tmp_path, [*training, "val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG"])
    assert counts(tmp_path) == (4, 3, 0, 0)
    put(tmp_path / "val/val_annotations.txt", "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t5\t7\t60\t63\n")
    assert counts(tmp_path) == (4, 1, 2, 0) and fit_counts(tmp_path) == (4, 1, 2)
    assert source_of(tmp_path).evaluation_sets["validation"].collection.labels.tolist() == [0, 1]


def test_class_folders_inside_a_folder_called_images_are_found(tmp_path):
    put_images(tmp_path, [f"{part}/images/{name}/0.png" for part in ("train", "test") for name in "ab"])
    assert counts(tmp_path) == (2, 0, 0, 2)


@pytest.mark.parametrize("placeholder", ["0", "cat", "-1", "unknown", ""])
def test_test_labels_that_are_all_one_placeholder_are_not_scored(placeholder, tmp_path):
    put_images(tmp_path, [f"images/{number}.png" for number in range(8)])
    put(tmp_path / "train.csv", "id,label\n0,0\n1,cat\n2,0\n3,cat")
    put(tmp_path / "test.csv", "id,label\n" + "".join(f"{number},{placeholder}\n" for number in range(4, 8)))
    assert counts(tmp_path) == (4, 4, 0, 0) and fit_counts(tmp_path) == (4, 4, 0)
    with pytest.raises(UserError, match=r"placeholder|No image in|training did not"):
        counts(tmp_path / "train.csv", test=tmp_path / "test.csv")


def test_placeholders_in_arrays_and_a_real_folder_of_one_class(tmp_path):
    parts = only("train") | {"test": [(number, 0) for number in (20, 21, 22)]}
    assert counts(formats.npz(tmp_path, parts)) == (8, 3, 0, 0)
    assert counts(formats.class_folders(tmp_path / "folders", parts)) == (8, 0, 0, 3)


def test_parts_are_found_or_refused_but_never_taken_for_classes(tmp_path):
    root = formats.class_folders(tmp_path / "a", only("train", "test", "unlabeled"))
    (root / "train").rename(root / "labeled")
    assert counts(root) == (8, 2, 0, 3) and fit_counts(root) == (8, 2, 3)
    (root / "labeled").rename(root / "seen")
    put_images(tmp_path / "b", ["cat/0.png", "dog/0.png", "test/0.png"])
    put_images(tmp_path / "c", [f"{name}/{part}/0.png" for name in ("cat", "dog") for part in ("train", "test")])
    put_images(tmp_path / "d", ["cat/0.png", "dog/0.png", "test_images/0.png"])
    put_images(tmp_path / "e", [f"labeled/{part}/{name}/0.png" for name in "ab" for part in ("train", "test")])
    put_images(tmp_path / "e", ["unlabeled/0.png"], first=9)
    reasons = dict.fromkeys("abd", "or the test part") | dict.fromkeys("ce", "holds parts of its own")
    for folder, words in reasons.items():
        for read in (counts, fit_counts):
            with pytest.raises(UserError, match=words):
                read(tmp_path / folder)


BLANKS = [-1, -1.0, "-1", None, float("nan"), "", "None", "n/a", "unlabeled"]


@pytest.mark.parametrize("blank", BLANKS, ids=repr)
def test_one_rule_says_what_no_label_is(blank, tmp_path):
    labels = ["a", "b", "a", "b", blank]
    pixels = pixels_of([(number, 0) for number in range(5)])
    assert counts(label_file(tmp_path, labels)) == counts(given=(pixels, labels)) == (4, 1, 0, 0)
    assert fit_counts(tmp_path / "labels.csv") == fit_counts((pixels, labels)) == (4, 1, 0)


def test_the_estimator_follows_that_rule():
    labels = np.array(["a", "b", *BLANKS], object)
    assert CoachingClassifier(steps=1).fit(np.eye(len(labels)), labels).classes_.tolist() == ["a", "b"]


def test_labels_in_a_column_are_read_and_one_hot_rows_are_refused():
    pixels = pixels_of([(number, 0) for number in range(3)])
    assert fit_counts((pixels, np.array([[0], [1], [-1]]))) == fit_counts((pixels, [[0], [1], [-1]])) == (2, 1, 0)
    with pytest.raises(UserError, match="one class for each image"):
        fit_counts((pixels, np.eye(3)))


@pytest.mark.parametrize(
    "labels", [np.float32([0, 1, np.nan]), [0.0, 1.0, None], np.ma.masked_equal([0, 1, 7], 7)], ids=repr
)
def test_a_missing_number_does_not_change_the_names_of_the_others(labels):
    pair = (pixels_of(PARTS["test"]), labels)
    assert source_of(given=pair).summary.classes == list(list_table(Images(pair)).classes) == ["0", "1"]


@pytest.mark.parametrize("stand_in", ["NA", -100, -999])
def test_another_programs_missing_number_is_refused_among_numbers(stand_in, tmp_path, log):
    pair = (pixels_of(PARTS["test"]), [0, 1, stand_in])
    for read in (lambda: counts(given=pair), lambda: fit_counts(pair), lambda: counts(label_file(tmp_path, pair[1]))):
        with pytest.raises(UserError, match=f"holds {stand_in} among numbers"):
            read()
    assert counts(label_file(tmp_path, ["EU", "SA", stand_in])) == (3, 0, 0, 0)
    assert f"'{stand_in}' is taken for a class" in log.text


def test_255_is_refused_only_where_it_looks_like_a_cast_minus_one(tmp_path):
    pixels = np.arange(256, dtype=np.uint8).reshape(-1, 1, 1) * np.ones((1, 4, 4), np.uint8)
    with pytest.raises(UserError, match="as if -1 had been cast"):
        counts(label_file(tmp_path, [0, 1, 2, 255]))
    for cast in (np.uint8([0, 1, 2, 255]), np.uint16([0, 1, 2, 65535]), [0, 1, 2, 255]):
        for read in (
            lambda pair: counts(given=pair),
            fit_counts,
            lambda pair: CoachingClassifier().fit(np.eye(4), pair[1]),
        ):
            with pytest.raises(ValueError, match="as if -1 had been cast"):
                read((pixels[:4], cast))
    for real in (np.arange(256, dtype=np.uint8), np.uint8([0, 128, 255]), np.uint8([0, 255]), np.int64([0, 1, 255])):
        assert source_of(given=(pixels[: len(real)], real)).summary.classes[-1] == "255"


def test_a_number_that_lost_its_zero_is_refused(tmp_path):
    with pytest.raises(UserError, match="is '2' the class '02'"):
        counts(label_file(tmp_path, ["'01", "'01", "'02", "2"]))
    with pytest.raises(UserError, match="the class '02'"):
        counts(label_file(tmp_path, ["'01", "'02", "'2"]))
    with pytest.raises(UserError, match=r"is '0\.5' the class '0\.50'"):
        counts(label_file(tmp_path, ["0.50", "0.25", "0.5"]))
    with pytest.raises(UserError, match="is '7' the class '007'"):
        fit_counts((pixels_of(PARTS["test"]), ["007", "1", 7]))
    assert source_of(label_file(tmp_path, ["'01", "01", "10", "0"])).summary.classes == ["0", "01", "10"]


@pytest.mark.parametrize("name", ["idx", "parquet", "classic_shards"])
def test_only_the_classes_that_exist_are_learned(name, tmp_path):
    parts = {part: [(number, label + 1) for number, label in PARTS[part]] for part in ("train", "test")}
    source = source_of(formats.FORMATS[name].write(tmp_path, parts))
    assert source.summary.classes == ["1", "2"]
    assert source.evaluation_sets["test"].collection.labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize("key", ["x_test", "val_images", "unlabeled"])
@pytest.mark.parametrize(("scale", "shift", "words"), [(1 / 255, 0, "from 0 to 1,"), (2, -255, "from -255 to 255,")])
def test_floats_on_two_scales_are_refused_with_both_ranges(key, scale, shift, words):
    images = np.linspace(0, 255, 64).reshape(4, 4, 4)
    data = {"x_train": images, "y_train": [0, 1, 0, 1], key: images * scale + shift}
    data |= {"x_test": {"y_test": [0, 1, 0, 1]}, "val_images": {"val_labels": [0, 1, 0, 1]}}.get(key, {})
    with pytest.raises(UserError, match=f"{words} and those of data from 0 to 255"):
        counts(given=data)


@pytest.mark.parametrize(
    ("training", "test", "is_refused"),
    [
        ((0.0, 1.0), (-0.42, 2.82), True),  # standardized
        ((0.0, 16.0), (0.0, 1.0), True),
        ((0, 255), (0, 1), True),
        ((0.0, 1.0), (0, 1), True),
        ((0, 4095), (0, 255), True),  # only the second would be taken for 8 bits
        ((0.0, 16.0), (0, 16), True),
        ((0.0, 1.0), (0, 255), False),
        ((3.0, 250.0), (0, 255), False),
        ((-2.1, 2.6), (-1.8, 2.2), False),
    ],
)
def test_other_pairs_of_scales(training, test, is_refused):
    x_train, x_test = (np.resize(levels, (2, 3, 3)) for levels in (training, test))
    data = {"x_train": x_train, "y_train": [0, 1], "x_test": x_test, "y_test": [1, 0]}
    with pytest.raises(UserError, match="Scale both alike") if is_refused else contextlib.nullcontext():
        assert counts(given=data) == (2, 0, 0, 2)


@pytest.mark.parametrize("shape", [(3, 16, 12), (1, 12, 16), (4, 8, 8), (5, 16, 12)])
def test_channels_first_are_refused_at_any_shape(shape):
    with pytest.raises(UserError, match="channels must come last"):
        counts(given=(np.zeros((30, *shape), np.uint8), np.arange(30) % 2))


@pytest.mark.parametrize("empty", [0, 1])
def test_a_tar_with_no_members_is_named_and_passed_over(empty, tmp_path, log):
    for number in range(2):
        with tarfile.open(tmp_path / f"{number:05d}.tar", "w") as archive:
            if number != empty:
                member = tarfile.TarInfo("0.png")
                member.size = len(png(40))
                archive.addfile(member, io.BytesIO(png(40)))
    assert counts(given=formats.python_arrays(None, only("train")), unlabeled=tmp_path) == (8, 1, 0, 0)
    assert f"0000{empty}.tar has no images, and is passed over" in log.text


@pytest.mark.parametrize(
    "start", ["/data/upload/1/", "upload/1/", "/upload/12/", "http://localhost:8080/data/upload/3/", ""]
)
def test_label_studios_renamed_uploads_are_found_where_only_one_fits(start, tmp_path):
    put_images(tmp_path, ["photos/leaf (4).jpg", "photos/leaf 5, é.jpg"])
    tasks = [
        {"image": f"{start}0a1b2c3d-leaf_4.jpg", "choice": "a"},
        {"image": f"{start}9f8e7d6c-leaf_5_é.jpg", "choice": "b"},
    ]
    put(tmp_path / "tasks.json", json.dumps(tasks))
    assert numbers_in(source_of(tmp_path / "tasks.json").resident) == [0, 1]
    put_images(tmp_path, ["photos/leaf_4.jpg"])
    with pytest.raises(UserError, match=r"could be photos/leaf \(4\).jpg or photos/leaf_4.jpg"):
        counts(tmp_path / "tasks.json")


def test_label_studios_project_number_does_not_choose_a_class_folder(tmp_path):
    put_images(tmp_path, ["1/leaf.jpg", "2/leaf.jpg"])
    put(tmp_path / "tasks.json", json.dumps([{"image": "/data/upload/1/0a1b2c3d-leaf.jpg", "choice": "a"}]))
    with pytest.raises(UserError, match=r"could be 1/leaf\.jpg or 2/leaf\.jpg"):
        counts(tmp_path / "tasks.json")


@pytest.mark.parametrize("cell", ["[0]", '"[0, 1]"', "[]", "['cat']"])
def test_a_list_in_a_cell_is_no_class(cell, tmp_path):
    with pytest.raises(UserError, match=r"line 3: .* is a list"):
        counts(label_file(tmp_path, ["a", cell]))


def test_fiftyones_lists_give_the_names_of_the_classes(tmp_path):
    put_images(tmp_path, [f"data/{name}.png" for name in "wxyz"])
    labels = {"w": [0], "x": [{"label": 1, "confidence": 0.9}], "y": ["dog"], "z": []}
    put(tmp_path / "labels.json", json.dumps({"classes": ["dog", "cat"], "labels": labels}))
    summary = source_of(tmp_path).summary
    assert (summary.classes, summary.labeled_per_class, summary.unlabeled) == (["cat", "dog"], [1, 2], 1)
    put(tmp_path / "labels.json", json.dumps({"classes": ["dog", "cat"], "labels": labels | {"z": [0, 1]}}))
    with pytest.raises(UserError, match="only one"):
        counts(tmp_path)


def test_repeated_flags_are_all_read_or_refused(tmp_path, monkeypatch):
    def record_and_stop(arguments, listed):
        assert [len(listed.table.rows(role)) for role in USED] == [4, 4, 4]
        record = {"fit": arguments.images.to_record(), "data": dataclasses.asdict(DataSettings()), "split": {}}
        put(tmp_path / "fit/config.json", json.dumps(record))
        return {"verdict": {"text": "listed"}}

    monkeypatch.setattr(fitting, "fit", record_and_stop)
    flags = []
    for number, flag in enumerate(("labeled", "unlabeled", "test") * 2):
        put_images(tmp_path / str(number), ["a/0.png", "b/0.png"], first=10 * number)
        flags.append(f"--{flag}={tmp_path / str(number)}")
    assert run_here("fit", *flags, f"--workdir={tmp_path / 'fit'}").stdout == "listed\n"
    assert len(list_own_images(str(tmp_path / "fit"))) == 12
    run_here("evaluate", tmp_path / "fit", *flags[2::3]).assert_refused("--test", "twice")
    twice = [f"--config.data.unlabeled={tmp_path / name}" for name in "14"]
    run_here("train", "--config=digits", *twice, f"--workdir={tmp_path / 'run'}").assert_refused("twice")
    assert "columns are not used" in run_here("data", "check", tmp_path / "0", "--label-column=kind").stderr
