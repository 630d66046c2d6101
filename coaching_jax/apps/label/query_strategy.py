"""Decides which image the user labels next.

Suggested images are harder than most, so every third image is drawn at random, and only those measure the accuracy.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from coaching_jax.data.copies import content_digest

_RANDOM_EVERY = 3
_MAX_RESERVED = 400


class QueryStrategy:
    """The images for the random draws are reserved at the start, and are never suggested or shown with a guess.

    Otherwise the user would confirm the easy images in a grid, and the draws would come from the hard ones left over.
    """

    def __init__(self, names: Sequence[str]) -> None:
        """`names` are the images' paths within their folder, so that every session has the same order."""
        shuffled = sorted(range(len(names)), key=lambda image: content_digest(os.fsencode(names[image])))
        count = min(_MAX_RESERVED, len(names) // _RANDOM_EVERY)
        self.draws = shuffled[:count]
        self.others = shuffled[count:]
        self.reserved = frozenset(self.draws)

    def queries(self, suggestions: Iterable[int], taken: Collection[int], turn: int) -> Iterator[int]:
        """Yields every image that is not `taken`, in the order to ask. `turn` counts the queries before these."""
        suggestions = dict.fromkeys(suggestions)
        suggested = (image for image in suggestions if image not in taken)
        draws = (image for image in self.draws if image not in taken)
        rest = (image for image in self.others if image not in taken and image not in suggestions)
        while True:
            turn += 1
            sources = (suggested, draws, rest) if turn % _RANDOM_EVERY else (draws, suggested, rest)
            query = next((image for source in sources for image in source), None)
            if query is None:
                return
            yield query
