"""Which image comes next. Chosen images are no fair sample, so every third is drawn at random, to give the accuracy."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from coaching_jax.data.copies import content_digest

_EVERY = 3
_MOST_RESERVED = 400


class Card(NamedTuple):
    image: int
    is_random: bool


class Dealer:
    """The images that may be drawn at random are set aside at the start, and never suggested or shown with a guess.

    Otherwise a grid would take the easy images first, and the draws would be from the hard ones that are left.
    """

    def __init__(self, names: Sequence[str]) -> None:
        """`names` are the images' paths within their folder, so that every sitting has the same order."""
        self.order = sorted(range(len(names)), key=lambda image: content_digest(os.fsencode(names[image])))
        self._draws = self.order[: min(_MOST_RESERVED, len(names) // _EVERY)]
        self.reserved = frozenset(self._draws)

    def deal(self, suggestions: Iterable[int], taken: Collection[int], turn: int) -> Iterator[Card]:
        """Without the images that are `taken`. `turn` counts the cards before these."""
        draws = (Card(image, True) for image in self._draws if image not in taken)
        suggested = dict.fromkeys(image for image in suggestions if image not in taken)
        chosen = (Card(image, False) for image in suggested)
        rest = (
            Card(image, False)
            for image in self.order[len(self._draws) :]
            if image not in taken and image not in suggested
        )
        while True:
            turn += 1
            sources = (chosen, draws, rest) if turn % _EVERY else (draws, chosen, rest)
            card = next((card for source in sources for card in source), None)
            if card is None:
                return
            yield card
