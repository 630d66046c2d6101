"""Centres, reduces and whitens the user's features. `models.projection.Projected` does the same inside a model."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from coaching_jax.apps.features.neighbours import nearest_neighbours

_COMPONENTS = 128  # for each encoder
_PCA_SAMPLE = 20_000
_WHITENING_SAMPLE = 2048
_WHITENING_NEIGHBOURS = 5
_ROWS_FOR_WHITENING = 256  # with fewer, neighbours are often of other classes, and the whitening fades out
_EPSILON = 1e-12


@dataclasses.dataclass(frozen=True)
class Projection:
    centre: np.ndarray
    scales: np.ndarray  # a factor for each feature, which gives every encoder the same variance
    axes: np.ndarray  # already multiplied by the scales

    @classmethod
    def of(cls, features: np.ndarray, rows: np.ndarray, num_classes: int, widths: Sequence[int] = ()) -> "Projection":
        """Fits these `rows` of `features`, which have unit length. `widths` counts each encoder's features."""
        sample = features[rows[:: 1 + len(rows) // _PCA_SAMPLE]]
        centre = sample.mean(axis=0)
        centred = sample - centre
        scales = _equalising_scales(centred, widths or [len(centre)])
        centred = to_unit_length(centred * scales)
        principal = _principal_axes(centred, max(_COMPONENTS * max(1, len(widths)), 2 * num_classes))
        subsample = centred[:: 1 + len(centred) // _WHITENING_SAMPLE]
        whitening = _whitening_between_neighbours(to_unit_length(subsample @ principal))
        return cls(centre, scales, scales[:, None] * (principal @ whitening))

    def centred_between_classes(self, features: np.ndarray, labels: np.ndarray) -> "Projection":
        """Moves the centre to the mean of the classes' means, where the pool's mix of classes cannot shift it.

        The mean of a skewed pool lies inside its largest class, whose images would then point in all directions.
        """
        centre = np.average(features, axis=0, weights=1 / np.bincount(labels)[labels])
        return dataclasses.replace(self, centre=centre.astype(np.float32))

    def unreduced(self) -> "Projection":
        """Returns the projection that only centres and scales, as `centred` does."""
        return dataclasses.replace(self, axes=np.diag(self.scales))

    def centred(self, features: np.ndarray) -> np.ndarray:
        return to_unit_length((features - self.centre) * self.scales)

    def projected(self, features: np.ndarray) -> np.ndarray:
        """Returns the centred features' coordinates on the axes, scaled to unit length."""
        return to_unit_length(features @ self.axes - self.centre @ self.axes)


def to_unit_length(rows: np.ndarray) -> np.ndarray:
    """Scales the rows in place, and returns them."""
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows) + _EPSILON)[:, None]
    return rows


def _equalising_scales(centred: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    parts = np.split(centred, np.cumsum(widths)[:-1], axis=1)
    norms = np.array([np.linalg.norm(part) + _EPSILON for part in parts], np.float32)
    return np.repeat(norms[0] / norms, widths)


def _principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    rows, width = centred.shape
    if count < rows < width:  # the Gram matrix is smaller than the covariance, and has the same eigenvalues
        squares, left = np.linalg.eigh(centred @ centred.T)
        return centred.T @ left[:, -count:] / np.sqrt(squares[-count:].clip(1e-6))
    if rows <= count < width:
        return np.pad(scipy.linalg.orth(centred.T), ((0, 0), (0, count)))[:, :count]
    return np.linalg.eigh(centred.T @ centred)[1][:, -count:]


def _whitening_between_neighbours(points: np.ndarray) -> np.ndarray:
    """Returns a matrix that shrinks the directions in which neighbours differ, such as light, pose and background.

    Neighbours mostly share a class, so those directions matter little. This is Fisher's discriminant, with the scatter
    between neighbours in place of the scatter within classes.
    """
    neighbours, cosines = nearest_neighbours(points, _WHITENING_NEIGHBOURS)
    weights = cosines.clip(0)[..., None] ** 1.5
    differences = (weights * (points[:, None] - points[neighbours])).reshape(-1, points.shape[1])
    variances, directions = np.linalg.eigh(differences.T @ differences)
    floor = variances.mean() * (1 + (_ROWS_FOR_WHITENING / len(points)) ** 2) + _EPSILON
    return directions / np.sqrt(1 + variances.clip(0) / floor)
