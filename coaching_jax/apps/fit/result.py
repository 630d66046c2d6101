"""What every kind of fit produces, before it is scored and written."""

import dataclasses
from typing import NamedTuple

import numpy as np

from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.training.log_files import Row


class HeldOut(NamedTuple):
    """Rows of the table, and their logits from a model that was not trained on their labels."""

    rows: np.ndarray
    logits: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitResult:
    model: StoredModel
    features: np.ndarray  # the input of the model's head, for each row of the table
    embeddings: np.ndarray  # the features before the projection
    held_out: HeldOut  # the labeled rows that are checked for suspect labels
    is_calibrated: bool
    scored: HeldOut  # the rows that give the accuracy
    scored_on: str  # describes those rows
    is_cross_validated: bool = False
    baseline: str  # describes the baseline
    baseline_logits: np.ndarray | None  # for the scored rows. None if a class has no label
    shares: np.ndarray | None = None  # of each class among the unlabeled images, if the method has estimated them
    is_baseline: bool = False  # held-out labels showed the trained model to be worse, so `model` is the baseline
    # The parts that lead from the baseline to the model, each with the scored rows' logits once it is added.
    ablations: dict[str, np.ndarray]
    metrics: list[Row] = dataclasses.field(default_factory=list)  # of a head; a network's run logs its own

    def logits_of(self, rows: np.ndarray) -> np.ndarray:
        head = self.model.weights["params"]["head"]
        return self.features[rows] @ head["kernel"] + head.get("bias", 0)
