"""Images of more than 8 bits, as microscopes, scanners and satellites give them, and how they are brought to 8.

Such a file does not say which level is white: a camera of 12 bits writes into 16, and floats have any unit. So the
levels are measured on the training images, and kept with the model. One rule for all images keeps a dark one darker.
"""

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, ImageOps

Levels = tuple[float, float]  # the values of black and of white

_WHITES = (1, *(2**bits - 1 for bits in range(8, 17)))
_LEAST_SHARE_OF_RANGE = 0.25
_OUTLYING_PERCENT = 0.1  # hot pixels, and marks for missing data
_NO_DATA = 1e30


@dataclasses.dataclass(frozen=True)
class Depth:
    """The levels of black and white in files of whole numbers, and in files of floats."""

    integers: Levels = (0.0, 65535.0)
    floats: Levels = (0.0, 1.0)

    @classmethod
    def of_stored(cls, stored: Mapping[str, Sequence[float]] | None) -> Self:
        return cls(**{kind: (float(black), float(white)) for kind, (black, white) in (stored or {}).items()})

    @classmethod
    def of_images(cls, images: Iterable[np.ndarray]) -> Self | None:
        """Measures the levels of these images. Returns None if there are none."""
        ranges: dict[str, list[np.ndarray]] = {}
        for image in images:
            values = image.ravel()[:: 1 + image.size // 100_003].astype(np.float64)
            values = values[abs(values) < _NO_DATA]
            if len(values):
                ends = np.percentile(values, [_OUTLYING_PERCENT, 100 - _OUTLYING_PERCENT])
                ranges.setdefault("floats" if image.dtype.kind == "f" else "integers", []).append(ends)
        levels = {kind: _levels(float(np.min(ends)), float(np.max(ends))) for kind, ends in ranges.items()}
        return cls(**levels) if levels else None

    def to_stored(self) -> dict[str, Levels] | None:
        return None if self == Depth() else dataclasses.asdict(self)

    def to_8_bits(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f":
            black, white = self.floats
            scaled = np.round(255 * ((np.nan_to_num(values, nan=black).clip(black, white) - black) / (white - black)))
        else:
            black, white = self.integers
            scaled = (values.astype(np.float64) - black) * 256 // (white - black + 1)  # 256 steps of equal width
        return scaled.clip(0, 255).astype(np.uint8)

    def in_words(self) -> str:
        integers, floats = (f"{black:g} to {white:g}" for black, white in (self.integers, self.floats))
        return f"In a file of more than 8 bits, black to white is {integers} in whole numbers, and {floats} in floats."


def _levels(lowest: float, highest: float) -> Levels:
    """Returns the smallest usual range that holds the values, unless they fill too little of it."""
    white = next((white for white in _WHITES if highest <= white), None)
    if white and lowest >= 0 and (highest - lowest >= _LEAST_SHARE_OF_RANGE * white or highest == lowest):
        return 0.0, float(white)
    return lowest, highest if highest > lowest else lowest + max(1, abs(lowest))


class DeepImage(NamedTuple):
    """An image file's values as they are stored."""

    values: np.ndarray  # gray, or with three colours last
    opacity: np.ndarray | None = None  # from 0 to 1
    orientation: int = 1  # EXIF's

    def in_8_bits(self, depth: Depth) -> Image.Image:
        image = Image.fromarray(self.values if self.values.dtype == np.uint8 else depth.to_8_bits(self.values))
        if self.opacity is not None:
            image.putalpha(Image.fromarray(np.round(255 * self.opacity.clip(0, 1)).astype(np.uint8)))
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return ImageOps.exif_transpose(image)


def read_gray(image: Image.Image) -> DeepImage:
    ImageOps.exif_transpose(image, in_place=True)
    values = np.asarray(image)
    transparent = image.info.get("transparency")
    return DeepImage(values, None if transparent is None else (values != transparent).astype(np.float32))


def read_png(image: Image.Image, content: bytes) -> DeepImage:
    import imagecodecs

    values = imagecodecs.png_decode(content)
    return _of_bands(values, values.shape[-1] in (2, 4), image.getexif().get(ExifTags.Base.Orientation, 1))


def read_tiff(content: bytes) -> DeepImage:
    """Reads the first page."""
    page = _first_page(content)
    values = np.moveaxis(page.asarray(), page.axes.index("S"), -1) if "S" in page.axes else page.asarray()[..., None]
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1].name != "UNSPECIFIED"
    if page.photometric.name == "RGB" and not has_alpha:  # further bands, such as the infrared, are not seen
        values = values[..., :3]
    return _of_bands(values, has_alpha, int(page.tags.valueof("Orientation", 1)))


def tiff_pixels(content: bytes) -> int:
    page = _first_page(content)
    return page.imagewidth * page.imagelength * max(1, page.samplesperpixel // 4) * page.imagedepth


def _first_page(content: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(content)).pages.first


def _of_bands(values: np.ndarray, has_alpha: bool, orientation: int) -> DeepImage:
    opacity = None
    if has_alpha:
        opacity = values[..., -1] / (1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
        values = values[..., :-1]
    if values.ndim != 3 or values.shape[-1] not in (1, 3):
        raise ValueError(f"it has {values.shape[-1]} bands, and one or three can be read. Give others as arrays")
    return DeepImage(values[..., 0] if values.shape[-1] == 1 else values, opacity, orientation)
