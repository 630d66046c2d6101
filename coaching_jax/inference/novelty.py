"""How unlike a model's training images a new one is. Confidence would not tell: a model is as sure of strangers."""

import dataclasses
import functools
from typing import Self

import numpy as np

_SAMPLE = 2000
_RANK = 5
_FALSE_ALARMS = 0.03
_SAME_IMAGE = 1e-5
_BLOCK = 1024


@dataclasses.dataclass(frozen=True)
class ReferenceFeatures:
    """A sample of the encoder's features, before any centring, and the distance within which most of them lie."""

    sample: np.ndarray  # float16, of shape (images, features)
    radius: np.ndarray  # of shape (1,)

    @classmethod
    def of(cls, embeddings: np.ndarray, rows: np.ndarray) -> Self:
        chosen = embeddings[rows[np.linspace(0, len(rows) - 1, min(_SAMPLE, len(rows))).astype(int)]]
        unit = cls(_directions(chosen).astype(np.float16), np.ones(1, np.float32))
        radius = np.quantile(unit.novelty(chosen), 1 - _FALSE_ALARMS, method="higher")
        return cls(unit.sample, np.full(1, max(radius, _SAME_IMAGE), np.float32))

    def novelty(self, embeddings: np.ndarray) -> np.ndarray:
        """The cosine distance to the fifth nearest of the sample, in radii. Above 1, an image counts as unknown."""
        rank = max(1, min(_RANK, len(self.sample) // 4))
        distances = np.empty(len(embeddings), np.float32)
        for start in range(0, len(embeddings), _BLOCK):
            to_all = 1 - _directions(embeddings[start : start + _BLOCK]) @ self._directions.T
            nearest = np.sort(np.partition(to_all, rank)[:, : rank + 1])
            is_in_sample = nearest[:, 0] < _SAME_IMAGE  # and so no neighbour of its own
            distances[start : start + _BLOCK] = np.where(is_in_sample, nearest[:, rank], nearest[:, rank - 1])
        return distances.clip(0) / self.radius

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        return _directions(self.sample.astype(np.float32))


def novelty_cells(novelty: float) -> list[str]:
    """The columns `novelty` and `unknown`."""
    return [f"{novelty:.3f}", "yes" if round(novelty, 3) > 1 else "no"]


def _directions(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
