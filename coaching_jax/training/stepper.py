"""Feeds the compiled step and calls it. Training, a rehearsal and the benchmark all take their steps through this."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from coaching_jax.augment.views import AugmentSettings
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.source import Source
from coaching_jax.methods.interface import Method, State
from coaching_jax.support.errors import Diverged
from coaching_jax.training.mesh import replicated, to_devices
from coaching_jax.training.settings import LoopSettings
from coaching_jax.training.stages import Stages
from coaching_jax.training.step import Measured, Step, fed_sharding, is_finite

PREFETCHED = 2  # calls whose input is on its way to the devices, beside the one that is being taken


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of the compiled step, with its input on the devices."""

    method: Method
    steps: int
    fed: Any
    count: jax.Array  # `steps` again


@dataclasses.dataclass(frozen=True)
class Stepper:
    settings: LoopSettings
    stages: Stages
    augment: AugmentSettings
    key: np.ndarray
    source: Source
    sampler: Sampler
    mesh: Mesh
    _steps: dict[Method, Step] = dataclasses.field(default_factory=dict, init=False)

    def calls(self, first_step: int) -> contextlib.closing[Generator[Call]]:
        """Those from `first_step` to the end of the run, for a `with` block."""
        return contextlib.closing(_ahead(self._calls(first_step)))

    def take(self, state: State, call: Call) -> tuple[State, Measured]:
        """`state` is donated."""
        return self._step(call.method, state)(state, *self._arguments(call))

    def trace(self, state: State, call: Call) -> jax.stages.Traced:
        return self._step(call.method, state).trace(state, *self._arguments(call))

    def rehearse(self, state: State) -> State:
        """Takes every step, and logs, scores and saves nothing."""
        with self.calls(0) as calls:
            for call in calls:
                state, _ = self.take(state, call)
        if not is_finite(state):
            raise Diverged
        return state

    def _calls(self, step: int) -> Generator[Call]:
        for stop in (self.stages.start, self.stages.stop, self.stages.steps):
            if step >= stop:
                continue
            sampler = self.sampler.all_labeled() if self.stages.is_on_labels(step) else self.sampler
            with contextlib.closing(self.source.feed(sampler, step)) as feed:
                while step < stop:
                    count = self.stages.alike_from(step, min(self.settings.steps_in_call(step), stop - step))
                    fed = self._on_devices(list(itertools.islice(feed, count)))
                    yield Call(self.stages.at(step), count, fed, self._counts[count])
                    step += count

    def _on_devices(self, batches: list[Any]) -> Any:
        padding = batches[-1:] * (self.settings.steps_per_call - len(batches))  # so that every call has one shape
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *batches, *padding)
        return to_devices(stacked, fed_sharding(self.mesh))

    def _step(self, method: Method, state: State) -> Step:
        if method not in self._steps:
            layout = (self.mesh, self.settings.steps_per_call, self.settings.sharding)
            self._steps[method] = Step(method, state, self.augment, self.source.assemble, *layout)
        return self._steps[method]

    def _arguments(self, call: Call) -> tuple[Any, ...]:
        return (*self._key_and_resident, call.fed, call.count)

    @functools.cached_property
    def _key_and_resident(self) -> tuple[jax.Array, Any]:
        return to_devices((self.key, self.source.resident), replicated(self.mesh))

    @functools.cached_property
    def _counts(self) -> list[jax.Array]:
        longest = min(self.settings.steps_per_call, self.settings.steps)
        return to_devices([np.int32(count) for count in range(longest + 1)], replicated(self.mesh))


def _ahead(calls: Generator[Call]) -> Generator[Call]:
    with contextlib.closing(calls):
        waiting = collections.deque(itertools.islice(calls, PREFETCHED))
        for call in calls:
            waiting.append(call)
            yield waiting.popleft()
        yield from waiting
