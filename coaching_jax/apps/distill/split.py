"""Which rows of the table the student learns from, and which it never sees."""

import dataclasses

import numpy as np

from coaching_jax.apps.fit.dataset import counted_once, near_copy_groups, sorted_by_content, training_rows
from coaching_jax.data.table import ImageTable, Role

_CALIBRATION_SHARE = 0.08
_MOST_HELD_OUT = 500


@dataclasses.dataclass(frozen=True)
class DistillationSplit:
    """Each field holds rows of the table."""

    pool: np.ndarray  # the images that the student learns from, the labeled ones among them
    labeled: np.ndarray  # for the losses on labels
    calibration: np.ndarray  # held out of the pool, to calibrate the student's probabilities
    scored: np.ndarray  # the test images, or else half of the labeled ones. Near copies count once

    @classmethod
    def of(cls, table: ImageTable, seed: int) -> "DistillationSplit":
        random = np.random.RandomState(seed)
        labeled = random.permutation(sorted_by_content(table, table.rows(Role.LABELED)))
        scored = table.rows(Role.TEST)
        if not len(scored):
            by_class = [labeled[table.labels[labeled] == label] for label in range(len(table.classes))]
            most_per_class = 1 + _MOST_HELD_OUT // len(by_class)
            scored = np.sort(np.concatenate([rows[1::2][:most_per_class] for rows in by_class]))
        scored = scored[counted_once(table, scored, near_copy_groups(table))]
        pool = random.permutation(sorted_by_content(table, np.setdiff1d(training_rows(table), scored)))
        count = int(np.clip(_CALIBRATION_SHARE * len(pool), 1, _MOST_HELD_OUT))
        unlabeled_first = pool[np.argsort(np.isin(pool, labeled), kind="stable")]
        calibration = unlabeled_first[:count]
        pool = pool[~np.isin(pool, calibration)]
        return cls(pool, labeled[np.isin(labeled, pool)], calibration, scored)

    @property
    def unseen(self) -> np.ndarray:
        return np.concatenate([self.scored, self.calibration])
