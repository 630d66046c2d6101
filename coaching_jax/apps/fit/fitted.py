"""What either kind of fit hands over to be reviewed and written."""

import dataclasses
from typing import NamedTuple

import numpy as np

from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.training.log_files import Row


class Examined(NamedTuple):
    """Rows of the table, and logits for them from a model that did not learn their labels."""

    rows: np.ndarray
    logits: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fitted:
    model: StoredModel
    features: np.ndarray  # what its head reads, for each row of the table
    embeddings: np.ndarray  # likewise, before the projection
    held_out: Examined  # labeled rows
    is_calibrated: bool
    scored: Examined
    scored_on: str  # what those are, in words
    is_cross_validated: bool = False
    baseline: str
    baseline_logits: np.ndarray | None  # of the scored rows. None if a class has no label
    # From the baseline to the model: each part, and the scored rows' logits once it is added.
    parts: dict[str, np.ndarray]
    metrics: list[Row] = dataclasses.field(default_factory=list)  # of a head; a network's run logs its own

    def logits_of(self, rows: np.ndarray) -> np.ndarray:
        head = self.model.weights["params"]["head"]
        return self.features[rows] @ head["kernel"] + head.get("bias", 0)
