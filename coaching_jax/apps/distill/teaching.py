"""Trains the student, by Coaching's own step and the one loop. The teacher is a head on features."""

import dataclasses
import itertools
import logging
import time

import jax
import numpy as np
from sklearn.linear_model import RidgeCV

from coaching_jax.apps.distill.source import Lessons
from coaching_jax.apps.features.logistic import Linear
from coaching_jax.core.learner import Tree
from coaching_jax.core.optimizers import NetworkSettings
from coaching_jax.data.source import Source
from coaching_jax.experiment.assembly import Assembly
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.methods.coaching import Coaching, Unexamined
from coaching_jax.methods.interface import State
from coaching_jax.models import Network, initial_weights
from coaching_jax.models.projection import NoBackbone
from coaching_jax.training import checkpoints
from coaching_jax.training.loop import Loop
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.stepper import Stepper

logger = logging.getLogger(__name__)

_IMAGES_FOR_THE_HEAD = 2000
_DECAYS = np.logspace(-2, 1, 7)  # against the mean squared length of the student's centred features
_TIMED_CYCLES = 2
_FEWEST_STEPS = 20


class _Features(NoBackbone):
    head_bias = True


@dataclasses.dataclass(frozen=True)
class Classroom(Assembly):
    head: Linear  # the teacher's

    def network(self, settings: NetworkSettings) -> Network:
        if settings is self.settings.teacher:
            return Network(_Features(), len(self.data.classes), settings.dropout)
        return super().network(settings).clone(probe=len(self.head.kernel))

    def fresh_weights(self, key: jax.Array) -> dict[str, Tree]:
        student = initial_weights(self.network(self.settings.student), key, self.settings.data.image_size, 3)
        return {"student": student, "teacher": self._teachers_weights}

    def first_weights(self, lessons: Lessons, start: StoredModel | None) -> dict[str, Tree]:
        if start is not None:
            return {"student": self._with_fitted_head(start, lessons), "teacher": self._teachers_weights}
        weights = jax.device_get(self.fresh_weights(jax.random.key(self.settings.seed)))
        weights["student"]["constants"] |= self.network(self.settings.student).fitted_constants(lessons.sample())
        return weights

    def stepper(self, source: Source, state: State | None = None) -> Stepper:
        stepper = super().stepper(source, state)
        method = self.settings.method
        assert isinstance(method, Coaching)
        if method.feedback != "none":
            return stepper
        # An exam would only be logged, and would take a compilation of its own.
        return dataclasses.replace(stepper, stages=dataclasses.replace(stepper.stages, method=Unexamined(method)))

    def teach(self, lessons: Lessons, start: StoredModel | None, run: RunDirectory) -> Tree:
        """Starts or resumes, and gives the student's last weights, without its probe."""
        checkpoint = checkpoints.read_newest(run.checkpoints)
        delivered = None
        if checkpoint:
            state, delivered = self.resume(checkpoint, run)
            checkpoints.set_aside(run.checkpoints, checkpoint.damaged)
        else:
            state = self.state_from(self.first_weights(lessons, start))
        weights = Loop(self.stepper(lessons), run).train(state, delivered).weights
        return weights | {"params": {name: tree for name, tree in weights["params"].items() if name != "probe"}}

    def steps_until(self, deadline: float, lessons: Lessons, start: StoredModel | None) -> int:
        """How many a run can take by this time on `time.monotonic`'s clock, as a rehearsal of a few shows."""
        # The length is part of the compiled step. An unheard-of one shows what compiling costs, whatever is cached.
        unheard_of = dataclasses.replace(self.settings, steps=10**6 + time.time_ns() % 10**6)
        rehearsal = dataclasses.replace(self, settings=unheard_of)
        started = time.monotonic()
        state = rehearsal.state_from(rehearsal.first_weights(lessons, start))
        stepper = rehearsal.stepper(lessons)
        cycle = len(self.settings.method.cycle())
        seconds = []
        with stepper.calls(0) as calls:
            for length in (cycle, _TIMED_CYCLES * cycle):
                taken = 0
                for call in itertools.islice(calls, length):
                    state, _ = jax.block_until_ready(stepper.take(state, call))
                    taken += call.steps
                seconds.append(time.monotonic() - started)
                started = time.monotonic()
        to_begin, to_step = seconds
        steps = int((deadline - time.monotonic() - to_begin) * taken / to_step)
        if steps < _FEWEST_STEPS:
            logger.warning("Warning: that is too little time for this machine. It takes %d steps.", _FEWEST_STEPS)
        return max(steps, _FEWEST_STEPS)

    @property
    def _teachers_weights(self) -> Tree:
        width = len(self.head.kernel)
        as_they_are = {"pixel_mean": np.zeros(width, np.float32), "pixel_std": np.ones(width, np.float32)}
        return {"params": {"head": self.head._asdict()}, "constants": as_they_are}

    def _with_fitted_head(self, start: StoredModel, lessons: Lessons) -> Tree:
        """A new head would spoil a pretrained backbone in its first steps. This one gives what the frozen one can."""
        rows = lessons.pool[:: 1 + len(lessons.pool) // _IMAGES_FOR_THE_HEAD]
        inference = Inference(dataclasses.replace(start, framing=lessons.images.framing))
        features = np.array([outputs.features for _, outputs in inference.stream(lessons.images.each(rows))])
        decays = _DECAYS * (features.var(axis=0).sum() or 1)
        ridge = RidgeCV(decays).fit(features.astype(np.float64), lessons.features[rows])
        probe = Linear(ridge.coef_.T.astype(np.float32), ridge.intercept_.astype(np.float32))
        head = Linear(probe.kernel @ self.head.kernel, self.head.logits(probe.bias))._asdict()
        if not self.network(self.settings.student).backbone.head_bias:
            del head["bias"]
        return start.weights | {"params": start.weights["params"] | {"head": head, "probe": probe._asdict()}}
