"""Keeps a corrected label from coming back when the file or the folder that had it is given again."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from coaching_jax.apps.fit.parent import Parent
from coaching_jax.data import listing
from coaching_jax.data.collection import Collection
from coaching_jax.data.copies import content_digest
from coaching_jax.data.manifest import Entry, LabelHistory

logger = logging.getLogger(__name__)


def without_corrected(labeled: Collection, parent: Parent, locations: Sequence[str]) -> Collection:
    """Leaves out each label that this very source had before it was corrected. `locations` are this fit's --labeled."""
    source = max((location for location in locations if labeled.origin.startswith(location)), key=len, default=None)
    corrected = {
        (digest, label)
        for digest, label, earlier_source in parent.images.history.corrected
        if source in parent.images.places(earlier_source)
    }
    if not corrected:
        return labeled
    digests = (content_digest(labeled.read([row])[0]).hex() for row in range(len(labeled)))
    names = (labeled.classes[label] for label in labeled.labels)
    is_corrected = np.array([pair in corrected for pair in zip(digests, names, strict=True)], bool)
    if is_corrected.any():
        logger.info(
            "%s still has %s labels that were corrected since, such as that of %s. The corrections stand. "
            "To change one back, give it in a new file.",
            source,
            f"{is_corrected.sum():,}",
            labeled.name(int(is_corrected.argmax())),
        )
    return labeled.without(is_corrected, "corrected since").labeled_rows()


def history_after(parent: Parent, replaced: Iterable[Entry], locations: Sequence[str]) -> LabelHistory:
    """Returns the parent's history with the labels that this fit has `replaced`, by those at its own `locations`."""
    history = parent.images.history
    earlier = [*history.sources, *listing.stored_locations(parent.record, "labeled")]
    sources = {place for source in earlier for place in parent.images.places(source)} | {parent.predictions}
    corrected = {
        (digest, label, place) for digest, label, source in history.corrected for place in parent.images.places(source)
    }
    corrected |= {(entry.digest, str(entry.label), source) for entry in replaced for source in sources - set(locations)}
    return LabelHistory(sorted(sources), sorted(corrected))
