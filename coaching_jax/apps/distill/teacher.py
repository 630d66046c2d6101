"""The teacher as distillation sees it: a vector for each image, and a linear head on those."""

import dataclasses

import numpy as np

from coaching_jax.apps.features.encoder import Encoder, encode_side_by_side
from coaching_jax.apps.features.full_model import without_head
from coaching_jax.apps.features.logistic import Linear
from coaching_jax.apps.features.projection import to_unit_length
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
    head = model.weights["params"]["head"]
    linear = Linear(head["kernel"], head.get("bias", np.zeros(len(model.classes), np.float32)))
    backbones = without_head(model)
    if not backbones:
        features, whole = Encoder(model, dtype).encode_unnormalized(table, damage)
        return Teacher(features, linear), whole
    embeddings, whole = encode_side_by_side([Encoder(backbone, dtype) for backbone in backbones], table, damage)
    projection = model.weights["constants"]["backbone"]
    features = to_unit_length(embeddings @ projection["axes"] - projection["centre"] @ projection["axes"])
    return Teacher(features, linear), whole
