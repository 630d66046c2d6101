"""Operations that move pixels.

RandomAugment's are 3x3 matrices, from a place in the result to a place in the source, measured from the centre.
Several of them multiply into one matrix, so an image is resampled once.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

GRAY = 128.0

# Takes the level (AutoAugment's, divided by 10), five uniform draws from -1 to 1, and the image's side.
Operation = Callable[[jax.Array, jax.Array, int], jax.Array]

_MAX_ANGLE = jnp.pi / 6
_MAX_SHEAR = 0.3
_MAX_SHIFT = 10 / 32  # of the side


def rotate(level: jax.Array, draws: jax.Array, side: int) -> jax.Array:
    return _rotation(_MAX_ANGLE * _signed(level, draws))


def shear_x(level: jax.Array, draws: jax.Array, side: int) -> jax.Array:
    return _matrix(xy=_MAX_SHEAR * _signed(level, draws))


def shear_y(level: jax.Array, draws: jax.Array, side: int) -> jax.Array:
    return _matrix(yx=_MAX_SHEAR * _signed(level, draws))


def translate_x(level: jax.Array, draws: jax.Array, side: int) -> jax.Array:
    return _matrix(x=jnp.round(_MAX_SHIFT * side * _signed(level, draws)))


def translate_y(level: jax.Array, draws: jax.Array, side: int) -> jax.Array:
    return _matrix(y=jnp.round(_MAX_SHIFT * side * _signed(level, draws)))


def jitter(level: jax.Array, draws: jax.Array, side: int) -> jax.Array:
    """Not in the paper: a little rotation, scaling, shear and shift at once, for images too small for the others."""
    angle, zoom, shear, x, y = level * draws
    scale = 1 + 0.3 * zoom
    return compose(_rotation(_MAX_ANGLE * angle), _matrix(scale, 0.4 * shear, side / 4 * x, 0, scale, side / 4 * y))


OPERATIONS: dict[str, Operation] = {
    operation.__name__: operation for operation in (rotate, shear_x, shear_y, translate_x, translate_y, jitter)
}


def compose(first: jax.Array, second: jax.Array) -> jax.Array:
    """The matrix of `first` followed by `second`. Written out, since accelerators round a matmul's inputs."""
    return jnp.sum(first[:, :, None] * second[None, :, :], axis=1)


def warp(image: jax.Array, matrix: jax.Array, fill: jax.Array | float) -> jax.Array:
    """Resamples linearly. What comes from outside the image is `fill`."""
    return jax.lax.platform_dependent(image - fill, matrix, tpu=warp_in_two_passes, default=warp_by_gather) + fill


def warp_by_gather(image: jax.Array, matrix: jax.Array) -> jax.Array:
    x, y, centre = _grid(image)
    source_x, source_y = (row[0] * x + row[1] * y + row[2] + centre for row in matrix[:2])

    def one_channel(channel: jax.Array) -> jax.Array:
        return jax.scipy.ndimage.map_coordinates(channel, [source_y, source_x], order=1)

    return jax.vmap(one_channel, in_axes=2, out_axes=2)(image)


def warp_in_two_passes(image: jax.Array, matrix: jax.Array) -> jax.Array:
    """Along the rows, then along the columns (Catmull and Smith, 1980), with no gather: a TPU gathers slowly."""
    steep = abs(matrix[1, 1]) < abs(matrix[0, 1])  # near a right angle the first pass would squeeze the rows to nothing
    image = jnp.where(steep, image.swapaxes(0, 1), image)
    (xx, xy, x_shift), (yx, yy, y_shift) = jnp.where(steep, matrix[:2][::-1], matrix[:2])
    (places,), _, _ = _grid(image)
    # Row v of the source reaches column x of the result at y = (v - yx * x - y_shift) / yy.
    rows = _resample(image.swapaxes(0, 1), xx - xy * yx / yy, xy * (places - y_shift) / yy + x_shift)
    return _resample(rows.swapaxes(0, 1), yy, yx * places + y_shift)


def _resample(image: jax.Array, scale: jax.Array, offsets: jax.Array) -> jax.Array:
    """Row y of column x comes from row `scale * y + offsets[x]`, measured from the centre.

    Each column is rolled by the whole part of its offset. Then all columns read the same three rows, which is a matmul.
    """
    side = len(image)
    (_, y, centre) = _grid(image)
    rolls = jnp.floor(offsets).astype(jnp.int32)
    first_rows = jnp.floor(scale * y + centre).astype(jnp.int32)
    for bit in range((side - 1).bit_length()):
        image = jnp.where((rolls % side >> bit & 1)[:, None], _roll_up(image, 1 << bit), image)
    result = jnp.zeros(image.shape, jnp.float32)
    for rows in (first_rows, first_rows + 1, first_rows + 2):
        source = rows + rolls
        weights = jnp.maximum(0, 1 - abs(scale * y + centre + offsets - source)) * (source >= 0) * (source < side)
        picked = jnp.einsum("yv,vxc->yxc", jax.nn.one_hot(rows[:, 0] % side, side, dtype=image.dtype), image)
        result += weights[:, :, None] * picked
    return result


def _roll_up(image: jax.Array, rows: int) -> jax.Array:
    """As two pads, which fuse with what reads them. `jnp.roll`'s slices are copied first."""
    up, around = (jax.lax.pad(image, 0.0, ((by, -by, 0), (0, 0, 0), (0, 0, 0))) for by in (-rows, len(image) - rows))
    return up + around


def shift(image: jax.Array, offset: jax.Array) -> jax.Array:
    """The usual pad-and-crop: moves by `offset` rows and columns, and reflects at the edges. It needs no gather."""
    last = len(image) - 1
    sources = last - abs(last - abs(jnp.arange(len(image)) + offset[:, None]))
    rows, columns = jax.nn.one_hot(sources, len(image), dtype=image.dtype)
    return jnp.einsum("xu,yuc->yxc", columns, jnp.einsum("yv,vuc->yuc", rows, image))


def cutout(image: jax.Array, centre: jax.Array, size: int, fill: jax.Array | float) -> jax.Array:
    """Covers a square, which may reach over the edge (DeVries and Taylor, 2017)."""
    distance = jnp.arange(len(image)) - (centre[:, None] - size // 2)
    rows, columns = (distance >= 0) & (distance < size)
    return jnp.where(rows[:, None, None] & columns[None, :, None], fill, image)


def _grid(image: jax.Array) -> tuple[jax.Array, jax.Array, float]:
    """A row of x and a column of y, both measured from the centre, and the centre."""
    centre = (len(image) - 1) / 2
    places = jnp.arange(len(image), dtype=jnp.float32) - centre
    return places[None, :], places[:, None], centre


def _signed(level: jax.Array, draws: jax.Array) -> jax.Array:
    return jnp.where(draws[0] < 0, -level, level)


def _rotation(angle: jax.Array) -> jax.Array:
    return _matrix(xx=jnp.cos(angle), xy=-jnp.sin(angle), yx=jnp.sin(angle), yy=jnp.cos(angle))


_Entry = jax.Array | float


def _matrix(xx: _Entry = 1, xy: _Entry = 0, x: _Entry = 0, yx: _Entry = 0, yy: _Entry = 1, y: _Entry = 0) -> jax.Array:
    return jnp.array([[xx, xy, x], [yx, yy, y], [0, 0, 1]], jnp.float32)
