"""Feeds the compiled step and calls it. Every command that trains takes its steps through a Trainer."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from coaching_jax.data.sampling import Sampler
from coaching_jax.data.source import Source
from coaching_jax.methods.interface import Curating, Method, State
from coaching_jax.methods.supervised import Supervised
from coaching_jax.support import compiler
from coaching_jax.training.mesh import platform_of, replicated, to_devices
from coaching_jax.training.settings import Settings
from coaching_jax.training.step import Measured, Recipe, fed_sharding, make_step

PREFETCHED = 2  # calls whose input is on its way to the devices, beside the one that is being taken


class Call(NamedTuple):
    """One call of the compiled step."""

    method: Method
    steps: int
    arguments: tuple[Any, ...]  # all but the state


class _Stage(NamedTuple):
    steps: range
    method: Method
    sampler: Sampler


class Trainer:
    def __init__(self, settings: Settings, source: Source, mesh: Mesh, state: State) -> None:
        """`state` is the one to go on from. Later states must have its shapes."""
        self.settings = settings
        self.source = source
        self.mesh = mesh
        self.first_step = int(jax.device_get(state.step))
        self.compiled_step = make_step(settings, state, source.assemble, mesh)
        # Each count is sent to the devices once. A reference to `self` here would keep the data there after the run.
        self._count = functools.cache(lambda count: to_devices(np.int32(count), replicated(mesh)))
        # A lone CPU has no transfer to hide, and `device_put` would add a third to a small network's step.
        self._sends_ahead = mesh.size > 1 or platform_of(mesh) != "cpu"
        self._sampler = settings.sampler(mesh)
        if isinstance(settings.method, Curating):
            chosen = settings.method.curated(jax.device_get(state.memory))
            if len(chosen):  # before the method has chosen, as in a benchmark, the whole pool is drawn from
                self._sampler = dataclasses.replace(self._sampler, chosen=chosen)

    def calls(self) -> contextlib.closing[Generator[Call]]:
        """The calls from the first step to the end of the run, for a `with` block."""
        return contextlib.closing(_prefetched(self._calls()))

    def compile_side_by_side(self, state: State) -> None:
        """Compiles all the kinds of step that lie ahead at once. Otherwise each is compiled at its first call."""
        kinds = {kind for stage in self._stages() for kind in stage.method.cycle()}
        if len(kinds) > 1 and compiler.can_use_threads():
            with self.compiling(state):
                pass  # there is nothing to do meanwhile

    def compiling(self, state: State) -> contextlib.AbstractContextManager[None]:
        """Compiles all the kinds of step that lie ahead while a `with` block runs."""
        calls = self._one_call_of_each_kind()
        return compiler.in_background(self.compiled_step.lower(state, *call.arguments) for call in calls)

    def take(self, state: State, call: Call) -> tuple[State, Measured]:
        """Takes the steps of one call. `state` is donated."""
        return self.compiled_step(state, *call.arguments)

    def _stages(self) -> list[_Stage]:
        """Those that lie ahead, of up to three: on the labels alone, with the method, and on the labels again."""
        method_steps = self.settings.method_steps
        on_labels = (Supervised(), self._sampler.all_labeled())
        stages = [
            _Stage(range(method_steps.start), *on_labels),
            _Stage(method_steps, self.settings.method, self._sampler),
            _Stage(range(method_steps.stop, self.settings.steps), *on_labels),
        ]
        return [stage for stage in stages if stage.steps and stage.steps.stop > self.first_step]

    def _calls(self) -> Generator[Call]:
        for stage in self._stages():
            yield from self._calls_of(stage)

    def _one_call_of_each_kind(self) -> Generator[Call]:
        seen = set()
        for stage in self._stages():
            with contextlib.closing(self._calls_of(stage)) as calls:
                for call in itertools.islice(calls, len(stage.method.cycle())):
                    if call.method not in seen:
                        seen.add(call.method)
                        yield call

    def _calls_of(self, stage: _Stage) -> Generator[Call]:
        """Each kind of step in the method's cycle is compiled on its own, so no step branches on the device."""
        steps, method, sampler = stage
        step = max(steps.start, self.first_step)
        cycle = method.cycle()
        on_devices = {kind: self._replicated(Recipe(kind, self.settings.augment).as_arrays()) for kind in set(cycle)}
        with contextlib.closing(self.source.feed(sampler, step)) as batches:
            while step < steps.stop:
                count = min(self.settings.steps_in_call(step), steps.stop - step)
                kind, count = _next_kind(cycle, step - steps.start, count)
                fed = self._stacked(list(itertools.islice(batches, count)))
                yield Call(kind, count, (on_devices[kind], *self._key_and_resident, fed, self._count(count)))
                step += count

    def _stacked(self, batches: list[Any]) -> Any:
        padding = batches[-1:] * (self.settings.steps_per_call - len(batches))  # so that every call has one shape
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *batches, *padding)
        return to_devices(stacked, fed_sharding(self.mesh)) if self._sends_ahead else stacked

    def _replicated(self, tree: Any) -> Any:
        return to_devices(tree, replicated(self.mesh))

    @functools.cached_property
    def _key_and_resident(self) -> tuple[jax.Array, Any]:
        return self._replicated((self.settings.random_key("steps"), self.source.resident))


def _next_kind(cycle: tuple[Method, ...], position: int, limit: int) -> tuple[Method, int]:
    """The kind of step at this position of a repeating cycle, and how many of it come in a row, `limit` at most."""
    if len(cycle) == 1:
        return cycle[0], limit
    kind, alike = next(itertools.groupby(cycle[(position + ahead) % len(cycle)] for ahead in range(limit)))
    return kind, len(list(alike))


def _prefetched(calls: Generator[Call]) -> Generator[Call]:
    with contextlib.closing(calls):
        waiting = collections.deque(itertools.islice(calls, PREFETCHED))
        for call in calls:
            waiting.append(call)
            yield waiting.popleft()
        yield from waiting
