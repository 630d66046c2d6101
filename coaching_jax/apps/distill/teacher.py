"""The teacher as distillation sees it: a vector for each image, and a linear head on those."""

import dataclasses

import numpy as np

from coaching_jax.apps.features.full_model import head_inputs, head_of
from coaching_jax.apps.features.logistic import Linear
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.table import ImageTable
from coaching_jax.inference.stored_model import StoredModel


@dataclasses.dataclass(frozen=True)
class Teacher:
    features: np.ndarray  # for each row of the table
    head: Linear

    def logits(self, rows: np.ndarray) -> np.ndarray:
        return self.head.logits(self.features[rows])

    def standardised(self, rows: np.ndarray) -> "Teacher":
        """Returns a teacher with the same logits, whose features are centred on these rows and of unit mean length."""
        centre = self.features[rows].mean(axis=0)
        length = np.sqrt(self.features[rows].var(axis=0).sum()) or np.float32(1)
        head = Linear(self.head.kernel * length, self.head.logits(centre))
        return Teacher((self.features - centre) / length, head)


def encode_teacher(
    model: StoredModel, dtype: str, table: ImageTable, damage: DamageCount
) -> tuple[Teacher, np.ndarray]:
    """Returns the teacher, and which rows are undamaged. Features that a fit has computed come from the cache."""
    features, whole = head_inputs(model, dtype, table, damage)
    return Teacher(features, head_of(model)), whole
