"""The one reader of image files, and the one way to bring an image to a network's size."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from coaching_jax.data.depth import DeepImage, Depth, read_gray, read_png, read_tiff, tiff_pixels
from coaching_jax.data.settings import Framing
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif"}
    | {".heic", ".heif", ".hif", ".bmp", ".tif", ".tiff", ".jp2", ".ppm", ".pgm"}
)
UNREAD_SUFFIXES = frozenset({".svg", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".psd", ".dcm"})
DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".jp2", ".pgm")  # of files that may have more than 8 bits
MAX_PIXELS = 89_478_485  # Pillow's own limit
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FULL_RANGE = Depth()


class DamagedImage(Exception):
    """The bytes are not a whole image. The message says why."""


class TooLarge(DamagedImage):
    def __str__(self) -> str:
        return f"it is past the limit of {MAX_PIXELS:,} pixels"


def check_header(content: bytes) -> None:
    """Raises DamagedImage if that much can be told without the pixels."""
    _open(content)


def decode(content: bytes, depth: Depth = _FULL_RANGE) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, on white where it is transparent."""
    image = _open(content)
    with _as_damage():
        deep = _deep_image(image, content)
        image = deep.in_8_bits(depth) if deep else image
        assert image is not None
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        image.info["was_deep"] = deep is not None
        return image


def deep_values(content: bytes) -> np.ndarray | None:
    """Returns the stored values of an image of more than 8 bits, or None for any other."""
    image = _open(content)
    with _as_damage():
        deep = _deep_image(image, content)
    return deep.values if deep else None


def is_upright(content: bytes) -> bool:
    """Returns whether an image's EXIF data asks for no rotation."""
    if b"Exif\0\0" not in content[: 2**18]:
        return True
    with contextlib.suppress(DamagedImage), _as_damage():
        return Image.open(io.BytesIO(content)).getexif().get(ExifTags.Base.Orientation, 1) == 1
    return False


def is_blank(image: Image.Image) -> bool:
    """Returns whether a decoded image has one colour. One of more than 8 bits is blank if few levels are left."""
    extrema: Any = image.getextrema()
    return max(high - low for low, high in extrema) < (16 if image.info.get("was_deep") else 1)


def _open(content: bytes) -> Image.Image | None:
    """Returns the image without decoding its pixels, or None for a TIFF that only tifffile can read."""
    if content[4:8] == b"ftyp":  # HEIC, as phones save it, needs a plugin
        import pi_heif

        pi_heif.register_heif_opener()
    with _as_damage():
        try:
            image = Image.open(io.BytesIO(content))
            pixels = image.width * image.height
        except Image.DecompressionBombError:
            raise TooLarge from None
        except Image.UnidentifiedImageError:
            if not content.startswith(_TIFF):
                raise DamagedImage("not an image" if content else "empty") from None
            image = None
            pixels = tiff_pixels(content)
    if pixels > MAX_PIXELS:
        raise TooLarge
    return image


def _deep_image(image: Image.Image | None, content: bytes) -> DeepImage | None:
    """Pillow keeps more than 8 bits only in gray images, so other libraries read those in colour."""
    if image is None:
        return read_tiff(content)
    if image.mode.startswith(("I", "F")):
        return read_gray(image)
    if image.format == "TIFF" and np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8:
        return read_tiff(content) if image.mode.startswith("RGB") else None
    if image.format == "PNG" and content[24] == 16:  # the bits of a sample, in its header
        return read_png(image, content)
    return None


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (DamagedImage, ImportError):
        raise
    except Exception as error:  # decoders raise many kinds
        raise DamagedImage(str(error)) from error


def frame(image: Image.Image, framing: Framing) -> np.ndarray:
    """Returns uint8 pixels of shape (size, size, channels)."""
    if framing.channels not in (1, 3):
        raise UserError(f"This network takes {framing.channels} channels, which no image file has. Give it arrays.")
    return np.atleast_3d(_framed_part(image.convert("L" if framing.channels == 1 else "RGB"), framing))


def frame_arrays(images: np.ndarray, framing: Framing) -> np.ndarray:
    """Frames a stack of shape (count, height, width, channels), of uint8 or of floats whose white is 255."""
    shape = (framing.size, framing.size, framing.channels)
    if images.shape[1:] == shape and framing.crop == 1:
        return images
    channels = images.shape[-1]
    can_convert = is_picture(images) and framing.channels in (1, 3)
    if not can_convert and channels != framing.channels:
        raise UserError(f"The network takes images with {framing.channels} channels, and these have {channels}.")
    framed = np.empty((len(images), *shape), images.dtype)
    for index, image in enumerate(images):
        if can_convert:
            framed[index] = frame(Image.fromarray(image[..., 0] if channels == 1 else image), framing)
        else:
            for channel in range(channels):
                framed[index, ..., channel] = _framed_part(Image.fromarray(image[..., channel]), framing)
    return framed


def on_pixel_scale(images: np.ndarray, framing: Framing) -> np.ndarray:
    """Returns values in which white is 255. Only a network that learned from floats knows what is white in floats."""
    if images.dtype == np.uint8:
        return images
    if framing.levels is None:
        raise UserError(f"This network learned from uint8 images, so it cannot tell what is white in {images.dtype}.")
    return framing.to_pixels(images.astype(np.float32))


def as_input(image: PathLike | np.ndarray, framing: Framing) -> np.ndarray:
    """Returns the framed pixels of a user's file or array."""
    if isinstance(image, str | os.PathLike):
        try:
            return frame(decode(Path(image).read_bytes(), framing.depth), framing)
        except DamagedImage as reason:
            raise UserError(f"{image} is damaged: {reason}.") from reason
    array = np.asarray(image)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif" or not np.isfinite(array).all():
        raise UserError(
            f"An image is finite numbers of shape (height, width[, channels]), not {array.dtype}{array.shape}."
        )
    return frame_arrays(on_pixel_scale(np.atleast_3d(array)[None], framing), framing)[0]


def is_picture(pixels: np.ndarray) -> bool:
    """Returns whether an image file could hold these pixels, whose last axis is the channels."""
    return pixels.dtype == np.uint8 and pixels.shape[-1] in (1, 3)


def as_file(picture: np.ndarray) -> bytes:
    """Returns a picture as a PPM file. Stored fingerprints and cached features depend on these very bytes."""
    height, width, channels = picture.shape
    return b"P%d\n%d %d\n255\n" % (5 if channels == 1 else 6, width, height) + picture.tobytes()


def checked_array(image: Any) -> np.ndarray:
    """Returns a user's picture with an axis for the channels, or refuses it."""
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)) or not array.size:
        raise UserError(f"An image must be uint8, of shape (height, width[, 1 or 3]), not {array.dtype}{array.shape}.")
    return np.atleast_3d(array)


def _framed_part(image: Image.Image, framing: Framing) -> np.ndarray:
    width, height = image.size if framing.whole else (min(image.size), min(image.size))
    left = (image.width - width * framing.crop) / 2
    top = (image.height - height * framing.crop) / 2
    box = (left, top, left + width * framing.crop, top + height * framing.crop)
    # As public backbones were trained. On images enlarged sevenfold, bilinear would cost DINOv2 3 to 9 points.
    return np.asarray(image.resize((framing.size, framing.size), Image.Resampling.BICUBIC, box))
