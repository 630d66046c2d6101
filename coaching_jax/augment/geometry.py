"""Moves and covers pixels: affine warps, shifts, cutout and CutMix.

A warp's 3x3 matrix maps a position in the result to a position in the source, both measured from the image's centre.
"""

import jax
import jax.numpy as jnp

GRAY = 128.0

_Entry = jax.Array | float


def affine(xx: _Entry = 1, xy: _Entry = 0, x: _Entry = 0, yx: _Entry = 0, yy: _Entry = 1, y: _Entry = 0) -> jax.Array:
    return jnp.array([[xx, xy, x], [yx, yy, y], [0, 0, 1]], jnp.float32)


def rotation(angle: jax.Array) -> jax.Array:
    return affine(xx=jnp.cos(angle), xy=-jnp.sin(angle), yx=jnp.sin(angle), yy=jnp.cos(angle))


def compose(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the matrix of `first` followed by `second`. It avoids a matmul, whose inputs an accelerator rounds."""
    return jnp.sum(first[:, :, None] * second[None, :, :], axis=1)


def warp(image: jax.Array, matrix: jax.Array, fill: jax.Array | float) -> jax.Array:
    """Resamples the image bilinearly. Pixels from outside it get the value `fill`."""
    return jax.lax.platform_dependent(image - fill, matrix, tpu=warp_in_two_passes, default=warp_by_gather) + fill


def warp_by_gather(image: jax.Array, matrix: jax.Array) -> jax.Array:
    x, y, centre = _grid(image)
    source_x, source_y = (row[0] * x + row[1] * y + row[2] + centre for row in matrix[:2])

    def one_channel(channel: jax.Array) -> jax.Array:
        return jax.scipy.ndimage.map_coordinates(channel, [source_y, source_x], order=1)

    return jax.vmap(one_channel, in_axes=2, out_axes=2)(image)


def warp_in_two_passes(image: jax.Array, matrix: jax.Array) -> jax.Array:
    """Warps the rows and then the columns (Catmull and Smith, 1980). It needs no gather, which is slow on a TPU."""
    steep = abs(matrix[1, 1]) < abs(matrix[0, 1])  # near a right angle the first pass would squeeze the rows to nothing
    image = jnp.where(steep, image.swapaxes(0, 1), image)
    (xx, xy, x_shift), (yx, yy, y_shift) = jnp.where(steep, matrix[:2][::-1], matrix[:2])
    (positions,), _, _ = _grid(image)
    # Row v of the source reaches column x of the result at y = (v - yx * x - y_shift) / yy.
    rows = _resample(image.swapaxes(0, 1), xx - xy * yx / yy, xy * (positions - y_shift) / yy + x_shift)
    return _resample(rows.swapaxes(0, 1), yy, yx * positions + y_shift)


def _resample(image: jax.Array, scale: jax.Array, offsets: jax.Array) -> jax.Array:
    """Row y of column x comes from row `scale * y + offsets[x]`, measured from the centre.

    Each column is rolled by the whole part of its offset. Then all columns read the same three rows, which is a matmul.
    """
    side = len(image)
    _, y, centre = _grid(image)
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
    """Rolls by adding two pads, which XLA fuses into their consumer. It would copy the slices of `jnp.roll`."""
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


def cutmix(images: jax.Array, chance: float, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """CutMix (Yun et al., 2019), but with a box for each image, where the authors draw one for the batch.

    Returns the images, each with a square of the previous one pasted in, and the share of each that this covers.
    """
    chance_key, area_key, centre_key = jax.random.split(key, 3)
    count, side = images.shape[:2]
    area = jax.random.uniform(area_key, (count, 1, 1)) * jax.random.bernoulli(chance_key, chance, (count, 1, 1))
    centres = jax.random.uniform(centre_key, (count, 2, 1)) * side
    inside = abs(jnp.arange(side) + 0.5 - centres) < side * jnp.sqrt(area) / 2
    box = inside[:, 0, :, None, None] & inside[:, 1, None, :, None]
    return jnp.where(box, jnp.roll(images, 1, axis=0), images), box.mean(axis=(1, 2, 3), dtype=images.dtype)


def _grid(image: jax.Array) -> tuple[jax.Array, jax.Array, float]:
    """Returns a row of x and a column of y coordinates, both measured from the centre, and that centre."""
    centre = (len(image) - 1) / 2
    positions = jnp.arange(len(image), dtype=jnp.float32) - centre
    return positions[None, :], positions[:, None], centre
