"""The centre and the axes of the user's features. `models.projection.Projected` applies them in a model."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from coaching_jax.apps.features.neighbours import nearest

_COMPONENTS = 128  # for each encoder
_SAMPLE = 20_000
_WHITENING_SAMPLE = 2048
_WHITENING_NEIGHBOURS = 5
_ROWS_FOR_WHITENING = 256  # with fewer, neighbours are often of other classes, and the whitening fades out
_TINY = 1e-12


@dataclasses.dataclass(frozen=True)
class Projection:
    centre: np.ndarray
    scales: np.ndarray  # for each feature. They give every encoder the same spread
    axes: np.ndarray  # with the scales in them

    @classmethod
    def of(cls, features: np.ndarray, rows: np.ndarray, num_classes: int, widths: Sequence[int] = ()) -> "Projection":
        """Measures on these `rows` of `features`, which have unit length. `widths` are those of several encoders."""
        sample = features[rows[:: 1 + len(rows) // _SAMPLE]]
        centre = sample.mean(axis=0)
        centred = sample - centre
        scales = _equal_spreads(centred, widths or [len(centre)])
        centred = to_unit_length(centred * scales)
        principal = _principal_axes(centred, max(_COMPONENTS * max(1, len(widths)), 2 * num_classes))
        some = centred[:: 1 + len(centred) // _WHITENING_SAMPLE]
        whitening = _whitening_between_neighbours(to_unit_length(some @ principal))
        return cls(centre, scales, scales[:, None] * (principal @ whitening))

    def centred(self, features: np.ndarray) -> np.ndarray:
        """Of unit length."""
        return to_unit_length((features - self.centre) * self.scales)

    def projected(self, features: np.ndarray) -> np.ndarray:
        """Centred, on the axes, and of unit length."""
        return to_unit_length(features @ self.axes - self.centre @ self.axes)


def to_unit_length(rows: np.ndarray) -> np.ndarray:
    """In place."""
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows) + _TINY)[:, None]
    return rows


def _equal_spreads(centred: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    parts = np.split(centred, np.cumsum(widths)[:-1], axis=1)
    spreads = np.array([np.linalg.norm(part) + _TINY for part in parts], np.float32)
    return np.repeat(spreads[0] / spreads, widths)


def _principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    rows, width = centred.shape
    if count < rows < width:  # the smaller of the two products has the same eigenvalues
        squares, left = np.linalg.eigh(centred @ centred.T)
        return centred.T @ left[:, -count:] / np.sqrt(squares[-count:].clip(1e-6))
    if rows <= count < width:
        return np.pad(scipy.linalg.orth(centred.T), ((0, 0), (0, count)))[:, :count]
    return np.linalg.eigh(centred.T @ centred)[1][:, -count:]


def _whitening_between_neighbours(points: np.ndarray) -> np.ndarray:
    """Neighbours mostly share a class, so what they differ in matters little: light, pose, background. This shrinks it.

    It is Fisher's discriminant, with the scatter between neighbours in place of that within the classes.
    """
    neighbours = nearest(points, _WHITENING_NEIGHBOURS)
    weights = neighbours.cosines.clip(0)[..., None] ** 1.5
    differences = (weights * (points[:, None] - points[neighbours.rows])).reshape(-1, points.shape[1])
    variances, directions = np.linalg.eigh(differences.T @ differences)
    floor = variances.mean() * (1 + (_ROWS_FOR_WHITENING / len(points)) ** 2) + _TINY
    return directions / np.sqrt(1 + variances.clip(0) / floor)
