"""The centre and the principal axes of the user's features. `models.projection.Projected` applies them in a model."""

import dataclasses

import numpy as np

_COMPONENTS = 128
_SAMPLE = 20_000


@dataclasses.dataclass(frozen=True)
class Projection:
    centre: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, rows: np.ndarray, num_classes: int) -> "Projection":
        """Measures on these `rows` of `features`, which have unit length."""
        sample = features[rows[:: 1 + len(rows) // _SAMPLE]]
        centre = sample.mean(axis=0)
        centred = to_unit_length(sample - centre)
        _, rising = np.linalg.eigh(centred.T @ centred)
        count = max(_COMPONENTS, 2 * num_classes)
        return cls(centre, rising[:, ::-1][:, :count].copy())

    def centred(self, features: np.ndarray) -> np.ndarray:
        """Of unit length."""
        return to_unit_length(features - self.centre)

    def projected(self, features: np.ndarray) -> np.ndarray:
        """Centred, on the axes, and of unit length."""
        return to_unit_length(features @ self.axes - self.centre @ self.axes)


def to_unit_length(rows: np.ndarray) -> np.ndarray:
    """In place."""
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows) + 1e-12)[:, None]
    return rows
