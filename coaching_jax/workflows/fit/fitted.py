"""What either kind of fit hands over to be reviewed and written."""

import dataclasses

import numpy as np

from coaching_jax.inference.stored_model import StoredModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitted:
    model: StoredModel
    features: np.ndarray  # what its head reads, for each row of the table
    coached_logits: np.ndarray  # of the labeled rows, from a student that was not yet fine-tuned on them
    scored: np.ndarray  # rows that neither the model nor the baseline learned from
    scored_on: str  # what those are, in words
    logits: np.ndarray  # of those
    baseline: str
    baseline_logits: np.ndarray
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # of a head; a network's run logs its own

    def logits_of(self, rows: np.ndarray) -> np.ndarray:
        head = self.model.weights["params"]["head"]
        return self.features[rows] @ head["kernel"] + head.get("bias", 0)
