"""RandomAugment's operations on pixel values. Each follows Pillow's, on one image of whole numbers from 0 to 255.

An operation takes `(image, level, partner)`. `level` is AutoAugment's, divided by 10; `partner` is another image.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Operation = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def auto_contrast(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    low = image.min(axis=(0, 1))
    high = image.max(axis=(0, 1))
    stretched = (image - low).astype(jnp.int32) * 255 // jnp.maximum(high - low, 1).astype(jnp.int32)
    return jnp.where(high > low, stretched, image)


def brightness(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    return _enhance(image, jnp.zeros(()), level)


def color(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    return _enhance(image, _gray(image), level)


def contrast(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    return _enhance(image, jnp.round(_gray(image).mean()), level)


def equalize(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    def one_channel(values: jax.Array) -> jax.Array:
        # Scatters and gathers are slow on a TPU. With a value's two halves one-hot, both become small matmuls.
        high, low = (jax.nn.one_hot(half, 16, dtype=jnp.float32, axis=0) for half in (values >> 4, values & 15))
        histogram = jnp.einsum("hyx,lyx->hl", high, low).ravel().astype(jnp.int32)
        step = jnp.sum(values < values.max()) // 255
        table = jnp.minimum((jnp.cumsum(histogram) - histogram + step // 2) // jnp.maximum(step, 1), 255)
        looked_up = jnp.sum(jnp.einsum("hl,hyx->lyx", table.reshape(16, 16).astype(jnp.float32), high) * low, axis=0)
        return jnp.where(step > 0, looked_up, values)

    return jax.vmap(one_channel, in_axes=2, out_axes=2)(image.astype(jnp.int32)).astype(image.dtype)


def invert(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    return 255 - image


def posterize(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    """Keeps 8 bits at level 0, and 4 at level 1."""
    dropped = jnp.minimum(jnp.round(4 * level), 7).astype(jnp.int32)
    return (image.astype(jnp.int32) >> dropped << dropped).astype(image.dtype)


def sample_pairing(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    return _blend(image, partner, 0.4 * level)


def sharpness(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    height, width, _ = image.shape
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)))
    neighbourhood = sum(padded[y : y + height, x : x + width] for y in range(3) for x in range(3))
    inside = jnp.pad(jnp.ones((height - 2, width - 2, 1), bool), ((1, 1), (1, 1), (0, 0)))
    return _enhance(image, jnp.where(inside, jnp.round((neighbourhood + 4 * image) / 13), image), level)


def solarize(image: jax.Array, level: jax.Array, partner: jax.Array) -> jax.Array:
    return jnp.where(image >= 256 * (1 - level), 255 - image, image)


OPERATIONS: dict[str, Operation] = {
    operation.__name__: operation
    for operation in (
        auto_contrast,
        brightness,
        color,
        contrast,
        equalize,
        invert,
        posterize,
        sample_pairing,
        sharpness,
        solarize,
    )
}


def _gray(image: jax.Array) -> jax.Array:
    if image.shape[-1] != 3:
        return image.mean(axis=-1, keepdims=True)
    weighted = image.astype(jnp.int32) * jnp.array([299, 587, 114])
    return ((weighted.sum(axis=-1, keepdims=True) + 500) // 1000).astype(image.dtype)


def _enhance(image: jax.Array, plain: jax.Array, level: jax.Array) -> jax.Array:
    """Moves from a version without the quality (factor 0) through the image (1) and beyond, from 0.1 to 1.9."""
    return _blend(plain, image, 0.1 + 1.8 * level)


def _blend(start: jax.Array, end: jax.Array, factor: jax.Array) -> jax.Array:
    # Products are often whole numbers. The margin keeps float rounding, which varies by device, from flooring them.
    return jnp.clip(jnp.floor(start + factor * (end - start) + 1e-3), 0, 255)
