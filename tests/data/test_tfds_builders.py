"""TFDS's own builders of ImageNet and OpenImages, run on small archives, give data that we read."""

import io
import tarfile

import numpy as np
import pytest

from coaching_jax.data.roles import open_pool
from coaching_jax.data.settings import Framing
from tests.data.reading import read_part
from tests.data.test_shards import numbers, plain

SYNSETS = {0: "n01440764", 999: "n15075141"}


def tar(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, member in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(member)
            archive.addfile(info, io.BytesIO(member))
    return content.getvalue()


def labels_by_number(collection):
    return dict(zip(numbers(collection.decoded(Framing(4)).pixels), collection.labels.tolist(), strict=True))


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))  # where it looks for archives
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    return tfds


@pytest.mark.parametrize("name", ["imagenet2012", "imagenet2012_subset/10pct"])
def test_imagenet(name, tfds, tmp_path, monkeypatch):
    (manual := tmp_path / "downloads/manual").mkdir(parents=True)
    classes = {
        f"{synset}.tar": tar({f"{synset}_{n}.JPEG": plain(n + 10 * (label > 0)) for n in (1, 2)})
        for label, synset in SYNSETS.items()
    }
    (manual / "ILSVRC2012_img_train.tar").write_bytes(tar(classes))
    (manual / "ILSVRC2012_img_val.tar").write_bytes(tar({f"ILSVRC2012_val_{n:08d}.JPEG": plain(n) for n in (1, 2)}))
    (subset := tmp_path / "subset.txt").write_text("".join(f"{synset}_1.JPEG\n" for synset in SYNSETS.values()))
    monkeypatch.setattr(tfds.download.DownloadManager, "download", lambda manager, url: subset)
    train = read_part(f"tfds:{name}")
    assert train.classes == tuple(map(str, range(1000)))
    assert labels_by_number(train) == ({1: 0, 11: 999} if "subset" in name else {1: 0, 2: 0, 11: 999, 12: 999})
    # ImageNet's first two validation images are a sea snake and an alp.
    assert labels_by_number(read_part(f"tfds:{name}", "test")) == {1: 65, 2: 970}


def test_open_images(tfds, tmp_path, monkeypatch):
    def downloaded(manager, urls):
        (header := tmp_path / "header.csv").write_text("ImageID\n")
        archives = [tmp_path / f"{number}.tar" for number in range(4)]
        for number, archive in enumerate(archives):
            archive.write_bytes(tar({f"images/{number}a.jpg": plain(number)}))
        images = {"train_images": archives[:2], "test_images": archives[2], "validation_images": archives[3]}
        return dict.fromkeys(urls, header) | images

    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", downloaded)
    pool = open_pool("tfds:open_images_v4")
    assert sorted(labels_by_number(pool)) == [0, 1] and np.all(pool.labels == -1)
    with pytest.raises(ValueError, match="no class `label`"):
        read_part("tfds:open_images_v4")


def test_a_download_that_fails_is_worth_another_try(tfds, monkeypatch):
    def unavailable(manager, urls):
        raise tfds.download.DownloadError("HTTP code: 503")

    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", unavailable)
    with pytest.raises(ConnectionError, match=r"set data\.path.*503"):
        read_part("tfds:kmnist")
