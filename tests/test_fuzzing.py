"""Whatever a parser of ours is given, it reads it or names the fault. Any other exception fails these tests."""

import contextlib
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
from coaching_jax.configuration import load_settings, override
from coaching_jax.data import binary_formats, locate
from coaching_jax.data.label_file import read_label_file
from coaching_jax.data.settings import Framing
from coaching_jax.data.shards import records
from coaching_jax.errors import UserError
from coaching_jax.launch.slices import Slice
from coaching_jax.settings import Settings
from coaching_jax.training.model_file import encode_model, read_model
from coaching_jax.workflows.compare.arms import read_arms
from coaching_jax.workflows.tune.space import resolve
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


@given(content=damaged(b'path,label,reviewed\r\nred/000.jpg,"a, b",yes\r\nblue/000.jpg,c,no\r\ngreen/000.jpg,c,y\r\n'))
def test_label_files(content, folder):
    (folder / "labels.csv").write_bytes(content)
    with contextlib.suppress(UserError):
        assert all((folder / path).is_file() for path in read_label_file(folder / "labels.csv").paths)


@given(content=damaged(bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)])))
def test_idx_files(content, folder):
    (folder / "train-images-idx3-ubyte").write_bytes(content)
    (folder / "train-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 0, 1]))
    with contextlib.suppress(UserError):
        assert binary_formats.read_idx(folder, "train").pixels.size == len(content) - 16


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
    (shards / "shards.json").write_bytes(data.draw(damaged(compact)))
    with contextlib.suppress(UserError):
        assert len(locate.open_parts(str(shards), 3)["train"]) == 6


@given(data=st.data())
def test_model_files_are_never_read_changed(data, folder):
    model = ("mlp4", ("a", "b"), Framing(8), {"params": {"bias": np.ones(1, np.float32)}})
    (folder / "model").write_bytes(data.draw(damaged(encode_model(*model))))
    with contextlib.suppress(UserError):
        assert read_model(folder / "model") == model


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
