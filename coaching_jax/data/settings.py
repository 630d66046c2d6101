"""The `data.` keys. docs/config.md describes each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from coaching_jax.data.depth import Depth, Levels
from coaching_jax.support.schema import Count, ImageSize, OptionalImageSize, Percentage, PositiveCount, PositiveFraction

# Values of `data.name` for runs that cannot find their images from the `data.` keys.
GIVEN_TO_FIT = "fit"
GIVEN_IN_PYTHON = "arrays"


@dataclasses.dataclass(frozen=True)
class Framing:
    """How an image becomes a network's input: its central square, of `crop` times the shorter side, at `size`."""

    size: int
    crop: float = 1.0
    channels: int = 3
    levels: Levels | None = None  # for a network that learned from arrays of floats
    whole: bool = False  # whether to take `crop` of both sides and squash that, in place of the square
    depth: Depth = dataclasses.field(default_factory=Depth)

    @classmethod
    def of_stored(
        cls,
        size: int,
        crop: float,
        channels: int,
        levels: Sequence[float] | None = None,
        whole: bool = False,
        depth: Mapping[str, Sequence[float]] | None = None,
    ) -> Self:
        ends = None if levels is None else (levels[0], levels[1])
        return cls(size, crop, channels, ends, whole, Depth.of_stored(depth))

    def to_stored(self) -> dict[str, Any]:
        optional = {"levels": self.levels, "whole": self.whole, "depth": self.depth.to_stored()}
        stored = {"size": self.size, "crop": self.crop, "channels": self.channels}
        return stored | {name: value for name, value in optional.items() if value}

    def to_pixels(self, values: Any) -> Any:
        """Scales the user's floats so that white is 255. Nothing is rounded or clipped."""
        if self.levels is None:
            return values
        black, white = self.levels
        return (values - black) * (255 / (white - black))

    def in_words(self) -> str:
        kind = {1: "gray", 3: "RGB"}.get(self.channels, f"with {self.channels} channels")
        values = f"8-bit {kind}"
        if self.levels:
            values = f"float32 {kind}, where {self.levels[0]:g} is black and {self.levels[1]:g} white"
        part = f"its central square, whose side is {self.crop:g} times the shorter side"
        if self.whole:
            part = "all of it" if self.crop == 1 else f"the central {self.crop:g} of its width and of its height"
        deep = "" if self.levels else f" {self.depth.in_words()}"
        return (
            f"Turn the image upright and make it {values}.{deep} Take {part}, and resize that to "
            f"{self.size}x{self.size} with Pillow's BICUBIC filter, which antialiases. "
            "The model does all normalisation."
        )


class Columns(NamedTuple):
    """The columns of paths and of labels, as the user names them. A blank one is told from the header."""

    path: str = ""
    label: str = ""

    @classmethod
    def of_overrides(cls, overrides: Mapping[str, Any]) -> Self:
        return cls(str(overrides.get("data.path_column", "")), str(overrides.get("data.label_column", "")))


@dataclasses.dataclass(frozen=True)
class DataSettings:
    name: str = "cifar10"
    path: str = ""
    unlabeled: str = ""
    validation: str = ""
    test: str = ""
    path_column: str = ""
    label_column: str = ""
    image_size: ImageSize = 32
    framing: Literal["square", "whole"] = "square"
    eval_size: OptionalImageSize = 0
    eval_crop: PositiveFraction = 1.0
    num_labeled: PositiveCount | Percentage | Literal["all"] = "all"
    num_unlabeled: PositiveCount | Literal["all"] = "all"
    labeled_imbalance: float = 0.0
    unlabeled_imbalance: float = 0.0
    num_classes: PositiveCount = 1000
    num_validation: Count | Percentage = 0
    split: Literal["ordered", "stratified", "proportional"] = "stratified"
    split_seed: Count = 0
    split_file: str = ""

    def training_framing(self, channels: int, levels: Levels | None = None, depth: Depth | None = None) -> Framing:
        return Framing(self.image_size, 1, channels, levels, self.framing == "whole", depth or Depth())

    def evaluation_framing(self, channels: int, levels: Levels | None = None, depth: Depth | None = None) -> Framing:
        framing = self.training_framing(channels, levels, depth)
        return dataclasses.replace(framing, size=self.eval_size or self.image_size, crop=self.eval_crop)
