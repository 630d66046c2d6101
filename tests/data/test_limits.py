"""An input past a stated limit is refused from its headers. No pixels are loaded."""

import gzip
import io
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import scipy.io

from coaching_jax.data.collection import LazyArray
from coaching_jax.data.listing import Images, list_table
from coaching_jax.data.opening import open_source
from coaching_jax.data.settings import DataSettings
from coaching_jax.support.errors import UserError
from tests.data import formats
from tests.data.exporting import put
from tests.data.test_cases import only
from tests.running import overrides


def write_huge_npz(file):
    """Its table of contents promises 3 GiB."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("images.npy", b"")
        archive.infolist()[0].file_size = 3 * 2**30
    return file


def write_huge_idx(folder):
    header = struct.pack(">HBB3I", 0, 8, 3, 3 * 2**20, 32, 32)
    put(folder / "train-images-idx3-ubyte.gz", gzip.compress(header))
    put(folder / "train-labels-idx1-ubyte.gz", b"")
    return folder


def test_arrays_past_the_limit_are_refused_from_their_headers_without_jax(tmp_path):
    npz, idx = write_huge_npz(tmp_path / "huge.npz"), write_huge_idx(tmp_path / "idx")
    commands = [
        *(["train", "--config=digits", *overrides(data__path=data), "--workdir=new"] for data in (npz, idx)),
        *(["train", "--config=digits", f"--config.data.{key}={npz}", "--workdir=new"] for key in ("test", "unlabeled")),
        ["fit", f"--labeled={npz}", "--workdir=new"],
        ["data", "check", str(npz)],
    ]
    program = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))\n"
    program += "import sys; sys.modules['jax'] = None; from coaching_jax.cli.main import main\n"
    program += f"assert [main(words) for words in {commands}] == [2] * {len(commands)}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert result.stderr.count("unpacks to 3.0 GiB, and arrays are limited to 2 GiB") == len(commands), result.stderr


def test_a_header_that_promises_more_than_its_file_holds_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "u1", "fortran_order": False, "shape": (10**12, 8, 8)})
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue())
    with pytest.raises(UserError, match=r"images\.npy is cut short"):
        open_source(DataSettings(path=str(tmp_path / "data.npz")))


@pytest.fixture
def no_pixels_load(monkeypatch):
    """Fails a test in which an array with rows and columns is loaded, by our readers or by the libraries."""

    def watch(owner, name, arrays_in=lambda result: [result]):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            result = original(*arguments, **options)
            assert all(np.ndim(array) < 3 for array in arrays_in(result)), "Pixels were loaded."
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(np.lib.format, "read_array")
    watch(scipy.io, "loadmat", dict.values)
    watch(LazyArray.values, "func")


MANY = {"train": [(number % 60, number % 2) for number in range(600)]} | only("test")


@pytest.mark.parametrize("name", ["npz", "idx", "cifar10", "cifar100", "svhn"])
@pytest.mark.parametrize("key", ["path", "unlabeled"])
def test_arrays_that_the_device_cannot_hold_are_refused_before_they_load(name, key, tmp_path, no_pixels_load):
    keys = {"path": str(formats.class_folders(tmp_path / "folders", only("train")))}
    keys[key] = str(formats.FORMATS[name].write(tmp_path, MANY))
    with pytest.raises(UserError, match=r"take [27]\.\d GiB in uint8, .* cannot be streamed"):
        open_source(DataSettings(image_size=2048, **keys))
    with pytest.raises(UserError, match=r"augment\.crop=inception .* cannot be streamed"):
        open_source(DataSettings(**keys), inception=True)


@pytest.mark.parametrize("dtype", [np.float16, np.uint16])
def test_floats_and_every_file_count_toward_the_devices_limit(dtype, tmp_path, no_pixels_load):
    np.savez(tmp_path / "a.npz", images=np.zeros((70, 4, 4), dtype), labels=np.arange(70) % 2)
    np.savez(tmp_path / "b.npz", unlabeled=np.zeros((90, 4, 4), dtype))
    with pytest.raises(UserError, match=r"2\.5 GiB in float32"):
        open_source(DataSettings(path=str(tmp_path / "a.npz"), unlabeled=str(tmp_path / "b.npz"), image_size=2048))


@pytest.mark.parametrize("images", [np.zeros((2, 8, 8), np.float32), np.zeros((2, 8, 8, 5), np.uint8)])
def test_arrays_that_only_train_takes_are_refused_by_fit_before_they_load(images, tmp_path, no_pixels_load):
    np.savez(tmp_path / "a.npz", images=images, labels=[0, 1])
    with pytest.raises(UserError, match="Only `train` takes such arrays"):
        list_table(Images(tmp_path / "a.npz"))
