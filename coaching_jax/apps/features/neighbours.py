"""Nearest neighbours among unit vectors."""

import numpy as np
from sklearn.neighbors import NearestNeighbors


def nearest_neighbours(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and the cosines of up to `count` others for each unit vector, the nearest first."""
    count = min(count, len(points) - 1)
    if not count:
        return np.zeros((len(points), 0), int), np.zeros((len(points), 0), np.float32)
    # On unit vectors, Euclidean distance gives the same order as the cosine, and scikit-learn is faster with it.
    distances, indices = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(points).kneighbors()
    return indices, (1 - distances**2 / 2).astype(np.float32)
