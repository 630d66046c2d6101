"""Finds images that are one picture, slightly turned, shifted, dimmed or saved again.

Features would not do: to DINOv2, two solar cells are often more alike than one cell and its copy. So this compares
edges, first coarsely to find candidates, and then finely, with the two images laid over each other.
"""

import functools

import numpy as np
import scipy.fft
import scipy.sparse
from PIL import Image

from coaching_jax.apps.features.neighbours import nearest
from coaching_jax.apps.features.projection import to_unit_length

SIDE = 64
_CANDIDATES = 3
_COARSE_LIKENESS = 0.6
_FINE_LIKENESS = 0.7
# Where all images look alike, as cells or digits do, a copy must also be far nearer than an ordinary neighbour is.
_ORDINARY_RANK = 10
_SHARE_OF_ORDINARY = 0.33
_STRANGERS = 7
_SHARE_OF_ANY = 0.15
_DEGREES = (0, -2, 2, -4, 4)
_LONGEST_SHIFT = 2


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def group_near_copies(thumbnails: np.ndarray) -> np.ndarray:
    """For each of the `thumbnails`, of shape (images, SIDE, SIDE), the first that is the same picture."""
    count = len(thumbnails)
    coarse = thumbnails.reshape(count, SIDE // 4, 4, SIDE // 4, 4).mean(axis=(2, 4), dtype=np.float32)
    others, likeness = nearest(to_unit_length(_edges(coarse).reshape(count, -1)), min(_ORDINARY_RANK, count // 2))
    likest_first = np.argsort(-likeness, axis=1, kind="stable")
    others = np.take_along_axis(others, likest_first, axis=1)
    likeness = np.take_along_axis(likeness, likest_first, axis=1)

    @functools.cache
    def distance(first: int, second: int) -> float:
        return 1 - _fine_likeness(thumbnails[first], thumbnails[second])

    def is_copy(first: int, second: int) -> bool:
        apart = distance(first, second)
        limits = (_SHARE_OF_ORDINARY * distance(row, others[row, -1]) for row in (first, second))
        return apart < 1 - _FINE_LIKENESS and (all(apart < limit for limit in limits) or is_in_a_burst(first, apart))

    def is_in_a_burst(row: int, apart: float) -> bool:
        """Among many frames of one scene, even an ordinary neighbour is a copy. Then any images are the measure."""
        strangers = np.linspace(0, count - 1, _STRANGERS).astype(int).tolist()
        return apart < _SHARE_OF_ANY and apart < _SHARE_OF_ANY * np.median(
            [distance(row, other) for other in strangers]
        )

    rows, ranks = np.nonzero(likeness[:, :_CANDIDATES] > _COARSE_LIKENESS)
    candidates = np.unique(np.sort(np.column_stack([rows, others[rows, ranks]])), axis=0)
    pairs = candidates[np.array([is_copy(*pair) for pair in candidates.tolist()], bool)]
    links = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    _, groups = scipy.sparse.csgraph.connected_components(links, directed=False)
    firsts = np.unique(groups, return_index=True)[1]
    if 1 < len(firsts) <= count // 2:  # a long burst falls into pieces, since each frame has only a few candidates
        firsts = firsts[group_near_copies(thumbnails[firsts])]
    return firsts[groups]


def _edges(images: np.ndarray) -> np.ndarray:
    """Both gradients, away from the corners that turning empties. The root lets faint texture count beside outlines."""
    margin = images.shape[-1] // 8
    gradients = np.stack(np.gradient(images, axis=(-2, -1)), axis=-3)[..., margin:-margin, margin:-margin]
    return np.sign(gradients) * abs(gradients) ** 0.25


def _fine_likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of their edges, at the best turn and shift."""
    turned = [Image.fromarray(first).convert("F").rotate(degrees, Image.Resampling.BILINEAR) for degrees in _DEGREES]
    edges = _edges(np.array([second, *turned], np.float32))
    edges = to_unit_length(edges.reshape(len(edges), -1)).reshape(edges.shape)
    spectra = scipy.fft.rfft2(edges)
    by_shift = scipy.fft.irfft2((spectra[1:] * spectra[0].conj()).sum(axis=1))
    shifts = np.arange(-_LONGEST_SHIFT, _LONGEST_SHIFT + 1)
    return float(by_shift[:, shifts[:, None], shifts].max())
