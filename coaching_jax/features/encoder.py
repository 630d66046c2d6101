"""An encoder turns images into feature vectors, and computes those of an image only once. Any model can be one."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Iterator

import numpy as np
from flax.traverse_util import flatten_dict
from PIL import Image

from coaching_jax.data import images
from coaching_jax.data.collection import DamageCount
from coaching_jax.data.copies import content_digest
from coaching_jax.data.table import ImageTable
from coaching_jax.features.cache import FeatureCache, open_cache
from coaching_jax.features.projection import Projection
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import cache_directory
from coaching_jax.support.trees import checksum

logger = logging.getLogger(__name__)

_VERSION = 1  # raise it when the reader, the framing or a backbone's code would give other features


@dataclasses.dataclass(frozen=True)
class Encoder:
    model: StoredModel  # its head is not used
    dtype: str

    @functools.cached_property
    def identity(self) -> str:
        """Of its weights and its framing."""
        weights = checksum(flatten_dict(self.model.weights, sep="/")).tobytes().hex()
        framing = (self.model.framing.size, float(self.model.framing.crop), self.model.framing.channels)
        return content_digest(json.dumps([weights, framing]).encode()).hex()

    def cache(self) -> contextlib.AbstractContextManager[FeatureCache]:
        arch = re.sub(r"\W", "_", self.model.arch)[:100]
        return open_cache(cache_directory("features") / f"{arch}-{self.identity}-{self.dtype}-{_VERSION}.sqlite")

    def encode(self, table: ImageTable, damage: DamageCount) -> tuple[np.ndarray, np.ndarray]:
        """A vector for each row of a table that has its digests, and which rows are whole.

        An interrupted encoding carries on from what the cache holds.
        """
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

    def with_head(self, projection: Projection, kernel: np.ndarray, classes: tuple[str, ...]) -> StoredModel:
        """This encoder, a projection and a head, as one network."""
        model = self.model
        weights = {
            kind: {**tree, "backbone": {"inner": tree.get("backbone", {})}} for kind, tree in model.weights.items()
        }
        weights["constants"]["backbone"] |= {"centre": projection.centre, "axes": projection.axes}
        weights["params"]["head"] = {"kernel": kernel, "bias": np.zeros(len(classes), np.float32)}
        return StoredModel(model.origin, f"{model.arch}_pca{len(kernel)}", classes, model.framing, weights)

    def _compute(self, table: ImageTable, rows: np.ndarray, damage: DamageCount) -> Iterator[tuple[int, np.ndarray]]:
        def frame(image: Image.Image, content: bytes) -> tuple[bytes, np.ndarray]:
            return content_digest(content), images.frame(image, self.model.framing)

        def unchanged() -> Iterator[tuple[int, np.ndarray]]:
            for row, (digest, pixels) in table.each(frame, rows, damage, "Computing features"):
                if digest != table.digests[row]:
                    raise UserError(f"{table.name(row)} changed while it was being read. Run the command again.")
                yield row, pixels

        if len(rows):  # or there is no need to build the network
            for row, outputs in Inference(self.model, self.dtype).stream(unchanged()):
                yield row, outputs.features
