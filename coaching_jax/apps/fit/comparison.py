"""Sets a fit beside the earlier one that `--from` names, on images that neither learned from."""

import dataclasses
from typing import Any

import numpy as np

from coaching_jax.apps.features.full_model import head_inputs, head_of
from coaching_jax.apps.fit.frozen import TableFeatures
from coaching_jax.apps.fit.inheriting import Lineage
from coaching_jax.apps.fit.pool_mix import accuracy_interval
from coaching_jax.apps.fit.result import HeldOut
from coaching_jax.data import copies
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.table import ImageTable, Role
from coaching_jax.inference.scores import sign_test
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.training.mesh import compute_dtype, make_mesh


@dataclasses.dataclass(frozen=True)
class Comparison:
    lineage: Lineage
    model: StoredModel  # the parent's

    def facts(self, inputs: TableFeatures, scored: HeldOut, is_cross_validated: bool) -> dict[str, Any]:
        """Returns the verdict's entry `parent`. The new model did not learn from the rows of `scored`."""
        table = inputs.table
        parent = self.lineage.parent
        labels = table.labels[scored.rows]
        is_unseen = ~self._was_seen(inputs, scored.rows)
        is_old_class = labels < len(parent.classes)  # a new class could only count against the earlier model
        compared = is_unseen & is_old_class
        facts: dict[str, Any] = {
            "path": parent.path,
            **self.lineage.changes._asdict(),
            "examples": int(compared.sum()),
            "of_new_classes": int(np.sum(is_unseen & ~is_old_class)),
        }
        if not compared.any():
            return facts
        hits = scored.logits[compared].argmax(axis=1) == labels[compared]
        parent_hits = self._predictions(table.take(scored.rows[compared])) == labels[compared]
        return facts | {
            "top1": float(hits.mean()),
            "interval": accuracy_interval(hits, is_cross_validated),
            "parent_top1": float(parent_hits.mean()),
            "parent_interval": accuracy_interval(parent_hits, is_cross_validated=False),
            "p_value": sign_test(hits, parent_hits),
        }

    def _was_seen(self, inputs: TableFeatures, rows: np.ndarray) -> np.ndarray:
        """Returns a mask of the `rows` that the earlier model learned from, themselves or through a near copy."""
        grouped = inputs.table.rows(Role.LABELED, Role.TEST)
        learned = grouped[self.lineage.parent.has_learned(inputs.table, grouped)]
        return np.isin(inputs.groups[rows], inputs.groups[learned])

    def _predictions(self, table: ImageTable) -> np.ndarray:
        dtype = compute_dtype(self.model.dtype, make_mesh())
        features, _ = head_inputs(self.model, dtype, copies.with_digests(table), DamageCount(table.origin, len(table)))
        return head_of(self.model).logits(features).argmax(axis=1)
