"""The one reader of image files, and the one way to bring an image to a network's size."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from coaching_jax.data.settings import Framing
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif"}
    | {".heic", ".heif", ".hif", ".bmp", ".tif", ".tiff", ".jp2", ".ppm", ".pgm"}
)
UNREAD_SUFFIXES = frozenset({".svg", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".psd", ".dcm"})
MAX_PIXELS = 89_478_485  # Pillow's own limit


class DamagedImage(Exception):
    """The bytes are not a whole image. The message says why."""


class TooLarge(DamagedImage):
    def __init__(self) -> None:
        super().__init__(f"it is past the limit of {MAX_PIXELS:,} pixels")


def open_header(content: bytes) -> Image.Image:
    """An image whose pixels are not decoded yet."""
    if content[4:8] == b"ftyp":  # HEIC, as phones save it, needs a plugin
        import pi_heif

        pi_heif.register_heif_opener()
    try:
        image = Image.open(io.BytesIO(content))
    except Image.DecompressionBombError:
        raise TooLarge from None
    except Image.UnidentifiedImageError:
        raise DamagedImage("not an image" if content else "empty") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise DamagedImage(str(error)) from error
    if image.width * image.height > MAX_PIXELS:
        raise TooLarge
    return image


def decode(content: bytes) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit RGB, on white where it is transparent."""
    image = open_header(content)
    try:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit gray, which convert() would clip to white
            levels = np.asarray(image)
            gray = np.where(levels == image.info.get("transparency"), 255, levels >> 8)
            image = Image.fromarray(gray.clip(0, 255).astype(np.uint8))
        elif image.mode == "F":  # white is 1, and convert() would give black
            image = Image.fromarray(np.round(255 * np.nan_to_num(np.asarray(image)).clip(0, 1)).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:
        raise DamagedImage(str(error)) from error


def frame(image: Image.Image, framing: Framing) -> np.ndarray:
    """uint8 pixels of shape (size, size, channels)."""
    if framing.channels not in (1, 3):
        raise UserError(f"This network takes {framing.channels} channels, which no image file has. Give it arrays.")
    return np.atleast_3d(_central_square(image.convert("L" if framing.channels == 1 else "RGB"), framing))


def frame_arrays(images: np.ndarray, framing: Framing) -> np.ndarray:
    """`frame` for a stack of shape (count, height, width, channels), of uint8 or of floats whose white is 255."""
    shape = (framing.size, framing.size, framing.channels)
    if images.shape[1:] == shape and framing.crop == 1:
        return images
    channels = images.shape[-1]
    is_picture = images.dtype == np.uint8 and {channels, framing.channels} <= {1, 3}
    if not is_picture and channels != framing.channels:
        raise UserError(f"The network takes images with {framing.channels} channels, and these have {channels}.")
    framed = np.empty((len(images), *shape), images.dtype)
    for index, image in enumerate(images):
        if is_picture:
            framed[index] = frame(Image.fromarray(image[..., 0] if channels == 1 else image), framing)
        else:
            for channel in range(channels):
                framed[index, ..., channel] = _central_square(Image.fromarray(image[..., channel]), framing)
    return framed


def on_pixel_scale(images: np.ndarray, framing: Framing) -> np.ndarray:
    """uint8 always runs from black to white. Other numbers have a meaning only for a network that learned from such."""
    if images.dtype == np.uint8:
        return images
    if framing.levels is None:
        raise UserError(f"This network learned from uint8 images, so it cannot tell what is white in {images.dtype}.")
    return framing.to_pixels(images.astype(np.float32))


def as_input(image: PathLike | np.ndarray, framing: Framing) -> np.ndarray:
    """A file or an array from the user, framed."""
    if isinstance(image, str | os.PathLike):
        try:
            return frame(decode(Path(image).read_bytes()), framing)
        except DamagedImage as reason:
            raise UserError(f"{image} is damaged: {reason}.") from reason
    array = np.asarray(image)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif" or not np.isfinite(array).all():
        raise UserError(
            f"An image is finite numbers of shape (height, width[, channels]), not {array.dtype}{array.shape}."
        )
    return frame_arrays(on_pixel_scale(np.atleast_3d(array)[None], framing), framing)[0]


def checked_array(image: Any) -> np.ndarray:
    """A picture such as a file could hold, with an axis for the channels."""
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)) or not array.size:
        raise UserError(f"An image must be uint8, of shape (height, width[, 1 or 3]), not {array.dtype}{array.shape}.")
    return np.atleast_3d(array)


def _central_square(image: Image.Image, framing: Framing) -> np.ndarray:
    side = min(image.size) * framing.crop
    left = (image.width - side) / 2
    top = (image.height - side) / 2
    box = (left, top, left + side, top + side)
    # As public backbones were trained. On images enlarged sevenfold, bilinear would cost DINOv2 3 to 9 points.
    return np.asarray(image.resize((framing.size, framing.size), Image.Resampling.BICUBIC, box))
