"""Decides which image the user labels next.

Suggested images are harder than most, so every third image is drawn at random, and only those measure the accuracy.
"""

import itertools
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from coaching_jax.data.copies import content_digest

_RANDOM_EVERY = 3
_MAX_RESERVED = 400
_QUEUE_LENGTH = 12
_ON_SCREEN = 2  # the first images of a queue: the one that is shown, and the one that the next key shows
_SECONDS_UNTIL_ABANDONED = 150  # a browser lets a hidden tab ask only once a minute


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


class TabQueues:
    """Remembers which images each open tab is about to show, so that no two tabs ask for the same one."""

    def __init__(self, strategy: QueryStrategy) -> None:
        self._strategy = strategy
        self._queues: dict[str, list[int]] = {}
        self._asked_at: dict[str, float] = {}

    def refill(
        self, tab: str, held: Sequence[int], suggestions: Sequence[int], taken: set[int], turn: int
    ) -> list[int]:
        """Returns the tab's new queue. It starts with the images that the tab has `held` in their places."""
        self._asked_at[tab] = now = time.monotonic()
        others = [
            queue
            for other, queue in self._queues.items()
            if other != tab and now - self._asked_at[other] < _SECONDS_UNTIL_ABANDONED
        ]
        on_screen = {image for queue in others for image in queue[:_ON_SCREEN]}
        kept = [image for image in held if image not in taken and image not in on_screen]
        # Only when nothing else is left does it take images that wait further back in another queue.
        for elsewhere in (set().union(*others), on_screen):
            queries = self._strategy.queries(suggestions, {*taken, *kept, *elsewhere}, turn + len(kept))
            new = list(itertools.islice(queries, _QUEUE_LENGTH - len(kept)))
            if new:
                break
        self._queues[tab] = kept + new
        return self._queues[tab]

    def release(self, tab: str) -> None:
        self._queues.pop(tab, None)
