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
    """Resamples bilinearly. What comes from outside the image is `fill`."""
    side = len(image)
    centre = (side - 1) / 2
    x, y = jnp.arange(side)[None, :] - centre, jnp.arange(side)[:, None] - centre
    source_x, source_y = (row[0] * x + row[1] * y + row[2] + centre for row in matrix[:2])

    def one_channel(channel: jax.Array) -> jax.Array:
        return jax.scipy.ndimage.map_coordinates(channel, [source_y, source_x], order=1)

    return jax.vmap(one_channel, in_axes=2, out_axes=2)(image - fill) + fill


def shift(image: jax.Array, offset: jax.Array, reach: int) -> jax.Array:
    """The usual pad-and-crop: moves by `offset - reach` pixels down and across, and reflects at the edges."""
    padded = jnp.pad(image, ((reach, reach), (reach, reach), (0, 0)), mode="reflect")
    return jax.lax.dynamic_slice(padded, (*offset, jnp.zeros_like(offset[0])), image.shape)


def cutout(image: jax.Array, centre: jax.Array, size: int, fill: jax.Array | float) -> jax.Array:
    """Covers a square, which may reach over the edge (DeVries and Taylor, 2017)."""
    distance = jnp.arange(len(image)) - (centre[:, None] - size // 2)
    rows, columns = (distance >= 0) & (distance < size)
    return jnp.where(rows[:, None, None] & columns[None, :, None], fill, image)


def _signed(level: jax.Array, draws: jax.Array) -> jax.Array:
    return jnp.where(draws[0] < 0, -level, level)


def _rotation(angle: jax.Array) -> jax.Array:
    return _matrix(xx=jnp.cos(angle), xy=-jnp.sin(angle), yx=jnp.sin(angle), yy=jnp.cos(angle))


_Entry = jax.Array | float


def _matrix(xx: _Entry = 1, xy: _Entry = 0, x: _Entry = 0, yx: _Entry = 0, yy: _Entry = 1, y: _Entry = 0) -> jax.Array:
    return jnp.array([[xx, xy, x], [yx, yy, y], [0, 0, 1]], jnp.float32)
