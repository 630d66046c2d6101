"""The `data.` keys. docs/config.md describes each."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

from coaching_jax.support.schema import Count, ImageSize, OptionalImageSize, Percentage, PositiveCount, PositiveFraction

Levels = tuple[float, float]  # the values of black and of white


@dataclasses.dataclass(frozen=True)
class Framing:
    """How an image becomes a network's input: its central square, of `crop` times the shorter side, at `size`."""

    size: int
    crop: float = 1.0
    channels: int = 3
    levels: Levels | None = None  # for a network that learned from floats

    @classmethod
    def of_stored(cls, size: int, crop: float, channels: int, levels: Sequence[float] | None = None) -> Self:
        return cls(size, crop, channels, None if levels is None else (levels[0], levels[1]))

    def to_pixels(self, values: Any) -> Any:
        """From the user's floats to the scale of pixels, on which white is 255. Nothing is rounded or clipped."""
        if self.levels is None:
            return values
        black, white = self.levels
        return (values - black) * (255 / (white - black))

    def in_words(self) -> str:
        kind = {1: "gray", 3: "RGB"}.get(self.channels, f"with {self.channels} channels")
        values = f"8-bit {kind}"
        if self.levels:
            values = f"float32 {kind}, where {self.levels[0]:g} is black and {self.levels[1]:g} white"
        return (
            f"Turn the image upright and make it {values}. Take its central "
            f"square, whose side is {self.crop:g} times the shorter side, and resize that to {self.size}x{self.size} "
            "with Pillow's BICUBIC filter, which antialiases. The model does all normalisation."
        )


@dataclasses.dataclass(frozen=True)
class DataSettings:
    name: str = "cifar10"
    path: str = ""
    unlabeled: str = ""
    validation: str = ""
    test: str = ""
    image_size: ImageSize = 32
    eval_size: OptionalImageSize = 0
    eval_crop: PositiveFraction = 1.0
    num_labeled: PositiveCount | Percentage | Literal["all"] = "all"
    num_classes: PositiveCount = 1000
    num_validation: Count | Percentage = 0
    split: Literal["ordered", "stratified"] = "stratified"
    split_seed: Count = 0

    def evaluation_framing(self, channels: int, levels: Levels | None = None) -> Framing:
        return Framing(self.eval_size or self.image_size, self.eval_crop, channels, levels)
