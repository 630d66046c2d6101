"""Runs a stored model on images: it decodes, frames and batches them, and computes the outputs on one device."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from coaching_jax.data.collection import Collection
from coaching_jax.data.decoding import DamageCount
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models.network import Network, Outputs
from coaching_jax.support import compiler

Tag = TypeVar("Tag")


class Predictions(NamedTuple):
    """The indices of the undamaged images, and a row of outputs for each."""

    indices: np.ndarray
    features: np.ndarray
    logits: np.ndarray
    embeddings: np.ndarray


class Inference:
    def __init__(self, model: StoredModel, dtype: Any = "float32") -> None:
        self._model = model
        self._network, weights = model.network(dtype)
        self._weights = jax.device_put(weights)
        # A CPU is fastest while a batch's activations fit in its cache.
        pixels = 2**18 if jax.default_backend() == "cpu" else 2**22
        images = int(np.clip(pixels // model.framing.size**2, 1, 256))
        self._batch_size = power_of_two(images // 2 + 1)

    def predict(self, collection: Collection, indices: np.ndarray, damage: DamageCount) -> Predictions:
        """Returns the outputs for these images all at once, so they must fit in memory."""
        tagged = list(self.stream(collection.framed(self._model.framing, indices, damage)))
        whole = np.array([index for index, _ in tagged], np.int64)
        if not tagged:
            widths = (self._model.width, len(self._model.classes), self._model.embedding_width)
            return Predictions(whole, *(np.zeros((0, width), np.float32) for width in widths))
        return Predictions(whole, *map(np.stack, zip(*(outputs for _, outputs in tagged), strict=True)))

    def stream(self, images: Iterable[tuple[Tag, np.ndarray]]) -> Iterator[tuple[Tag, Outputs]]:
        """Yields each framed image's tag and outputs. The device computes one batch while the next is read."""
        remaining = iter(images)
        in_flight = []
        size = 0
        for batch in iter(lambda: list(itertools.islice(remaining, self._batch_size)), []):
            tags, pixels = zip(*batch, strict=True)
            size = size or power_of_two(len(batch))  # the last batch is padded, so that a stream compiles once
            padded = np.resize(pixels, (size, *pixels[0].shape))
            in_flight.append((tags, _compiled_outputs()(self._network, self._weights, padded)))
            if len(in_flight) > 1:
                yield from _unbatched(*in_flight.pop(0))
        for tags, outputs in in_flight:
            yield from _unbatched(tags, outputs)


def _unbatched(tags: tuple[Tag, ...], batch: Outputs) -> Iterator[tuple[Tag, Outputs]]:
    outputs = jax.device_get(batch)
    for row, tag in enumerate(tags):
        yield tag, Outputs(*(array[row] for array in outputs))


@functools.cache
def _compiled_outputs() -> Any:
    options = compiler.options(jax.default_backend(), training=False)
    return jax.jit(Network.outputs, static_argnums=0, compiler_options=options)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
