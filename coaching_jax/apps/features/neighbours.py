"""The nearest rows by cosine, in blocks, so that memory grows with the rows and not with their pairs."""

from typing import NamedTuple

import numpy as np

_BLOCK = 512


class Nearest(NamedTuple):
    """Each has a row for each query, and its columns are in no order."""

    rows: np.ndarray
    cosines: np.ndarray


def nearest(known: np.ndarray, count: int, queries: np.ndarray | None = None) -> Nearest:
    """All vectors have unit length. Without `queries`, the nearest others of each `known` row. There may be fewer."""
    asking = known if queries is None else queries
    count = min(count, len(known) - (queries is None))
    found = Nearest(np.empty((len(asking), count), np.int64), np.empty((len(asking), count), np.float32))
    for start in range(0, len(asking) if count else 0, _BLOCK):
        block = slice(start, start + _BLOCK)
        cosines = asking[block] @ known.T
        if queries is None:
            np.fill_diagonal(cosines[:, start:], -np.inf)
        found.rows[block] = np.argpartition(cosines, -count)[:, -count:]
        found.cosines[block] = np.take_along_axis(cosines, found.rows[block], axis=1)
    return found
