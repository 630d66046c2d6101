"""Hugging Face data sets and Parquet files, as that library writes them."""

import datasets
import fsspec
import numpy as np
import pytest
from PIL import Image

from coaching_jax.data.listing import Images, list_table
from coaching_jax.data.opening import open_roles
from coaching_jax.data.settings import DataSettings
from coaching_jax.data.table import Role
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import cache_directory
from tests.data import formats
from tests.data.test_cases import counts, only
from tests.data.test_roles import PARTS, contents
from tests.making import encoded, photo


def training_images(path="", given=None, **keys):
    return open_roles(DataSettings(path=str(path), **keys), given).labeled[0]


def test_a_data_set_of_paths_keeps_its_own_order_and_selection(tmp_path):
    files = sorted(formats.class_folders(tmp_path, only("train")).glob("train/*/*"))
    table = datasets.Dataset.from_dict({"photo": list(map(str, files)), "class": [file.parent.name for file in files]})
    chosen = table.cast_column("photo", datasets.Image()).select([7, 0, 5])
    assert training_images(given=chosen).read([0, 1, 2]) == [files[row].read_bytes() for row in (7, 0, 5)]
    assert contents(training_images(given=chosen)) == [(0, "0"), (3, "1"), (7, "1")]
    parts = formats.dataset_dict(tmp_path, PARTS)
    fitted = list_table(Images(chosen, parts["unlabeled"], parts["test"]))
    assert [len(fitted.rows(role)) for role in (Role.LABELED, Role.UNLABELED, Role.TEST)] == [3, 2, 3]


def test_columns_that_could_be_mistaken_must_be_named(tmp_path):
    table = formats.dataset_dict(tmp_path, only("train"))["train"].rename_column("label", "fine")
    table = table.add_column("coarse", [0] * 4 + [1] * 4, feature=datasets.ClassLabel(names=["low", "high"]))
    table.add_column("tags", [[0, 1]] * 8).to_parquet(file := tmp_path / "all.parquet")
    with pytest.raises(UserError, match=r"'fine', 'coarse'.*data\.label_column"):
        training_images(file)
    assert training_images(file, label_column="coarse").classes == ("high", "low")
    with pytest.raises(UserError, match="several labels"):
        training_images(file, label_column="tags")
    with pytest.raises(UserError, match="type `Image`"):
        training_images(given=table.remove_columns("image"))


def test_a_missing_cut_or_doubled_file_is_refused_by_name(tmp_path):
    formats.parquet(tmp_path, only("train"))
    file = tmp_path / "data/train-00001-of-00002.parquet"
    assert counts(tmp_path) == (8, 0, 0, 0)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"00001-of-00002\.parquet is cut"):
        counts(tmp_path)
    file.unlink()
    with pytest.raises(UserError, match="1 files of the part 'train', whose names say 2"):
        counts(tmp_path)
    formats.parquet(tmp_path / "other", only("train"))
    with pytest.raises(UserError, match="Both data and other/data"):
        counts(tmp_path)


def test_the_unpacked_images_follow_their_files_and_are_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = formats.parquet(tmp_path / "set", only("train"))
    expected = contents(training_images(folder))
    (unpacked,) = cache_directory("parquet").glob("*.images")
    unpacked.write_bytes(b"cut")
    assert contents(training_images(folder)) == expected
    formats.parquet(folder, {"train": PARTS["test"]})
    assert contents(training_images(folder)) == [(20, "0"), (21, "1"), (22, "1")]


def test_a_snapshot_of_links_and_a_bucket_are_read(tmp_path):
    """fsspec's file system in memory stands in for the bucket."""
    (tmp_path / "snapshot/data").mkdir(parents=True)
    photo().save(tmp_path / "snapshot/teaser.png")
    for file in formats.parquet(tmp_path / "blobs", PARTS).glob("data/*"):
        (tmp_path / "snapshot/data" / file.name).symlink_to(file)
        fsspec.filesystem("memory").pipe_file(f"/tables/data/{file.name}", file.read_bytes())
    assert counts(tmp_path / "snapshot") == counts("memory://tables") == (8, 2, 2, 3)


def test_a_table_of_metadata_does_not_hide_the_images_beside_it(tmp_path):
    formats.class_folders(tmp_path, only("train"))
    datasets.Dataset.from_dict({"url": ["a"]}).to_parquet(tmp_path / "00000.parquet")
    assert counts(tmp_path) == (8, 0, 0, 0)


@pytest.mark.parametrize(("orientation", "is_upright"), [(1, True), (6, False)])
def test_a_rotated_photo_is_not_given_to_the_decoder_that_ignores_rotation(orientation, is_upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    cells = [{"bytes": encoded(photo(seed), exif=exif)} for seed in range(2)]
    table = datasets.Dataset.from_dict({"image": cells, "label": np.arange(2)}).cast_column("image", datasets.Image())
    collection = training_images(given=table)
    assert collection.is_upright(collection.read([0])[0]) == is_upright
