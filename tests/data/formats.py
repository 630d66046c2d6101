"""Writes a data set in each format. `parts` is {part: [(number, label or None)]}, and an image tells its number."""

import csv
import gzip
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.io
from PIL import Image

from coaching_jax.data.shards.records import classic_record
from tests.data.exporting import put
from tests.making import encoded

ALL_PARTS = ("train", "validation", "test", "unlabeled")
DIGITS = tuple("0123456789")
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer")


class Format(NamedTuple):
    write: Callable  # from a folder and the parts to what a user would give as data
    parts: tuple[str, ...]  # those that it can hold
    has_blank_labels: bool  # among the training images
    is_sharded: bool  # then its images are not compared by their bytes
    classes: tuple[str, ...]  # the names that the labels get


FORMATS = {}


def data_format(parts=ALL_PARTS, has_blank_labels=True, is_sharded=False, classes=DIGITS):
    def register(write):
        FORMATS[write.__name__] = Format(write, parts, has_blank_labels, is_sharded, classes)
        return write

    return register


def pixels_of(images, side=8):
    return np.array([np.full((side, side, 3), 4 * number) for number, _ in images], np.uint8).reshape(-1, side, side, 3)


def labels_of(images):
    return np.array([-1 if label is None else label for _, label in images], np.int64)


def png(number):
    return encoded(Image.new("RGB", (8, 8), (4 * number,) * 3), "PNG")


def numbers_in(pixels):
    return np.round(pixels.mean(axis=(1, 2, 3)) / 4).astype(int).tolist()


@data_format()
def class_folders(root, parts):
    for part, images in parts.items():
        for index, (number, label) in enumerate(images):
            folder = "" if part == "unlabeled" else "no_label" if label is None else str(label)
            put(root / {"validation": "valid"}.get(part, part) / folder / f"{index:02d}.png", png(number))
    return root


@data_format()
def label_file(root, parts):
    rows = [("split", "path", "label")]
    for part, images in parts.items():
        for number, label in images:
            put(root / f"{len(rows):02d}.png", png(number))
            rows.append((part.title(), f"{len(rows):02d}.png", -1 if label is None else label))
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root / "labels.csv"


@data_format()
def python_arrays(root, parts):
    arrays = {}
    for part, images in parts.items():
        if part == "unlabeled":
            arrays[part] = pixels_of(images)
        else:
            arrays[f"{part}_images"] = pixels_of(images)
            arrays[f"{part}_labels"] = labels_of(images)
    return arrays


@data_format()
def npz(root, parts):
    np.savez(root / "data.npz", **python_arrays(root, parts))
    return root / "data.npz"


@data_format()
def dataset_dict(root, parts):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list(DIGITS))})
    tables = {
        part: {"image": [{"bytes": png(number)} for number, _ in images], "label": labels_of(images)}
        for part, images in parts.items()
    }
    return datasets.DatasetDict({part: datasets.Dataset.from_dict(table, features) for part, table in tables.items()})


@data_format()
def saved_to_disk(root, parts):
    dataset_dict(root, parts).save_to_disk(root / "saved")
    return root / "saved"


@data_format()
def parquet(root, parts):
    for part, dataset in dataset_dict(root, parts).items():
        total = min(2, len(dataset))
        for number in range(total):
            dataset.shard(total, number).to_parquet(root / f"data/{part}-{number:05d}-of-{total:05d}.parquet")
    return root


@data_format(("train", "validation", "test"), has_blank_labels=False)
def idx(root, parts):
    for part, images in parts.items():
        for kind, array in (("images-idx3", pixels_of(images)[..., 0]), ("labels-idx1", np.uint8(labels_of(images)))):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            put(root / f"{part.replace('test', 't10k')}-{kind}-ubyte.gz", gzip.compress(content))
    return root


def cifar_records(images, label_bytes):
    labels = [np.zeros(len(images))] * (label_bytes - 1) + [labels_of(images)]
    return np.column_stack([*labels, pixels_of(images, 32).reshape(len(images), -1)]).astype(np.uint8)


@data_format(("train", "test"), has_blank_labels=False, classes=CIFAR10_CLASSES)
def cifar10(root, parts):
    for number, batch in enumerate(np.split(cifar_records(parts["train"], 1), 5), start=1):
        put(root / f"cifar-10-batches-bin/data_batch_{number}.bin", batch.tobytes())
    if "test" in parts:
        put(root / "cifar-10-batches-bin/test_batch.bin", cifar_records(parts["test"], 1).tobytes())
    return root


@data_format(("train", "test"), has_blank_labels=False)
def cifar100(root, parts):
    for part, images in parts.items():
        put(root / f"cifar-100-binary/{part}.bin", cifar_records(images, 2).tobytes())
    put(root / "cifar-100-binary/fine_label_names.txt", "\n".join(map(str, range(100))) + "\n\n")
    return root


@data_format(("train", "test", "unlabeled"), has_blank_labels=False)
def stl10(root, parts):
    for part, images in parts.items():
        put(root / f"stl10_binary/{part}_X.bin", pixels_of(images, 96).tobytes())
        if part != "unlabeled":
            put(root / f"stl10_binary/{part}_y.bin", np.uint8(labels_of(images) + 1).tobytes())
    put(root / "stl10_binary/class_names.txt", "\n".join(DIGITS))
    return root


@data_format(("train", "test"), has_blank_labels=False)
def svhn(root, parts):
    for part, images in parts.items():
        labels = np.where(labels_of(images) == 0, 10, labels_of(images))[:, None]
        scipy.io.savemat(root / f"{part}_32x32.mat", {"X": pixels_of(images, 32).transpose(1, 2, 3, 0), "y": labels})
    return root


@data_format(("train", "test"), is_sharded=True)
def classic_shards(root, parts):
    for part, images in parts.items():
        labels = labels_of(images).tolist()
        records = [classic_record(png(number), label, "") for (number, _), label in zip(images, labels, strict=True)]
        put(root / f"{part.replace('test', 'validation')}-00000-of-00001", b"".join(records))
    return root


@data_format(is_sharded=True)
def tfds(root, parts):
    """With TFDS's own writer. The unlabeled split is spelled as STL-10's."""
    import tensorflow_datasets as tfds

    class Numbers(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"id": tfds.features.Text(), "image": tfds.features.Image(shape=(8, 8, 3))}
            features["label"] = tfds.features.ClassLabel(names=DIGITS)
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {part.replace("unlabeled", "unlabelled"): self._generate_examples(parts[part]) for part in parts}

        def _generate_examples(self, images):
            for index, (image, label) in enumerate(zip(pixels_of(images), labels_of(images), strict=True)):
                yield index, {"id": f"image_{index}", "image": image, "label": label}

    builder = Numbers(data_dir=root)
    builder.download_and_prepare(file_format="tfrecord")
    return root / "numbers/1.0.0"
