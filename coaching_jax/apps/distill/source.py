"""The data of a distillation: its split, and a source that sends each image with the teacher's features of it."""

import dataclasses
from collections.abc import Generator, Iterator
from typing import IO, Any

import numpy as np

from coaching_jax.apps.fit.dataset import counted_once, near_copy_groups, sorted_by_content, training_rows
from coaching_jax.core.batch import RawBatch
from coaching_jax.data.decoding import DamageCount
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.settings import Framing
from coaching_jax.data.source import Summary
from coaching_jax.data.table import ImageTable, Role

_SAMPLED_IMAGES = 200
_CALIBRATION_SHARE = 0.08
_MOST_HELD_OUT = 500


@dataclasses.dataclass(frozen=True)
class DistillationSplit:
    """Each field holds rows of the table."""

    pool: np.ndarray  # the images that the student learns from, the labeled ones among them
    labeled: np.ndarray  # for the losses on labels
    calibration: np.ndarray  # held out of the pool, to calibrate the student's probabilities
    scored: np.ndarray  # the test images, or else perhaps half of the labeled ones. Near copies count once

    @classmethod
    def of(cls, table: ImageTable, seed: int, scores_labels: bool = True) -> "DistillationSplit":
        random = np.random.RandomState(seed)
        labeled = random.permutation(sorted_by_content(table, table.rows(Role.LABELED)))
        scored = table.rows(Role.TEST)
        if scores_labels and not len(scored):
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


class FramedImages:
    """Rows of a table, decoded once and kept in a file, so that memory does not grow with them."""

    def __init__(self, table: ImageTable, rows: np.ndarray, framing: Framing, file: IO[bytes]) -> None:
        self.framing = framing
        self._file = file
        self._shape = (framing.size, framing.size, framing.channels)
        self._offsets: dict[int, int] = {}
        for row, pixels in table.framed(framing, rows, DamageCount(table.origin, len(rows), has_blank=True)):
            self._offsets[row] = file.tell()
            file.write(pixels.tobytes())

    def each(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for row in rows.tolist():
            self._file.seek(self._offsets[row])
            yield row, np.frombuffer(self._file.read(int(np.prod(self._shape))), np.uint8).reshape(self._shape)

    def stacked(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([pixels for _, pixels in self.each(rows)])


@dataclasses.dataclass
class DistillationSource:
    """A `Source`. The student is scored once it is finished, so the loop gets nothing to evaluate."""

    summary: Summary
    images: FramedImages
    features: np.ndarray  # for each row of the table
    labels: np.ndarray  # for each row of the table
    labeled: np.ndarray  # rows
    pool: np.ndarray  # rows
    resident: Any = None
    withheld_labels: np.ndarray | None = None
    pool_shares: np.ndarray | None = None
    listed: Any = None
    evaluation_sets: dict[str, EvaluationSet] = dataclasses.field(default_factory=dict)

    def sample(self) -> np.ndarray:
        return self.images.stacked(self.pool[:: 1 + len(self.pool) // _SAMPLED_IMAGES])

    def feed(self, sampler: Sampler, first_step: int) -> Generator[dict[str, Any]]:
        labeled_rows = self.labeled if len(self.labeled) else self.pool[:1]  # with no label, no loss reads these
        for labeled_indices, pool_indices in sampler.draws(first_step, len(labeled_rows), len(self.pool)):
            labeled = labeled_rows[labeled_indices]
            unlabeled = self.pool[pool_indices]
            yield {
                "labeled": self.images.stacked(labeled),
                "labels": self.labels[labeled].astype(np.int32),
                "unlabeled": self.images.stacked(unlabeled),
                "unlabeled_index": pool_indices.astype(np.int32),
                "extras": {"labeled": self.features[labeled], "unlabeled": self.features[unlabeled]},
            }

    def counts(self) -> dict[str, int]:
        return {}

    @staticmethod
    def assemble(resident: Any, fed: Any) -> RawBatch:
        return RawBatch(**fed)
