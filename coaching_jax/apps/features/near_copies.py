"""Finds near copies: images that differ only by a slight rotation, shift, change of brightness or compression.

Features would not do: to DINOv2, two solar cells are often more alike than one cell and its copy. So this compares
edges, first coarsely to find candidates, and then finely, with the two images aligned.
"""

import functools

import numpy as np
import scipy.fft
import scipy.sparse
from PIL import Image

from coaching_jax.apps.features.neighbours import nearest_neighbours
from coaching_jax.apps.features.projection import to_unit_length

THUMBNAIL_SIZE = 64
_CANDIDATES = 3
_COARSE_SIMILARITY = 0.6
_FINE_SIMILARITY = 0.7
# Where all images look alike, as cells or digits do, a copy must also be far nearer than an ordinary neighbour is.
_ORDINARY_RANK = 10
_SHARE_OF_ORDINARY = 0.33
_UNRELATED_SAMPLE = 7
_SHARE_OF_UNRELATED = 0.15
_DEGREES = (0, -2, 2, -4, 4)
_MAX_SHIFT = 2


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L").resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))


def group_near_copies(thumbnails: np.ndarray) -> np.ndarray:
    """Returns, for each of a stack of thumbnails, the index of the first thumbnail that it is a near copy of."""
    count = len(thumbnails)
    coarse_size = THUMBNAIL_SIZE // 4
    coarse = thumbnails.reshape(count, coarse_size, 4, coarse_size, 4).mean(axis=(2, 4), dtype=np.float32)
    coarse_edges = to_unit_length(_edges(coarse).reshape(count, -1))
    neighbours, similarity = nearest_neighbours(coarse_edges, min(_ORDINARY_RANK, count // 2))

    @functools.cache
    def distance(first: int, second: int) -> float:
        return 1 - _fine_similarity(thumbnails[first], thumbnails[second])

    def is_copy(first: int, second: int) -> bool:
        apart = distance(first, second)
        limits = (_SHARE_OF_ORDINARY * distance(row, neighbours[row, -1]) for row in (first, second))
        return apart < 1 - _FINE_SIMILARITY and (all(apart < limit for limit in limits) or is_in_a_burst(first, apart))

    def is_in_a_burst(row: int, apart: float) -> bool:
        """Among many frames of one scene, even an ordinary neighbour is a copy. So compare with unrelated images."""
        if apart >= _SHARE_OF_UNRELATED:
            return False
        unrelated = np.linspace(0, count - 1, _UNRELATED_SAMPLE).astype(int).tolist()
        return apart < _SHARE_OF_UNRELATED * np.median([distance(row, other) for other in unrelated])

    rows, ranks = np.nonzero(similarity[:, :_CANDIDATES] > _COARSE_SIMILARITY)
    candidates = np.unique(np.sort(np.column_stack([rows, neighbours[rows, ranks]])), axis=0)
    pairs = candidates[np.array([is_copy(*pair) for pair in candidates.tolist()], bool)]
    links = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    _, groups = scipy.sparse.csgraph.connected_components(links, directed=False)
    firsts = np.unique(groups, return_index=True)[1]
    if 1 < len(firsts) <= count // 2:  # a long burst falls into pieces, since each frame has only a few candidates
        firsts = firsts[group_near_copies(thumbnails[firsts])]
    return firsts[groups]


def _edges(images: np.ndarray) -> np.ndarray:
    """Returns both gradients, without the margin that a rotation empties. The root gives weight to faint texture."""
    margin = images.shape[-1] // 8
    gradients = np.stack(np.gradient(images, axis=(-2, -1)), axis=-3)[..., margin:-margin, margin:-margin]
    return np.sign(gradients) * abs(gradients) ** 0.25


def _fine_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the correlation of two images' edges, at the best rotation and shift."""
    rotated = [Image.fromarray(first).convert("F").rotate(degrees, Image.Resampling.BILINEAR) for degrees in _DEGREES]
    edges = _edges(np.array([second, *rotated], np.float32))
    edges = to_unit_length(edges.reshape(len(edges), -1)).reshape(edges.shape)
    spectra = scipy.fft.rfft2(edges)
    by_shift = scipy.fft.irfft2((spectra[1:] * spectra[0].conj()).sum(axis=1))
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    return float(by_shift[:, shifts[:, None], shifts].max())
