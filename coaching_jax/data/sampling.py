"""Which examples a step sees. This is a pure function of the seed and the step, so the step is the only data state."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

_ROUNDS = 8
_STEPS_PER_DRAW = 64
_MIN_RUNS = 256  # a data set with fewer runs is shuffled more finely


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws this process's share of each global batch."""

    seed: int
    batch_size: int
    unlabeled_batch_size: int  # 0 for a method that reads no unlabeled images
    process: int = 0
    processes: int = 1
    chosen: np.ndarray | None = None  # the indices of the pool to draw from, if not all
    in_order: bool = False  # go through the pool as it is, with no shuffle and no random crop

    def draws(
        self, first_step: int, labeled: int, pool: int, labeled_run: int = 1, pool_run: int = 1
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each step's indices below `labeled` and below `pool`, in runs of neighbours of the given lengths."""
        for start in itertools.count(first_step, _STEPS_PER_DRAW):
            steps = np.arange(start, start + _STEPS_PER_DRAW, dtype=np.int64)[:, None]
            positions = [steps * size + self._rows(size) for size in (self.batch_size, self.unlabeled_batch_size)]
            if self.in_order:
                unlabeled = positions[1] % pool
            elif self.chosen is not None:
                unlabeled = self.chosen[shuffled(positions[1], len(self.chosen), 2 * self.seed + 1)]
            else:
                unlabeled = shuffled(positions[1], pool, 2 * self.seed + 1, pool_run)
            yield from zip(shuffled(positions[0], labeled, 2 * self.seed, labeled_run), unlabeled, strict=True)

    def all_labeled(self) -> "Sampler":
        """Returns a sampler that draws as many images a step, all of them labeled."""
        images = self.batch_size + self.unlabeled_batch_size
        return dataclasses.replace(self, batch_size=images, unlabeled_batch_size=0, chosen=None)

    def seeds(self, step: int) -> np.ndarray:
        """Returns a seed for each image of the step, labeled ones first. It is the same for any number of hosts."""
        rows = np.concatenate([self._rows(self.batch_size), self.batch_size + self._rows(self.unlabeled_batch_size)])
        return np.stack([np.full_like(rows, self.seed << 31 | step), rows], axis=1)

    def _rows(self, batch_size: int) -> np.ndarray:
        share = batch_size // self.processes
        return self.process * share + np.arange(share, dtype=np.int64)


def shuffled(positions: np.ndarray, size: int, seed: int, run: int = 1) -> np.ndarray:
    """Returns the entries at `positions` of an endless list of epochs, each a new shuffle of range(size).

    Runs of `run` neighbours stay together, and start at other indices in each epoch.
    """
    epochs, offsets = np.divmod(positions.ravel().astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(np.array([seed], np.uint64)) + epochs)
    run = min(run, max(1, size // _MIN_RUNS))
    whole = offsets < size // run * run  # what is left over comes last
    runs, within = np.divmod(offsets[whole], np.uint64(run))
    offsets[whole] = _permute(runs, size // run, keys[whole]) * np.uint64(run) + within
    return ((offsets + keys % np.uint64(size)) % np.uint64(size)).astype(np.int64).reshape(positions.shape)


def _permute(values: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Permutes range(size) by a Feistel network, which can be evaluated anywhere in constant time and memory.

    It permutes up to a power of four, so it is applied again to the values that land past `size` (cycle walking).
    """
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values, pending = values.copy(), np.arange(len(values))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & mask
        key = keys[pending]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(key + right) & mask)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= size]
    return values


def _mix(x: np.ndarray) -> np.ndarray:
    """Returns SplitMix64's hash."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
