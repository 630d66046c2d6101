"""Which examples a step sees. This is a pure function of the seed and the step, so the step is the only data state."""

import dataclasses

import numpy as np

_ROUNDS = 8
_LABELED, _UNLABELED = 1, 2


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws this process's share of each global batch."""

    seed: int
    batch_size: int
    unlabeled_batch_size: int  # 0 for a method that reads no unlabeled images
    process: int = 0
    processes: int = 1

    def labeled(self, steps: np.ndarray, size: int) -> np.ndarray:
        """Indices below `size`, in one row for each step."""
        return shuffled(self._positions(steps, self.batch_size), size, 4 * self.seed + _LABELED)

    def unlabeled(self, steps: np.ndarray, size: int) -> np.ndarray:
        return shuffled(self._positions(steps, self.unlabeled_batch_size), size, 4 * self.seed + _UNLABELED)

    def _positions(self, steps: np.ndarray, batch_size: int) -> np.ndarray:
        share = batch_size // self.processes
        return steps.astype(np.int64)[:, None] * batch_size + self.process * share + np.arange(share)


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The entries at `positions` of an endless list that holds range(size) again and again, shuffled anew each time.

    A Feistel network is a permutation that can be evaluated at any place, in constant time and memory. It permutes
    up to a power of four, so it is applied again to the values that land past `size` (cycle walking).
    """
    epochs, values = np.divmod(positions.ravel().astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(np.array([seed], np.uint64)) + epochs)
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    pending = np.arange(len(values))
    while len(pending):
        left, right, key = values[pending] >> half_bits, values[pending] & mask, keys[pending]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(key + right) & mask)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64).reshape(positions.shape)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's hash."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
