"""What a report shows of a model's predictions: confusions, confident mistakes, suspect labels and outliers."""

import base64
import collections
import dataclasses
import functools
import io
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import softmax

from coaching_jax.data.collection import NO_LABEL, Collection
from coaching_jax.data.settings import Framing
from coaching_jax.inference import review

FILE = "findings.json"  # a fit stores its findings, since its images may be arrays that exist only in memory
FORMAT_VERSION = 1
SHOWN = 24  # images in a gallery
_SHOWN_WITH_TOP_CLASSES = 6
_TOP_CLASSES = 5
_THUMBNAIL_SIZE = 96


@dataclasses.dataclass(frozen=True)
class PredictedImages:
    """Some images of a collection, and a model's logits for them."""

    collection: Collection
    indices: np.ndarray
    logits: np.ndarray
    framing: Framing  # the model's

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        return softmax(self.logits, axis=1)

    @property
    def labels(self) -> np.ndarray:
        return self.collection.labels[self.indices]

    def picture(self, row: int, label: int = NO_LABEL) -> dict[str, Any]:
        """Returns a gallery's entry for the image of this row of the logits."""
        return {
            "name": self.collection.name(self.indices[row]),
            "label": int(label),
            "predicted": int(self.probabilities[row].argmax()),
            "confidence": float(self.probabilities[row].max()),
            "jpeg": base64.b64encode(self._thumbnail(row)).decode(),
        }

    def picture_with_top_classes(self, row: int) -> dict[str, Any]:
        """Returns an entry with the prediction's entropy and top classes, as in the paper's Figure 2."""
        probabilities = self.probabilities[row]
        top = [[int(label), float(probabilities[label])] for label in np.argsort(-probabilities)[:_TOP_CLASSES]]
        return self.picture(row) | {"entropy": float(review.entropy(probabilities)), "top": top}

    def _thumbnail(self, row: int) -> bytes:
        framing = dataclasses.replace(self.framing, size=_THUMBNAIL_SIZE, crop=1, channels=self.collection.channels)
        (pixels,) = self.collection.decoded(framing, self.indices[[row]]).pixels
        if framing.channels != 3:
            pixels = pixels.mean(axis=-1)
        content = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(content, "JPEG", quality=85)
        return content.getvalue()


def findings(
    classes: tuple[str, ...],
    *,
    scored_on: str,
    scored: PredictedImages,
    labeled: PredictedImages,
    predicted_by: str,
    unlabeled: PredictedImages,
    outliers: PredictedImages,
) -> dict[str, Any]:
    """Returns the content of findings.json.

    `predicted_by` names the network behind the logits of `unlabeled`. `outliers` are shown in the order given.
    """
    pairs = collections.Counter(zip(scored.labels.tolist(), scored.logits.argmax(axis=1).tolist(), strict=True))
    mistakes = review.mistakes(scored.probabilities, scored.labels)
    suspects = review.suspect_labels(labeled.probabilities, labeled.labels)
    examples = review.spread_by_entropy(unlabeled.probabilities, _SHOWN_WITH_TOP_CLASSES)
    return {
        "format_version": FORMAT_VERSION,
        "classes": classes,
        "scored_on": scored_on,
        "confusion": [[truth, predicted, count] for (truth, predicted), count in sorted(pairs.items())],
        "mistakes": [scored.picture(row, scored.labels[row]) for row in mistakes[:SHOWN]],
        "suspects": [labeled.picture(row, labeled.labels[row]) for row in suspects[:SHOWN]],
        "guessed_by": predicted_by,
        "guesses": [unlabeled.picture_with_top_classes(row) for row in examples],
        "unfamiliar": [outliers.picture(row) for row in range(len(outliers.indices))],
    }
