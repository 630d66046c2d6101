"""One small batch of a run's images in its weak and its strong view, to show what the networks learn from."""

import base64
import io

import jax
import numpy as np
from PIL import Image

from coaching_jax.augment.views import AugmentSettings, strong_view, weak_view
from coaching_jax.data import images
from coaching_jax.data.collection import Encoded
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.data.settings import Framing

_COUNT = 10
_SIDE = 96


def views_of(pool: EvaluationSet, framing: Framing, augment: AugmentSettings) -> dict[str, list[str]]:
    """By each row's title, PNG files in base64. `framing` is that of training."""
    indices = pool.indices[:: max(1, len(pool.indices) // _COUNT)][:_COUNT]
    originals = pool.collection.decoded(framing, indices, pool.damage)
    if not len(originals):
        return {}
    pixels = originals.pixels
    if augment.crop == "inception":
        assert isinstance(pool.collection, Encoded)
        pixels = _inception_crops(pool.collection, originals.kept, framing)
    weak_key, strong_key = jax.random.split(jax.random.key(0))
    rows = {
        "Image": originals.pixels,
        "Weak": jax.jit(weak_view, static_argnums=1)(pixels, augment, weak_key),
        "Strong": jax.jit(strong_view, static_argnums=1)(pixels, augment, strong_key),
    }
    return {title: [_png(image) for image in np.asarray(row)] for title, row in rows.items()}


def _inception_crops(collection: Encoded, indices: np.ndarray, framing: Framing) -> np.ndarray:
    from coaching_jax.data.tf.pipeline import Cropper

    cropper = Cropper(framing, inception=True)
    decoded = [np.asarray(images.decode(content, framing.depth)) for content in collection.read(indices.tolist())]
    return np.stack([cropper.crop(image, np.array([0, seed])) for seed, image in enumerate(decoded)])


def _png(pixels: np.ndarray) -> str:
    """An image that has not three channels is shown as their mean."""
    if pixels.shape[-1] != 3:
        pixels = pixels.mean(axis=-1)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.thumbnail((_SIDE, _SIDE))
    content = io.BytesIO()
    image.save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()
