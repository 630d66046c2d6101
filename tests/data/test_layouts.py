"""Data sets as other tools export them, and label files however they were saved."""

import csv
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coaching_jax.data.listing import Images, list_table
from coaching_jax.data.table import Role
from coaching_jax.support.errors import UserError
from tests.data.exporting import LAYOUTS, put, put_all
from tests.data.reading import read_part
from tests.making import COLOURS, encoded, tinted
from tests.running import run_here

CLASSES = ["cat", "great dane", "7", "Ärger", "写真", "a,b", "it's", "<b>", "R&D", "test tube", "train"]


@st.composite
def tables(draw):
    classes = draw(st.lists(st.sampled_from(CLASSES), min_size=2, max_size=4, unique=True))
    labels = {
        "train": classes + draw(st.lists(st.sampled_from([*classes, None]), max_size=6)),
        "test": classes + draw(st.lists(st.sampled_from(classes), max_size=2)),
    }
    parts = {}
    for part in labels:
        stems = st.text("ab1 _-.,'é写&", min_size=1, max_size=4).map(lambda middle: f"x{middle}x")
        names = draw(st.lists(stems, min_size=len(labels[part]), max_size=len(labels[part]), unique=True))
        suffixes = draw(st.lists(st.sampled_from([".jpg", ".PNG"]), min_size=len(names), max_size=len(names)))
        names = [f"{name}{number}" for number, name in enumerate(names)]  # Label Studio drops their punctuation
        pairs = zip(names, suffixes, labels[part], strict=True)
        parts[part] = {name + suffix: (f"{part} {name}".encode(), label) for name, suffix, label in pairs}
    return parts


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(tables())
def test_any_table_is_read_back_from_any_layout(layout, parts):
    with tempfile.TemporaryDirectory() as folder:
        LAYOUTS[layout](Path(folder), parts)
        table = list_table(Images(folder), needs_two_classes=True)
        found = [
            (table.roles[row] == Role.TEST, content, table.classes[label] if label >= 0 else None)
            for row, (content, label) in enumerate(zip(table.read(range(len(table))), table.labels, strict=True))
        ]
    expected = [(part == "test", *image) for part, images in parts.items() for image in images.values()]
    assert sorted(found) == sorted(expected)


@pytest.mark.slow
def test_layouts_that_order_the_images_otherwise_give_the_same_model(fit, tmp_path):
    def images(labeled, unlabeled, seed):
        kinds = [(name, name if index < labeled else None) for name in COLOURS for index in range(labeled + unlabeled)]
        contents = [(encoded(tinted(COLOURS[name], seed + n)), label) for n, (name, label) in enumerate(kinds)]
        return {f"{7 * number % 23}.jpg": image for number, image in enumerate(contents)}

    parts, models = {"train": images(2, 4, 0), "test": images(2, 0, 50)}, {}
    for name in ("plain", "label_studio_csv"):
        LAYOUTS[name](tmp_path / name, parts)
        result = fit(tmp_path / name, tmp_path / f"{name}_fit")
        assert "6 labeled, 12 unlabeled, 0 validation, 6 test" in result.stderr, name
        models[name] = (tmp_path / f"{name}_fit/model.safetensors").read_bytes()
    assert models["label_studio_csv"] == models["plain"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    put_all(folder, dict.fromkeys(("é 0.jpg", "1;,.jpg", "2.jpg"), (b"", None)))
    return folder


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "mac-roman"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
@settings(max_examples=150)
def test_a_label_file_is_read_the_same_however_it_was_saved(folder, encoding, ending, separator, quoting, is_ours):
    rows = [("path", "label"), ("é 0.jpg", "forêt"), ("1;,.jpg", 'the "sea", calm'), ("2.jpg", "")]
    if is_ours:
        rows[3] = ("2.jpg", "forêt")
        more = [
            ("confidence", "reviewed", "suggested"),
            ("", "yes", "forêt"),
            ("0,9", "x", rows[2][1]),
            (0.5, "no", "forêt"),
        ]
        rows = [(*row, *cells) for row, cells in zip(rows, more, strict=True)]
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(rows)
    put(folder / "labels.csv", text.getvalue().encode(encoding))
    if not encoding.startswith("utf-8"):
        with pytest.raises(UserError, match="UTF-8"):
            read_part(folder / "labels.csv")
        return
    table = read_part(folder / "labels.csv")
    assert table.classes == ("forêt", 'the "sea", calm')
    assert dict(zip(table.paths, table.labels.tolist(), strict=True)) == {"é 0.jpg": 0, "1;,.jpg": 1, "2.jpg": -1}


def test_an_ambiguous_layout_names_what_settles_it(tmp_path):
    put_all(tmp_path / "set", {f"{number}.jpg": (encoded(tinted("red", number)), None) for number in range(2)})
    put(tmp_path / "set/labels.csv", "photo,kind,place\n0.jpg,a,x\n1.jpg,b,x\n")
    check = ["data", "check", tmp_path / "set"]
    run_here(*check).assert_refused("--path-column")
    run_here(*check, "--path-column=photo").assert_refused("'kind', 'place'", "--label-column")
    assert run_here(*check, "--path-column=photo", "--label-column=kind").json()["train"]["per_class"] == {
        "a": 1,
        "b": 1,
    }
    put(tmp_path / "set/tasks.json", json.dumps([{"image": "0.jpg", "choice": {"choices": ["a", "b"]}}]))
    run_here("data", "check", tmp_path / "set/tasks.json").assert_refused("only one")


def test_a_mistake_in_the_names_or_the_label_file_is_refused_without_jax(tmp_path):
    put_all(
        tmp_path, dict.fromkeys(("0.jpg", "1.jpg", "set/a/0.jpg", "set/b\nc/0.jpg", "one/train/a/0.jpg"), (b"", None))
    )
    (tmp_path / "one/train/b").mkdir()
    files = {"cased": "0.jpg,Cat\n1.jpg,cat", "missing": "0.jpg,a\n9.jpg,b", "twice": "0.jpg,a\n0.jpg,b"}
    for name, rows in files.items():
        put(tmp_path / f"{name}.csv", f"path,label\n{rows}\n")
    commands = [["fit", f"--labeled={name}", "--workdir=new"] for name in (*(f"{name}.csv" for name in files), "set")]
    commands += [
        ["evaluate", ".", "--test=cased.csv"],
        ["train", "--config=digits", "--config.data.path=one", "--workdir=new"],
        ["distill", ".", "--labeled=cased.csv", "--workdir=new"],
        ["suggest", "--unlabeled=set", "--labeled=missing.csv", "--count=1"],
        ["label", "set", "--labels=twice.csv", "--no-browser"],
        ["data", "check", "twice.csv"],
    ]
    program = "import sys; sys.modules['jax'] = None; from coaching_jax.cli.main import main\n"
    program += f"assert [main(words) for words in {commands}] == [2] * {len(commands)}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def listed(root, files, named=()):
    for name, text in files.items():
        put(root / name, text)
    return list_table(Images(root), named_classes=named, needs_two_classes=True)


def in_folders(*folders):
    return {f"{folder}/{number}.jpg": "" for folder in folders for number in range(2)}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (in_folders("Training/a", "Training/b", "Prediction"), "may be a class, or the training part"),
        (in_folders("train", "test") | {"test/2.jpg": "", "train.csv": "id,label\n0,a\n1,b\n2,b"}, "2 does not exist"),
        (in_folders("x", "y") | {"metadata.csv": "file_name,label\nx/0.jpg,cat\ny/0.jpg,Cat"}, "Spell it one way"),
        (in_folders("train/cat", "train/dog", "valid/Cat", "valid/dog", "test/cat"), "Is 'Cat' of"),
    ],
)
def test_what_would_be_misread_is_refused(files, words, tmp_path):
    with pytest.raises(UserError, match=words):
        listed(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "classes", "tested"),
    [
        (in_folders("train/a", "train/b", "test/a", "eval/b") | {"train_a.csv": "", "train_b.csv": ""}, "a b", 2),
        (in_folders("a", "b") | {"metadata.csv": "file_name,category\na/0.jpg,in\na/1.jpg,out"}, "a b", 0),
        (in_folders(".") | {"_classes.csv": "filename, label, logo\n0.jpg, 1, 0\n1.jpg, 0, 1"}, "label logo", 0),
        (
            {f"{part}_images/{number}.jpg": "" for part in ("train", "test") for number in range(4)}
            | {f"{part}.csv": "id_code,diagnosis\n0,a\n1,a\n2,b\n3,b" for part in ("train", "test")},
            "a b",
            4,
        ),
    ],
)
def test_other_files_beside_a_data_set_do_not_change_its_reading(files, classes, tested, tmp_path):
    table = listed(tmp_path, files)
    assert (table.classes, len(table.rows(Role.TEST))) == (tuple(classes.split()), tested)


def test_a_named_class_that_no_label_has_is_warned_of(tmp_path, log):
    listed(tmp_path, in_folders("glass", "paper"), ["glas", "paper"])
    assert "'glas' of --classes is taken for a new class. If it is 'glass'" in log.text
