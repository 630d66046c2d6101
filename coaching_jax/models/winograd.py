"""A 3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

XLA has no such kernel for a CPU. Its transforms are matrix products here, which pays on small maps with many channels.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

MAX_SIDE = 8  # above this, the transforms cost more than they save

_TILE = 4  # outputs along each side of a tile
_POINTS = _TILE + 2  # the inputs that they read, and the products that they take
# Their B transposed, G, and A transposed.
_OF_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OF_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TO_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Square `images` (side, side, count, inputs) with `kernel` (3, 3, inputs, outputs), padded with one zero."""
    side, _, count, inputs = images.shape
    of_input, to_output = _tiled_transforms(side, images.dtype)
    tiles = len(of_input) // _POINTS

    transformed = _on_both_axes(of_input, images)
    by_point = transformed.reshape(_POINTS, tiles, _POINTS, tiles * count, inputs).swapaxes(1, 2)
    weights = _on_both_axes(_OF_KERNEL.astype(kernel.dtype), kernel)
    products = by_point.reshape(_POINTS**2, -1, inputs) @ weights.reshape(_POINTS**2, inputs, -1)

    by_tile = products.reshape(_POINTS, _POINTS, tiles, -1).swapaxes(1, 2)
    return _on_both_axes(to_output, by_tile.reshape(len(of_input), len(of_input), count, -1))


def _tiled_transforms(side: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """From a row of pixels to every point of every tile, and back. They cut the tiles and pad, too."""
    tiles = math.ceil(side / _TILE)
    of_input = np.zeros((_POINTS, tiles, tiles * _TILE + 2), dtype)
    to_output = np.zeros((tiles * _TILE, _POINTS, tiles), dtype)
    for tile in range(tiles):
        start = tile * _TILE
        of_input[:, tile, start : start + _POINTS] = _OF_INPUT
        to_output[start : start + _TILE, :, tile] = _TO_OUTPUT
    return of_input[:, :, 1 : side + 1].reshape(-1, side), to_output[:side].reshape(side, -1)


def _on_both_axes(matrix: np.ndarray, array: jax.Array) -> jax.Array:
    """`matrix @ array @ matrix.T`, on the first two axes."""
    after, before = matrix.shape
    if before * after <= _TILE * _POINTS:  # one larger product is then faster than two passes
        result = jnp.dot(np.kron(matrix, matrix), array.reshape(before**2, -1))
    else:
        rows = jnp.dot(matrix, array.reshape(before, -1)).reshape(after, before, -1)
        result = jnp.broadcast_to(matrix, (after, after, before)) @ rows
    return result.reshape(after, after, *array.shape[2:])
