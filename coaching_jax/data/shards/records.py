"""Scans TFRecord files and tars for where each image's bytes lie, so that they can be read without the rest."""

import re
import struct
import tarfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import google_crc32c
from google.protobuf.message import DecodeError

from coaching_jax.data.collection import NO_LABEL
from coaching_jax.data.images import SUFFIXES

# ImageNet's classic shards, TFDS and img2dataset, in that order.
_IMAGE_KEYS = ("image/encoded", "image", "jpg", "png", "webp")
_LABEL_KEYS = ("image/class/label", "label")


class Record(NamedTuple):
    offset: int
    length: int
    label: int = NO_LABEL  # as stored
    number: int = -1  # the number in TFDS's `id`, which tells the order of the original files


class BrokenShard(Exception):
    """The message completes "The shard NAME ..."."""


def example_type() -> Any:
    """Returns the class tf.train.Example, without importing TensorFlow.

    Call this before starting threads. While TFDS is being imported, it breaks every other thread's imports.
    """
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    return Example


def scan_tfrecord(file: IO[bytes]) -> Iterator[Record]:
    position = 0
    while header := file.read(12):
        if len(header) < 12 or header[8:] != _checksum(header[:8]):
            raise BrokenShard(f"is cut or damaged at byte {position:,}, or is no uncompressed TFRecord file")
        (length,) = struct.unpack("<Q", header[:8])
        payload = file.read(length)
        if file.read(4) != _checksum(payload):
            raise BrokenShard(f"is cut or damaged in the record at byte {position:,}")
        try:
            features = example_type().FromString(payload).features.feature
        except DecodeError as error:
            raise BrokenShard(f"has a record at byte {position:,} that is no tf.train.Example") from error
        images = next((features[key].bytes_list.value for key in _IMAGE_KEYS if key in features), None)
        if not images:
            raise BrokenShard(f"has a record with no image under any of the keys {', '.join(_IMAGE_KEYS)}")
        labels = next((features[key].int64_list.value for key in _LABEL_KEYS if key in features), None)
        number = re.fullmatch(rb"[a-z]+_(\d{1,9})", b"".join(features["id"].bytes_list.value))
        offset = position + 12 + payload.index(images[0])
        yield Record(offset, len(images[0]), labels[0] if labels else NO_LABEL, int(number[1]) if number else -1)
        position += length + 16


def scan_tar(file: IO[bytes]) -> Iterator[Record]:
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if member.isfile() and name.suffix.lower() in SUFFIXES and not name.name.startswith("."):
                    yield Record(member.offset_data, member.size)
            file.seek(archive.offset)
    except tarfile.TarError as error:
        raise BrokenShard(f"is cut or damaged, or is no uncompressed tar ({error})") from error
    # tarfile stops in silence at a cut between members, and at a damaged header.
    rest = file.read()
    if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
        raise BrokenShard("is cut or damaged: its last readable member is not followed by the mark that ends a tar")


def classic_record(jpeg: bytes, label: int, name: str) -> bytes:
    """Returns one record in the form of ImageNet's classic shards, whose labels start at 1."""
    example = example_type()()
    example.features.feature["image/encoded"].bytes_list.value.append(jpeg)
    example.features.feature["image/filename"].bytes_list.value.append(name.encode(errors="replace"))
    if label != NO_LABEL:
        example.features.feature["image/class/label"].int64_list.value.append(label + 1)
    payload = example.SerializeToString(deterministic=True)
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def _checksum(content: bytes) -> bytes:
    """Returns TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
