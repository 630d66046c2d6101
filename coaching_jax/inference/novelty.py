"""Detects out-of-distribution images by their distance from the training images.

Confidence would not do, since a model is just as confident on classes that it has never seen.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

_MAX_SAMPLE = 2000
_NEIGHBOUR_RANK = 5
_FALSE_ALARM_RATE = 0.03
_SAME_IMAGE_DISTANCE = 1e-5
_MIN_LENGTH = 1e-12


@dataclasses.dataclass(frozen=True)
class ReferenceFeatures:
    """A sample of the training images' embeddings, and the distance from it within which most of them lie."""

    sample: np.ndarray  # float16, of shape (images, features)
    radius: np.ndarray  # of shape (1,)

    @classmethod
    def of(cls, embeddings: np.ndarray, rows: np.ndarray) -> Self:
        chosen = embeddings[rows[np.linspace(0, len(rows) - 1, min(_MAX_SAMPLE, len(rows))).astype(int)]]
        unscaled = cls(_directions(chosen).astype(np.float16), np.ones(1, np.float32))
        radius = np.quantile(unscaled.novelty(chosen), 1 - _FALSE_ALARM_RATE, method="higher")
        return cls(unscaled.sample, np.full(1, max(radius, _SAME_IMAGE_DISTANCE), np.float32))

    def novelty(self, embeddings: np.ndarray) -> np.ndarray:
        """Returns the cosine distance to the fifth nearest of the sample, in radii. Above 1, an image is unknown."""
        rank = self._rank
        euclidean, _ = self._index.kneighbors(_directions(embeddings), rank + 1)
        distances = euclidean**2 / 2
        is_in_sample = distances[:, 0] < _SAME_IMAGE_DISTANCE  # an image is not its own neighbour
        return np.where(is_in_sample, distances[:, rank], distances[:, rank - 1]).astype(np.float32) / self.radius

    def traced_novelty(self, embeddings: jax.Array) -> jax.Array:
        """Computes `novelty` in JAX, for an export."""
        sample = _directions(self.sample.astype(np.float32))
        queries = embeddings / jnp.maximum(jnp.linalg.norm(embeddings, axis=1, keepdims=True), _MIN_LENGTH)
        # Where all images are alike, 1 minus the cosine would lose its digits in float32. Centring keeps them.
        centre = sample.mean(axis=0)
        sample = sample - centre
        queries = queries - centre
        products = jnp.matmul(queries, sample.T, precision="highest")
        distances = ((queries**2).sum(axis=1, keepdims=True) + (sample**2).sum(axis=1)) / 2 - products
        nearest = -jax.lax.top_k(-distances, self._rank + 1)[0]
        is_in_sample = nearest[:, 0] < _SAME_IMAGE_DISTANCE
        return jnp.where(is_in_sample, nearest[:, self._rank], nearest[:, self._rank - 1]) / self.radius

    @property
    def _rank(self) -> int:
        return max(1, min(_NEIGHBOUR_RANK, len(self.sample) // 4))

    @functools.cached_property
    def _index(self) -> Any:
        from sklearn.neighbors import NearestNeighbors  # imported here, or every command would take 0.8 s longer

        return NearestNeighbors(algorithm="brute").fit(_directions(self.sample.astype(np.float32)))


def novelty_cells(novelty: float) -> list[str]:
    """Returns the cells of the CSV columns `novelty` and `unknown`."""
    return [f"{novelty:.3f}", "yes" if round(novelty, 3) > 1 else "no"]


def _directions(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _MIN_LENGTH)
