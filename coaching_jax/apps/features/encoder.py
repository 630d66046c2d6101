"""An encoder turns images into feature vectors, and caches them. Any model can be an encoder."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np
from flax.traverse_util import flatten_dict
from PIL import Image

from coaching_jax.apps.features.cache import FeatureCache, open_cache
from coaching_jax.apps.features.projection import to_unit_length
from coaching_jax.data import images
from coaching_jax.data.copies import content_digest
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.depth import Depth
from coaching_jax.data.table import ImageTable
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError
from coaching_jax.support.trees import checksum

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Encoder:
    model: StoredModel  # its head is not used
    dtype: str

    @functools.cached_property
    def identity(self) -> str:
        """A hash of the weights and the framing. Fits store it, so it must never change."""
        weights = checksum(flatten_dict(self.model.weights, sep="/")).tobytes().hex()
        framing = self.model.framing
        described = [weights, (framing.size, float(framing.crop), framing.channels)]
        if framing.whole or framing.depth.to_stored():
            described.append(json.dumps([framing.whole, framing.depth.to_stored()]))
        return content_digest(json.dumps(described).encode()).hex()

    def with_depth(self, depth: Depth) -> "Encoder":
        if depth == self.model.framing.depth:  # a copy would compute `identity` again
            return self
        framing = dataclasses.replace(self.model.framing, depth=depth)
        return Encoder(dataclasses.replace(self.model, framing=framing), self.dtype)

    def cache(self) -> contextlib.AbstractContextManager[FeatureCache]:
        arch = re.sub(r"\W", "_", self.model.arch)[:100]
        return open_cache(f"{arch}-{self.identity}-{self.dtype}")

    def encode(self, table: ImageTable, damage: DamageCount) -> tuple[np.ndarray, np.ndarray]:
        """Returns a unit vector for each row, and a mask of the undamaged rows. The table must have its digests."""
        features, whole = self.encode_unnormalized(table, damage)
        return to_unit_length(features), whole

    def encode_unnormalized(self, table: ImageTable, damage: DamageCount) -> tuple[np.ndarray, np.ndarray]:
        """Like `encode`, but the features keep the scale that the model's own head expects."""
        features = np.zeros((len(table), self.model.width), np.float32)
        found = np.zeros(len(table), bool)
        originals = np.unique(table.originals)
        with self.cache() as cache:
            for row in originals:
                cached = cache.get(table.digests[row])
                if cached is not None:
                    features[row] = cached
                    found[row] = True
            if found.any():
                logger.info("The features of %s of %s images are cached.", f"{found.sum():,}", f"{len(originals):,}")
            for row, vector in self._compute(table, originals[~found[originals]], damage):
                cache.put(table.digests[row], vector)
                features[row] = vector
                found[row] = True
        copies = np.flatnonzero(table.originals != np.arange(len(table)))
        features[copies] = features[table.originals[copies]]
        return features, found[table.originals]

    def _compute(self, table: ImageTable, rows: np.ndarray, damage: DamageCount) -> Iterator[tuple[int, np.ndarray]]:
        framing = self.model.framing

        def frame(image: Image.Image, content: bytes) -> tuple[bytes, np.ndarray]:
            return content_digest(content), images.frame(image, framing)

        def framed_images() -> Iterator[tuple[int, np.ndarray]]:
            for row, (digest, pixels) in table.each(frame, rows, damage, "Computing features", framing.depth):
                if digest != table.digests[row]:
                    raise UserError(f"{table.name(row)} changed while it was being read. Run the command again.")
                yield row, pixels

        if len(rows):  # building the network takes time
            for row, outputs in Inference(self.model, self.dtype).stream(framed_images()):
                yield row, outputs.features


def encode_side_by_side(
    encoders: Sequence[Encoder], table: ImageTable, damage: DamageCount
) -> tuple[np.ndarray, np.ndarray]:
    """Like `Encoder.encode`, with the encoders' features concatenated as the model of `with_head` does it."""
    features, whole = zip(*(encoder.encode(table, damage) for encoder in encoders), strict=True)
    joined = features[0] if len(features) == 1 else to_unit_length(np.concatenate(features, axis=1))
    return joined, np.all(whole, axis=0)
