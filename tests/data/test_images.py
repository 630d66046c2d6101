"""Image files and label files, however they were saved."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from coaching_jax.data import decoding, images
from coaching_jax.data.listing import Images, list_table
from coaching_jax.data.settings import Framing
from coaching_jax.support.errors import UserError
from tests.data.reading import read_part
from tests.making import encoded, photo, write_classes

PHOTO = photo(size=(64, 40))
GRAY = PHOTO.convert("L")
WHITE = Image.new("RGB", (4, 4), "white")


def turned(transpose, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(PHOTO.transpose(transpose), exif=exif, quality=95)


FORMS = {
    "progressive": (encoded(PHOTO, quality=95, progressive=True), PHOTO),
    "cmyk": (encoded(PHOTO.convert("CMYK"), quality=95), PHOTO),
    "portrait": (turned(Image.Transpose.ROTATE_90, 6), PHOTO),
    "mirrored": (turned(Image.Transpose.FLIP_LEFT_RIGHT, 2), PHOTO),
    "palette": (encoded(PHOTO.quantize(256), "BMP"), PHOTO.quantize(256)),
    "animated": (encoded(GRAY, "GIF", save_all=True, append_images=[GRAY.rotate(180)]), GRAY),
    "webp": (encoded(PHOTO.convert("RGBA"), "WEBP", lossless=True), PHOTO),
    "gray with alpha": (encoded(GRAY.convert("LA"), "PNG"), GRAY),
    "16 bits": (encoded(Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), "TIFF"), GRAY),
    "avif": (encoded(PHOTO, "AVIF", quality=95), PHOTO),
    "heic": ((Path(__file__).parents[1] / "fixtures/portrait.heic").read_bytes(), PHOTO),
    "floats": (encoded(Image.fromarray(np.float32(GRAY) / 255), "TIFF"), GRAY),
    "transparent in 16 bits": (encoded(Image.new("I;16", (4, 4), 7), "PNG", transparency=7), WHITE),
    "transparent": (encoded(Image.new("RGBA", (4, 4)), "PNG"), WHITE),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_image_is_read_as_a_viewer_shows_it(name):
    content, expected = FORMS[name]
    assert abs(np.asarray(images.decode(content), float) - np.asarray(expected.convert("RGB"))).mean() < 6


@pytest.mark.parametrize("content", [b"", b"<html>404</html>", encoded(PHOTO)[:-300], encoded(PHOTO, "PNG")[:200]])
def test_what_is_not_a_whole_image_is_damaged(content):
    with pytest.raises(images.DamagedImage):
        images.decode(content)


def test_framing_takes_the_centre():
    np.testing.assert_array_equal(images.frame(PHOTO, Framing(20, crop=0.5)), np.asarray(PHOTO)[10:30, 22:42])
    np.testing.assert_array_equal(images.frame(PHOTO, Framing(40, channels=1)), np.asarray(GRAY)[:, 12:52, None])


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nred/000.jpg,a b\nblue/000.jpg,10\n",
        '\ufeff"Label";"Path";"Note"\r\n"a b";"red\\000.jpg";"x;y"\r\n;;\r\n10;./blue/000.jpg\r\n',
        "My labels\n\nPATH\tLABEL\nblue/000.jpg\t10 \n\nred/000.jpg\ta b\nred/000.jpg\ta b",
    ],
)
def test_a_label_file_is_read_however_it_was_saved(text, tmp_path):
    (write_classes(tmp_path, 1) / "labels.csv").write_text(text, encoding="utf-8", newline="")
    files = read_part(tmp_path / "labels.csv")
    assert (files.paths, files.classes, files.labels.tolist()) == (
        ["blue/000.jpg", "red/000.jpg"],
        ("10", "a b"),
        [0, 1],
    )


@pytest.mark.parametrize(("stored", "written"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_a_label_file_finds_an_accent_in_either_form(stored, written, tmp_path):
    (tmp_path / f"{stored}.jpg").write_bytes(b"the image")
    (tmp_path / "labels.csv").write_text(f"path,label\n{written}.jpg,a", encoding="utf-8")
    assert (tmp_path / read_part(tmp_path / "labels.csv").paths[0]).read_bytes() == b"the image"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"red/000.jpg,a\n", "needs a header"),
        (b"path,label\nred/000.jpg,a\0\n", "line 2: .* control character"),
        (b"path,label\nred/001.jpg,a\n", "line 2: .*001.jpg does not exist"),
        (b"path,label\nred/000.jpg,a\nred/000.jpg,b\n", "line 3: .* both 'a' and 'b'"),
        (b"path,label\nred/000.jpg,cat\nblue/000.jpg,Cat\n", "line 3: is 'Cat' the class 'cat'"),
        (b"path,label\nred/000.jpg\n", "No image of .* has a label"),
        (b"path,label,reviewed\nred/000.jpg,a,maybe\n", "line 2: 'reviewed' must be yes or no"),
        (b"path,label,reviewed\nred/000.jpg,a,no\n", "no reviewed rows"),
        (b"path,label,confidence\nred/000.jpg,a,0.9\n", "holds predictions"),
        (b"path,label\nred/000.jpg,caf\xe9\n", "UTF-8"),
    ],
)
def test_a_bad_label_file_is_refused_with_the_cause(content, message, tmp_path):
    (write_classes(tmp_path, 1) / "labels.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list_table(Images(tmp_path / "labels.csv"), needs_two_classes=True)


def test_many_small_files_give_the_same_pixels_and_damage_from_other_processes(tmp_path, monkeypatch):
    folder = write_classes(tmp_path / "images", 4)
    damaged = sorted(folder.glob("*/*"))[5]
    damaged.write_bytes(damaged.read_bytes()[:60])
    part = read_part(folder)
    framing = Framing(size=8, channels=3)
    expected = part.decoded(framing)

    monkeypatch.setattr(decoding, "_MANY_FILES", 2)
    monkeypatch.setattr(decoding, "BLOCK", 5)
    monkeypatch.setattr(decoding, "in_threads", None)
    monkeypatch.setattr("joblib._parallel_backends.cpu_count", lambda **_: 2)
    found = part.decoded(framing)
    np.testing.assert_array_equal(found.pixels, expected.pixels)
    assert list(found.kept) == [*range(5), *range(6, 12)] and found.skipped == {"damaged": 1}
