"""A parser of ours reads good input rightly. Whatever else it is given, it reads it or names the fault.

Each has a test of either kind. Only the second may pass over a UserError, and any other exception fails it.
"""

import contextlib
import csv
import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from hypothesis import example, given
from hypothesis import strategies as st

from coaching_jax.cli.arguments import parse
from coaching_jax.data.parts import ReadOptions
from coaching_jax.data.roles import Inputs, assign_roles
from coaching_jax.data.settings import Framing
from coaching_jax.data.shards import records
from coaching_jax.data.table import Role
from coaching_jax.experiment.compare.arms import read_arms
from coaching_jax.experiment.configuration import load_settings, override
from coaching_jax.experiment.tune.space import resolve
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.launch.slices import Slice
from coaching_jax.support.errors import UserError
from coaching_jax.training.settings import Settings
from tests.data.reading import read_part
from tests.making import write_classes

DIGITS = load_settings("digits")
KEYS = sorted(flatten_dict(DIGITS.to_dict(), sep="."))
TYPED = st.text(max_size=8) | st.from_regex(r"(wrn|cnn|mlp|dinov2_|v5e-|hf:)?[-0-9_e.%,²]{0,6}", fullmatch=True)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TYPED,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["low", "high", "log", "factor"]), inner)
    ),
    max_leaves=4,
)


@st.composite
def damaged(draw, content):
    """With a bit flipped, a stretch replaced, or the end cut off."""
    place = draw(st.integers(0, len(content) - 1))
    flipped = bytes([content[place] ^ 1 << draw(st.integers(0, 7))])
    middle, skipped = draw(st.just((flipped, 1)) | st.tuples(st.binary(max_size=6), st.sampled_from([0, 3, 10**6])))
    return content[:place] + middle + content[place + skipped :]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("fuzzed"), 1)


@given(
    labels=st.lists(st.sampled_from(["a", 'say "b"', "c, d; e", "é", "写真", "10"]), min_size=3, max_size=3),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    columns=st.permutations(["path", "label", "note"]),
)
def test_good_label_files(labels, delimiter, quoting, line_end, encoding, columns, folder):
    label_of = dict(zip(["red/000.jpg", "blue/000.jpg", "green/000.jpg"], labels, strict=True))
    with (folder / "labels.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
        writer.writeheader()
        writer.writerows({"path": path, "label": label} for path, label in label_of.items())
    table = read_part(folder / "labels.csv")
    assert {path: table.classes[label] for path, label in zip(table.paths, table.labels, strict=True)} == label_of


@given(content=damaged(b'path,label,reviewed\r\nred/000.jpg,"a, b",yes\r\nblue/000.jpg,c,no\r\ngreen/000.jpg,c,y\r\n'))
def test_label_files(content, folder):
    (folder / "labels.csv").write_bytes(content)
    with contextlib.suppress(UserError):
        table = read_part(folder / "labels.csv")
        assert all(Path(table.name(row)).is_file() for row in table.rows(Role.LABELED))


@given(shape=st.tuples(*[st.integers(1, 4)] * 3), suffix=st.sampled_from(["", ".gz"]))
def test_good_idx_files(shape, suffix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("idx")
    random = np.random.default_rng(shape)
    images = random.integers(0, 256, shape, np.uint8)
    labels = random.integers(0, 9, shape[0], np.uint8)
    for name, array in (("train-images-idx3-ubyte", images), ("train-labels-idx1-ubyte", labels)):
        content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        (folder / (name + suffix)).write_bytes(gzip.compress(content) if suffix else content)
    read = read_part(folder)
    assert (read.pixels[..., 0].tolist(), read.labels.tolist()) == (images.tolist(), labels.tolist())


@given(content=damaged(bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)])))
def test_idx_files(content, tmp_path_factory):
    folder = tmp_path_factory.mktemp("idx")
    (folder / "train-images-idx3-ubyte").write_bytes(content)
    (folder / "train-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 0, 1]))
    with contextlib.suppress(UserError):
        assert read_part(folder).pixels.size == len(content) - 16


@given(examples=st.lists(st.tuples(st.binary(min_size=1, max_size=600), st.integers(0, 999)), max_size=4))
def test_good_tfrecords_and_tars(examples):
    content = b"".join(records.classic_record(image, label, "name") for image, label in examples)
    found = records.scan_tfrecord(io.BytesIO(content))
    assert [(content[record.offset :][: record.length], record.label - 1) for record in found] == examples

    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as archive:
        for image, label in examples:
            for member in (tarfile.TarInfo(f"é{label}.jpg"), tarfile.TarInfo(f"{label}.json")):
                member.size = len(image)
                archive.addfile(member, io.BytesIO(image))
    found = records.scan_tar(io.BytesIO(whole.getvalue()))
    assert [whole.getvalue()[record.offset :][: record.length] for record in found] == [e[0] for e in examples]


@given(data=st.data())
def test_tfrecords_never_give_a_damaged_image(data):
    content = data.draw(damaged(records.classic_record(b"the image", 3, "name") * 2))
    with contextlib.suppress(records.BrokenShard):
        for record in records.scan_tfrecord(io.BytesIO(content)):
            assert (content[record.offset :][: record.length], record.label) == (b"the image", 4)


@given(payload=st.binary(max_size=12))
def test_tfrecords_of_something_else(payload):
    length = len(payload).to_bytes(8, "little")
    with pytest.raises(records.BrokenShard):
        list(
            records.scan_tfrecord(io.BytesIO(length + records._checksum(length) + payload + records._checksum(payload)))
        )


@given(data=st.data())
def test_tars(data):
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name in ("0.jpg", "é.jpg"):
            archive.addfile(tarfile.TarInfo(name))
    content = data.draw(damaged(whole.getvalue()[:3072]))
    with contextlib.suppress(records.BrokenShard):
        assert len(list(records.scan_tar(io.BytesIO(content)))) == 2


@given(data=st.data())
def test_manifests(data, folder):
    fixture = Path(__file__).with_name("fixtures") / "shards_v1"
    shards = shutil.copytree(fixture, folder / "shards", dirs_exist_ok=True)
    compact = json.dumps(json.loads((fixture / "shards.json").read_text())).encode()
    (shards / "shards.json").write_bytes(compact)
    assert np.bincount(read_part(shards).labels).tolist() == [2, 2, 2]
    (shards / "shards.json").write_bytes(data.draw(damaged(compact)))
    with contextlib.suppress(UserError):
        assert len(assign_roles(Inputs([shards]), ReadOptions()).labeled[0]) == 6


@given(
    classes=st.lists(st.text(max_size=4), max_size=3).map(tuple),
    framing=st.builds(
        Framing, st.integers(4, 99), st.floats(0.1, 1), st.integers(1, 9), st.none() | st.just((-1.5, 7))
    ),
    weight=st.floats(width=32, allow_nan=False),
)
def test_good_model_files(classes, framing, weight, folder):
    model = StoredModel("model", "mlp4", classes, framing, {"params": {"bias": np.float32([weight])}})
    (folder / "model").write_bytes(model.encode())
    assert StoredModel.read("model", folder / "model") == model


@given(data=st.data())
def test_model_files_are_never_read_changed(data, folder):
    model = StoredModel("model", "mlp4", ("a", "b"), Framing(8), {"params": {"bias": np.ones(1, np.float32)}})
    (folder / "model").write_bytes(data.draw(damaged(model.encode())))
    with contextlib.suppress(UserError):
        assert StoredModel.read("model", folder / "model") == model


@given(steps=st.integers(1, 2**31 - 1), lr=st.floats(0, 1e9), remat=st.booleans(), typed=st.booleans())
def test_good_config_values(steps, lr, remat, typed):
    values = {"steps": steps, "student.lr": lr, "remat": remat}
    given = {key: str(value) for key, value in values.items()} if typed else values
    assert override(DIGITS.to_dict(), given).to_flat_dict() == DIGITS.to_flat_dict() | values


@given(factor=st.floats(1.1, 100), choices=st.lists(st.integers(1, 99), min_size=1, max_size=3))
def test_good_search_spaces(factor, choices):
    scaled = {"low": DIGITS.student.lr / factor, "high": DIGITS.student.lr * factor, "log": True}
    space = resolve({"student.lr": {"factor": factor}, "batch_size": choices}, DIGITS)
    assert space == {"student.lr": scaled, "batch_size": choices}


@given(st.lists(st.tuples(st.sampled_from(["uda", "vat"]), st.integers(1, 9), st.booleans()), min_size=1, unique=True))
def test_good_arms(wanted):
    names = [f"{method}+steps={steps}e+2" + "+finetune" * tuned for method, steps, tuned in wanted]
    arms = read_arms("digits", ", ".join(names), {})
    assert [(arm.settings.method_name, arm.settings.steps / 100, arm.finetuned) for arm in arms] == wanted


@given(top=st.integers(1, 10**6), chips=st.sampled_from([8, 16, 64, 256]))
def test_good_numbers_and_slices(top, chips):
    assert parse(["predict", "model", "image", f"--top={top}"]).top == top
    assert Slice.parse(f"v5e-{chips}").chips == Slice.parse(f"v4-{2 * chips}").chips == chips


@given(key=st.sampled_from(KEYS), value=JSON)
@example(key="steps", value=10**400)
def test_config_values(key, value):
    with contextlib.suppress(UserError):
        settings = override(DIGITS.to_dict(), {key: value})
        assert Settings.from_dict(json.loads(json.dumps(settings.to_dict(), allow_nan=False))) == settings


@given(key=st.sampled_from(KEYS), options=JSON)
def test_search_spaces(key, options):
    with contextlib.suppress(UserError):
        assert resolve({key: options}, DIGITS).keys() == {key}


@given(
    st.lists(st.sampled_from(["uda", "coaching", "+", ",", "=", "steps", "finetune", "1e+2", "..", "/"]), max_size=7)
)
def test_arms_stay_inside_their_directory(parts):
    with contextlib.suppress(UserError):
        assert all("/" not in arm.folder and arm.folder[0] != "." for arm in read_arms("digits", "".join(parts), {}))


@given(text=TYPED)
@example(text="9" * 5000)
def test_numbers_and_slices_as_typed(text):
    with contextlib.suppress(UserError):
        assert parse(["predict", "model", "image", f"--top={text}"]).top > 0
    with contextlib.suppress(UserError):
        assert Slice.parse(text).chips > 0
