"""Which values of an array are black and white, and whether all the arrays of a data set agree on that."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from coaching_jax.data.collection import Arrays, Collection
from coaching_jax.data.depth import Levels
from coaching_jax.support.errors import UserError

_MAX_RATIO = 16  # between the largest values of two parts
_MAX_SPAN_BESIDE_UNIT_RANGE = 2.5  # standardized pixels span 3 or more
_LARGEST_NORMALIZED = 8


def with_levels(train: Collection, pool: Sequence[Collection]) -> Collection:
    """Sets black and white for floats: 0 and 1 where those fit, and else the lowest and the highest value."""
    if not isinstance(train, Arrays) or _is_8_bits(train):
        return train
    ranges = [_value_range(part) for part in (train, *pool) if isinstance(part, Arrays) and len(part)]
    black = min(low for low, _ in ranges)
    white = max(high for _, high in ranges)
    if black == white:
        raise UserError(f"Every pixel of {train.origin} is {black}.")
    return dataclasses.replace(train, levels=(0.0, 1.0) if _is_unit_range((black, white)) else (black, white))


def check_scales(train: Collection, others: Sequence[Collection]) -> None:
    """Refuses arrays whose values are on another scale than those of the training images."""
    arrays = [part for part in others if isinstance(part, Arrays) and len(part) and part.origin != train.origin]
    if not arrays or not isinstance(train, Arrays) or not len(train):
        return
    expected = _value_range(train)
    for part in arrays:
        if not (_is_8_bits(train) and _is_8_bits(part)):
            check_scale(part, expected, train.origin)
            continue
        found = _value_range(part)
        smaller_peak, larger_peak = sorted([found[1], expected[1]])
        if smaller_peak == 1 and larger_peak > _MAX_RATIO:  # divided by 255, and cast back
            raise _other_scale(part, found, expected, train.origin)


def check_scale(part: Collection, expected: Levels, expected_of: str) -> None:
    """Refuses arrays that are not on the scale of floats with the `expected` range."""
    if not isinstance(part, Arrays) or not len(part):
        return
    found = _value_range(part)
    fits = _pixels_fit(found, expected) if _is_8_bits(part) else _floats_fit(found, expected)
    if not fits:
        raise _other_scale(part, found, expected, expected_of)


def _floats_fit(first: Levels, second: Levels) -> bool:
    """Tells apart the usual scales: 0 to 255, 0 to 1, -1 to 1, and standardized."""
    smaller_peak, larger_peak = sorted(max(-low, high) for low, high in (first, second))
    (lowest, its_highest), (other_lowest, _) = sorted([first, second])
    is_one_centred = lowest < -its_highest / 2 and other_lowest >= 0
    widest_span = max(high - low for low, high in (first, second))
    is_one_unit_range = any(map(_is_unit_range, (first, second))) and widest_span > _MAX_SPAN_BESIDE_UNIT_RANGE
    return not (is_one_centred or is_one_unit_range or 0 < _MAX_RATIO * smaller_peak < larger_peak)


def _pixels_fit(pixels: Levels, floats: Levels) -> bool:
    """White is 255 in 8 bits. That suits floats that are normalized or are such pixels, and none in other units."""
    black, white = floats
    is_normalized = max(-black, white) <= _LARGEST_NORMALIZED
    return pixels[1] != 1 and (is_normalized or (black >= 0 and 128 <= white <= 255))


def _other_scale(part: Arrays, found: Levels, expected: Levels, expected_of: str) -> UserError:
    return UserError(
        f"The values of {part.origin} run from {found[0]:g} to {found[1]:g}, and those of {expected_of} from "
        f"{expected[0]:g} to {expected[1]:g}. Scale both alike, and give both as floats."
    )


def _is_unit_range(levels: Levels) -> bool:
    return levels[0] >= 0 and 0.5 <= levels[1] <= 1


def _is_8_bits(part: Arrays) -> bool:
    return part.array.values.dtype == np.uint8


def _value_range(part: Arrays) -> Levels:
    pixels = part.pixels
    return float(pixels.min()), float(pixels.max())
