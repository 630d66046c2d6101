"""The keys of the loop. docs/config.md describes each."""

import dataclasses
from typing import Annotated, Literal

from coaching_jax.support.schema import Count, PositiveCount, Range
from coaching_jax.training.sharding import Sharding


@dataclasses.dataclass(frozen=True)
class LoopSettings:
    steps: PositiveCount = 1000
    steps_per_call: PositiveCount = 1
    log_every: PositiveCount = 100
    eval_every: PositiveCount = 1000
    checkpoint_every: PositiveCount = 1000
    # With a second checkpoint, a damaged one costs only the steps between them.
    keep_checkpoints: Annotated[int, Range(2, 2**31 - 1, "a whole number, 2 or more")] = 3
    select: Literal["best", "last"] = "best"
    stop_on_collapse: bool = True
    profile_steps: Count = 0
    sharding: Sharding = "replicated"

    @property
    def check_every(self) -> int:
        """How often the watch scores the labeled images: about twelve times a run, at steps that are logged anyway."""
        wanted = min(max(self.steps // 12, 100), 2500)
        return self.log_every * max(wanted // self.log_every, 1)

    def is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.steps

    def steps_in_call(self, step: int) -> int:
        """A call ends early where something is due, so intervals need not be multiples of `steps_per_call`."""
        until_due = (every - step % every for every in (self.log_every, self.eval_every, self.checkpoint_every))
        return min(self.steps_per_call, self.steps - step, *until_due)
