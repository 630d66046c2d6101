"""Builds the networks and the training state: new, from trained models, or from a checkpoint."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh

from coaching_jax.core.learner import Learner, Tree
from coaching_jax.core.optimizers import FirstStage, NetworkSettings
from coaching_jax.data.source import Summary
from coaching_jax.inference.stored_model import StoredModel, warm_start
from coaching_jax.methods.interface import Method, State
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.support import compiler
from coaching_jax.support.trees import by_name, fill
from coaching_jax.training.mesh import compute_dtype, platform_of, scatter, state_shardings, weight_shardings
from coaching_jax.training.own_code import check_own_code, has_own_code
from coaching_jax.training.settings import Settings

Weights = dict[str, Tree]  # the Flax variables of each role: "student", and perhaps "teacher"
_SCHEDULES_COUNT = re.compile(r"(?P<role>student|teacher)/(updates|opt_state/(learning_rate|weight_decay|own)/.*count)")


class _LearnerPlan(struct.PyTreeNode):
    network: Network = struct.field(pytree_node=False)
    settings: NetworkSettings
    total_steps: int = struct.field(pytree_node=False)
    first_stage: FirstStage


class _StatePlan(struct.PyTreeNode):
    """What the state of step 0 is made from. As a pytree, it lets runs with other traced values share a compilation."""

    learners: dict[str, _LearnerPlan]
    method: Method
    labeled_per_class: tuple[int, ...] = struct.field(pytree_node=False)
    pool_size: int = struct.field(pytree_node=False)

    def state(self, weights: Weights) -> State:
        learners = {
            role: Learner.create(variables=weights[role], labeled_per_class=self.labeled_per_class, **vars(plan))
            for role, plan in self.learners.items()
        }
        memory = self.method.init(learners["student"], self.pool_size)
        return State(jnp.zeros((), jnp.int32), learners["student"], learners.get("teacher"), memory)


@dataclasses.dataclass(frozen=True)
class StateBuilder:
    settings: Settings
    data: Summary
    mesh: Mesh

    def network(self, role: str) -> Network:
        settings = self.settings.networks[role]
        backbone = make_backbone(settings.arch, compute_dtype(self.settings.dtype, self.mesh), self.settings.remat)
        backbone = backbone.clone(for_cpu=platform_of(self.mesh) == "cpu")
        num_classes = len(self.data.classes)
        return Network(backbone, num_classes, settings.dropout, settings.fixes_statistics, settings.image_size)

    def random_weights(self, initialise: Callable[..., Tree] = initial_weights) -> Weights:
        weights = {}
        for number, role in enumerate(self.settings.networks):
            # Dropout shapes no weight, and without it a teacher and a student of one kind share this compilation.
            network = self.network(role).clone(dropout=0.0)
            key = jax.random.fold_in(self.settings.random_key("weights"), number)
            weights[role] = initialise(network, key, self.settings.data.image_size, self.data.channels)
        return weights

    def first_weights(self, sample: np.ndarray, warm_starts: Mapping[str, StoredModel]) -> Weights:
        """The weights of step 0. `sample` holds training images, and `warm_starts` the models to begin from."""
        weights = jax.device_get(self.random_weights(_initialiser(platform_of(self.mesh))))
        for role in self.settings.networks:
            weights[role]["constants"] |= self.network(role).fitted_constants(sample)
            if role in warm_starts:
                weights[role] = warm_start(weights[role], warm_starts[role], self.data.classes)
            self._check_can_be_evaluated(role, weights[role])
        if self.settings.start_from_teacher:
            weights["student"] = weights["teacher"]
        return weights

    def make_state(self, weights: Weights) -> State:
        """The state of step 0. This is a pure function, which puts nothing on particular devices."""
        return self._plan().state(weights)

    def first_state(self, weights: Weights) -> State:
        """The state of step 0 on the devices. It is made there, since under `fsdp` no device has room for all of it."""
        plan = self._plan()
        shardings = state_shardings(jax.eval_shape(_StatePlan.state, plan, weights), self.mesh, self.settings.sharding)
        state = jax.jit(_StatePlan.state, out_shardings=shardings)(plan, self.on_devices(weights))
        check_own_code(self.settings, state, self.data.channels)
        return state

    def try_own_code(self) -> None:
        """Makes the checks of `first_state` early, for a command that writes its own files before a run starts."""
        if has_own_code(self.settings):
            self.first_state(self.random_weights())

    def state_shapes(self) -> State:
        return jax.eval_shape(lambda: self.make_state(self.random_weights()))

    def restore(self, stored: Tree, origin: str) -> State:
        """The state on the devices, from the arrays that `stored_part` left of it."""
        state = fill(stored_part(self.state_shapes()), stored, origin)
        learners = {role: learner.replace(**self._optimizer_settings(role)) for role, learner in state.learners.items()}
        state = state.replace(**learners)
        return scatter(state, state_shardings(state, self.mesh, self.settings.sharding))

    def checked(self, weights: Weights, origin: str) -> Weights:
        """Returns the weights of another run, if they have the shapes that this one needs."""
        weights = fill(jax.eval_shape(self.random_weights), weights, origin)
        for role in weights:
            self._check_can_be_evaluated(role, weights[role])
        return weights

    def carried_over(self, weights: Weights, stored: Tree, teacher_shift: int) -> State:
        """The `stored` state of another run under these settings, with `teacher_shift` more updates of its teacher.

        What it lacks, such as a moving average that it did not keep, starts as it would from `weights` at step 0.
        """
        found = by_name(stored)
        arrays = by_name(stored_part(self.first_state(weights)))
        for name, new in arrays.items():
            is_of_the_data = name.endswith("class_shares/label_counts")  # this run may have other labels
            if (
                name in found
                and not is_of_the_data
                and (found[name].shape, found[name].dtype) == (new.shape, new.dtype)
            ):
                arrays[name] = found[name]
            count = _SCHEDULES_COUNT.fullmatch(name)
            if count:  # another optimizer takes the schedule up where it stands
                updates = found.get(name, found[f"{count['role']}/updates"])
                shift = teacher_shift if count["role"] == "teacher" else 0
                arrays[name] = np.array(max(updates + shift, 0), new.dtype)
        return self.restore(arrays, "The parent")

    def on_devices(self, weights: Tree) -> Tree:
        return scatter(weights, weight_shardings(weights, self.mesh, self.settings.sharding))

    def _plan(self) -> _StatePlan:
        roles = self.settings.networks
        learners = {role: _LearnerPlan(self.network(role), **self._optimizer_settings(role)) for role in roles}
        pool_size = self.data.labeled + self.data.unlabeled
        return _StatePlan(learners, self.settings.method, tuple(self.data.labeled_per_class), pool_size)

    def _optimizer_settings(self, role: str) -> dict[str, Any]:
        """The fields of a Learner that come from the config. The teacher takes only the method's steps."""
        settings = self.settings
        method_steps = settings.method_steps
        if role == "student":
            first_stage = FirstStage(method_steps.start, settings.start_lr or settings.student.lr)
            fields = {"settings": settings.student, "first_stage": first_stage}
        else:
            fields = {"settings": settings.teacher, "first_stage": FirstStage()}
        total_steps = settings.steps if role == "student" else len(method_steps)
        return jax.tree.map(np.asarray, fields) | {"total_steps": total_steps}

    def _check_can_be_evaluated(self, role: str, weights: Tree) -> None:
        """Not every network takes another size than it trained at. That must show before training, not after."""
        settings = self.settings.networks[role]
        framing = self.settings.data.evaluation_framing(self.data.channels)
        framing = dataclasses.replace(framing, size=settings.image_size or framing.size)
        origin = f"{role}.arch={settings.arch} at data.eval_size={framing.size}"
        StoredModel(origin, settings.arch, tuple(self.data.classes), framing, weights).network()


@functools.cache
def _initialiser(platform: str) -> Callable[..., Tree]:
    """On a CPU, optimising the code that draws a network's weights takes many times longer than running it."""
    static = ("network", "image_size", "channels")
    return jax.jit(initial_weights, static_argnames=static, compiler_options=compiler.in_a_hurry(platform))


def stored_part(state: State) -> State:
    """Leaves out the traced hyperparameters. They come from the config, so no checkpoint holds them."""
    learners = {role: learner.replace(settings=None, first_stage=None) for role, learner in state.learners.items()}
    return state.replace(**learners)
