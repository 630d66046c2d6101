"""Who trains, by which method and for how long, whatever the data is. A run and a head start their state from it."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp

from coaching_jax.core.learner import Learner, Tree
from coaching_jax.core.optimizers import FirstStage, NetworkSettings
from coaching_jax.methods.interface import State
from coaching_jax.models import Network
from coaching_jax.training.stages import Stages


@dataclasses.dataclass(frozen=True)
class Course:
    stages: Stages
    student: NetworkSettings
    teacher: NetworkSettings | None
    start_lr: float  # of the first stage on the labels

    def first_state(self, networks: Mapping[str, Network], weights: Mapping[str, Tree], pool_size: int) -> State:
        """`networks` and `weights` are by role."""
        stages = self.stages
        first_stage = FirstStage(stages.start, self.start_lr)
        student = Learner.create(networks["student"], weights["student"], self.student, stages.steps, first_stage)
        teacher = None
        if self.teacher is not None:
            teacher = Learner.create(networks["teacher"], weights["teacher"], self.teacher, stages.method_steps)
        memory = stages.method.init(student, pool_size)
        return State(jnp.zeros((), jnp.int32), student, teacher, memory)
