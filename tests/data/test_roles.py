"""Every command gives the same images the same roles, in every format, and no test image is learned from."""

import contextlib
import io
import itertools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

import coaching_jax
from coaching_jax.data.collection import Arrays
from coaching_jax.data.listing import Images, list_table
from coaching_jax.data.opening import open_source, open_test
from coaching_jax.data.parts import ReadOptions
from coaching_jax.data.roles import Roles, open_to_score
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import DataSettings, Framing
from coaching_jax.data.streamed import StreamedSource
from coaching_jax.data.table import Role
from tests.data import formats
from tests.data.exporting import put
from tests.data.formats import FORMATS, numbers_in
from tests.making import encoded, photo
from tests.running import assert_same_bits, run_here


@st.composite
def datasets(draw, format):
    """Returns parts that the format can hold, and the same with a copy of each held-out part's image in the others."""
    classes = draw(st.lists(st.integers(0, 4), min_size=2, max_size=3, unique=True))
    numbers = iter(draw(st.permutations(range(60))))

    def images(certain, possible, count):
        labels = certain + draw(st.lists(st.sampled_from(possible), min_size=count, max_size=count))
        return [(next(numbers), label) for label in draw(st.permutations(labels))]

    parts = {}
    missing = draw(st.sets(st.sampled_from(format.parts[1:]), max_size=1))
    for part in sorted(set(format.parts[1:]) - missing):
        count = draw(st.integers(0, 3))
        parts[part] = images([None], [None], count) if part == "unlabeled" else images(classes, classes, count)
    can_leak = not format.is_sharded
    leaks = [draw(st.sampled_from(parts[part])) for part in ("validation", "test") if part in parts and can_leak]
    possible = [*classes, None] if format.has_blank_labels else classes
    parts["train"] = images(classes, possible, 10 - len(classes) - len(leaks))  # CIFAR-10 has five equal files

    written = parts | {"train": draw(st.permutations(parts["train"] + leaks))}
    if "unlabeled" in parts:
        written["unlabeled"] = parts["unlabeled"] + [(number, None) for number, _ in leaks]
    if "validation" in parts and "test" in parts and can_leak:
        written["validation"] = parts["validation"] + parts["test"][:1]
    return parts, written


def expected_roles(parts, names):
    roles = {
        role: sorted((number, names[label]) for number, label in parts.get(part, ()) if label is not None)
        for role, part in (("labeled", "train"), ("validation", "validation"), ("test", "test"))
    }
    everything = [image for images in parts.values() for image in images]
    return roles | {"unlabeled": sorted((number, None) for number, label in everything if label is None)}


def contents(collection, indices=None):
    decoded = collection.decoded(Framing(4), indices)
    names = [decoded.classes[label] if label >= 0 else None for label in decoded.labels]
    return sorted(zip(numbers_in(decoded.pixels), names, strict=True), key=lambda image: image[0])


def drawn_from_device(source):
    """Returns the labeled images with their classes, and the unlabeled images, of more than an epoch."""
    fed = next(source.feed(Sampler(0, 16, 32), 0))
    batch = source.assemble(source.resident, fed)
    classes = np.array(source.summary.classes)[batch.labels]
    return set(zip(numbers_in(batch.labeled), classes, strict=True)), set(numbers_in(batch.unlabeled))


def drawn_from_stream(source):
    """Returns all the images that a stream fetches in more than an epoch. TensorFlow would only decode them."""
    with contextlib.closing(source.fetch(Sampler(0, 16, 32), 0)) as steps:
        return set(numbers_in(np.array([as_small_array(content) for content in set(next(steps).contents)])))


def as_small_array(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB").resize((1, 1)))


def check_train(data, expected, **keys):
    is_path = isinstance(data, Path)
    settings = DataSettings(path=str(data) * is_path, image_size=4, **keys)
    source = open_source(settings, given=None if is_path else data)
    pool = {number for number, _ in expected["labeled"] + expected["unlabeled"]}
    assert drawn_from_device(source) == (set(expected["labeled"]), pool)
    roles, _ = source.listed
    if not isinstance(roles.labeled[0], Arrays):
        assert drawn_from_stream(StreamedSource(roles, settings, inception=True)) == pool
    for role in ("validation", "test"):
        found = source.evaluation_sets.get(role)
        assert (contents(found.collection, found.indices) if found else []) == expected[role]


def check_fit(data, expected):
    """A fit chooses no step. It learns from a validation part if it has a test part, and else scores it."""
    table = list_table(Images(data), needs_two_classes=True)
    learned = expected["labeled"] + (expected["validation"] if expected["test"] else [])
    assert sorted(set(contents(table, table.rows(Role.LABELED)))) == sorted(learned)
    assert contents(table, table.rows(Role.TEST)) == (expected["test"] or expected["validation"])
    assert {number for number, _ in contents(table, table.rows(Role.LABELED, Role.UNLABELED))} == {
        number for number, _ in learned + expected["unlabeled"]
    }


def check_evaluate(path, expected):
    own = open_test(DataSettings(path=str(path)), tuple({name for _, name in expected["labeled"]}))
    assert (contents(own) if own else []) == expected["test"]
    if expected["test"] or expected["validation"]:
        assert contents(open_to_score(path, ReadOptions())) == (expected["test"] or expected["validation"])


def check_data_check(path, expected):
    """It reports on the parts as they are stored, and counts the images that two of them share."""
    with mock.patch.object(Roles, "log", autospec=True) as log:
        report = run_here("data", "check", path).json()
    (roles,) = log.call_args.args
    for role, parts in roles.by_role().items():
        assert sorted(image for part in parts for image in contents(part)) == expected[role]
        part = report.get("train" if role == "labeled" else role, {"images": 0})
        assert part["images"] == len(expected[role])
        for name, count in part.get("per_class", {}).items():
            assert count == sum(label == name for _, label in expected[role])
    for role, other in itertools.permutations(report, 2):
        if f"also_in_{other}" in report[role]:
            ours, theirs = ([n for n, _ in expected[name.replace("train", "labeled")]] for name in (role, other))
            assert report[role][f"also_in_{other}"]["count"] == sum(number in theirs for number in ours)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "tfds")) for name in FORMATS])
@settings(max_examples=4, phases=[Phase.generate])
@given(st.data())
def test_every_command_gives_the_same_images_the_same_roles(name, drawing):
    format = FORMATS[name]
    parts, written = drawing.draw(datasets(format))
    if name == "tfds" and "test" not in parts and "validation" in parts:  # that would be scored as the test set
        del parts["validation"], written["validation"]
    expected = expected_roles(parts, format.classes)
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder, "data set [1]")).mkdir()
        data = format.write(root, written)
        check_train(data, expected)
        check_train(data, expected | {"test": []}, test="none")
        check_fit(data, expected)
        if isinstance(data, Path):
            check_evaluate(data, expected)
            check_data_check(data, expected_roles(written, format.classes))
            shards = Path(folder, "shards")
            run_here("data", "shard", data, f"--output={shards}").json()
            for check in (check_train, check_fit, check_evaluate, check_data_check):
                check(shards, expected)


def test_class_folders_an_npz_file_and_parquet_train_the_same_weights(tmp_path):
    import datasets

    names = ["cat", "dog", "eel"]
    arrays = {"classes": names}
    for seed, (part, count) in enumerate({"train": 6, "validation": 2, "test": 2}.items()):
        photos = [photo(100 * seed + index, (8, 8)) for index in range(3 * count)]
        labels = np.repeat(range(3), count)
        for index, (image, label) in enumerate(zip(photos, labels, strict=True)):
            put(tmp_path / f"folders/{part}/{names[label]}/{index:02d}.png", encoded(image, "PNG"))
        arrays |= {f"{part}_images": np.stack(photos), f"{part}_labels": labels}
        features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=names[::-1])})
        table = datasets.Dataset.from_dict({"img": photos, "kind": 2 - labels}, features)
        table.to_parquet(tmp_path / f"parquet/{part}/0000.parquet")
    np.savez(tmp_path / "arrays.npz", **arrays)

    config = coaching_jax.get_config("digits")
    config.update_from_flattened_dict({"steps": 4, "data.num_labeled": 6, "augment.ops": "none"})
    results = []
    for name in ("folders", "arrays.npz", "parquet"):
        config.data.path = str(tmp_path / name)
        results.append(coaching_jax.train(config, tmp_path / f"run_{name}"))
        assert_same_bits(tmp_path / "run_folders", tmp_path / f"run_{name}")
    assert results[0] == results[1] == results[2] and results[0]["validation"]["examples"] == 6
    score = run_here("evaluate", tmp_path / "run_parquet", "--split=validation").json()
    assert score["loss"] == pytest.approx(results[0]["validation"]["loss"])


PARTS = {
    "train": [(number, number % 2) for number in range(8)],
    "validation": [(10, 0), (11, 1)],
    "test": [(20, 0), (21, 1), (22, 1)],
    "unlabeled": [(30, None), (31, None)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["class_folders", "parquet", "stl10"])
def test_a_stream_draws_the_whole_pool_and_no_test_image(name, tmp_path):
    parts = {part: PARTS[part] for part in FORMATS[name].parts}
    parts |= {"train": [*PARTS["train"], (20, 0)], "unlabeled": [(21, None), *PARTS["unlabeled"]]}
    more = formats.class_folders(tmp_path / "more", {"unlabeled": [(40, None)]})
    (tmp_path / "data").mkdir()
    data = FORMATS[name].write(tmp_path / "data", parts)
    source = open_source(DataSettings(path=str(data), unlabeled=str(more), image_size=4), inception=True)
    fed = next(source.feed(Sampler(0, 8, 11), 0))
    assert sorted(numbers_in(fed["unlabeled"])) == [*range(8), 30, 31, 40]
    assert sorted(zip(numbers_in(fed["labeled"]), fed["labels"].tolist(), strict=True)) == PARTS["train"]
