"""What a report shows of a model's images: its confusions, its confident mistakes, doubted labels and strangers."""

import base64
import collections
import dataclasses
import functools
import io
from typing import Any

import numpy as np
from PIL import Image

from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.settings import Framing
from coaching_jax.inference import review
from coaching_jax.inference.scores import probabilities

FILE = "findings.json"  # a fit stores its findings, since its images may be arrays
FORMAT_VERSION = 1
SHOWN = 24
_THUMBNAIL = 96
_GUESSED = 6
_TOP_CLASSES = 5


@dataclasses.dataclass(frozen=True)
class Judged:
    """Some images of a collection, and a model's logits for them."""

    collection: Collection
    indices: np.ndarray
    logits: np.ndarray
    framing: Framing  # the model's

    @functools.cached_property
    def beliefs(self) -> np.ndarray:
        return probabilities(self.logits)

    @property
    def labels(self) -> np.ndarray:
        return self.collection.labels[self.indices]


def findings(
    classes: tuple[str, ...],
    *,
    scored_on: str,
    scored: Judged,
    labeled: Judged,
    guessed_by: str,
    guessed: Judged,
    unfamiliar: Judged,
) -> dict[str, Any]:
    """What findings.json holds. `guessed` are unlabeled images, and `unfamiliar` the strangest of them, in order."""
    pairs = collections.Counter(zip(scored.labels.tolist(), scored.beliefs.argmax(axis=1).tolist(), strict=True))
    mistakes = review.mistakes(scored.beliefs, scored.labels)
    suspects = review.doubted(labeled.beliefs, labeled.labels)
    return {
        "format_version": FORMAT_VERSION,
        "classes": classes,
        "scored_on": scored_on,
        "confusion": [[truth, guess, count] for (truth, guess), count in sorted(pairs.items())],
        "mistakes": [picture(scored, place, scored.labels[place]) for place in mistakes[:SHOWN]],
        "suspects": [picture(labeled, place, labeled.labels[place]) for place in suspects[:SHOWN]],
        "guessed_by": guessed_by,
        "guesses": [_guess(guessed, place) for place in review.across_entropy(guessed.beliefs, _GUESSED)],
        "unfamiliar": [picture(unfamiliar, place) for place in range(len(unfamiliar.indices))],
    }


def _guess(images: Judged, place: int) -> dict[str, Any]:
    """As in the paper's Figure 2: an image with its entropy and its top classes."""
    belief = images.beliefs[place]
    top = [[int(label), float(belief[label])] for label in np.argsort(-belief)[:_TOP_CLASSES]]
    return picture(images, place) | {"entropy": float(review.entropy(belief)), "top": top}


def picture(images: Judged, place: int, label: int = NO_LABEL) -> dict[str, Any]:
    index = images.indices[place]
    belief = images.beliefs[place]
    return {
        "name": images.collection.name(index),
        "label": int(label),
        "predicted": int(belief.argmax()),
        "confidence": float(belief.max()),
        "jpeg": base64.b64encode(_thumbnail(images, index)).decode(),
    }


def _thumbnail(images: Judged, index: int) -> bytes:
    """An image that has not three channels is shown as their mean."""
    framing = dataclasses.replace(images.framing, size=_THUMBNAIL, crop=1, channels=images.collection.channels)
    (pixels,) = images.collection.decoded(framing, np.array([index])).pixels
    if framing.channels != 3:
        pixels = pixels.mean(axis=-1)
    content = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(content, "JPEG", quality=85)
    return content.getvalue()
