"""Which method takes which step. Each distinct one is compiled on its own, so no step branches on the device."""

import collections
import dataclasses
from typing import Self

from coaching_jax.methods.interface import Method
from coaching_jax.methods.supervised import Supervised


@dataclasses.dataclass(frozen=True)
class Stages:
    """The student on the labels alone, then the method from step `start` to before `stop`, then the labels again."""

    method: Method
    steps: int
    start: int
    stop: int

    @classmethod
    def of(cls, method: Method, steps: int, first_on_labels: int, last_on_labels: int) -> Self:
        longest = steps // 3  # so that a shortened run is still a run of its method
        return cls(method, steps, start=min(first_on_labels, longest), stop=steps - min(last_on_labels, longest))

    @property
    def method_steps(self) -> int:
        return self.stop - self.start

    def is_on_labels(self, step: int) -> bool:
        return not self.start <= step < self.stop

    def at(self, step: int) -> Method:
        if self.is_on_labels(step):
            return Supervised()
        cycle = self.method.cycle()
        return cycle[(step - self.start) % len(cycle)]

    def alike_from(self, step: int, limit: int) -> int:
        """How many steps in a row, `limit` at most, are taken by the method of this one."""
        method = self.at(step)
        return next((count for count in range(1, limit) if self.at(step + count) != method), limit)

    def counts(self) -> dict[Method, int]:
        """The number of steps on the labels alone, and of the method, where there are any."""
        counts = collections.Counter[Method]({Supervised(): self.steps - self.method_steps})
        counts[self.method] += self.method_steps
        return +counts
