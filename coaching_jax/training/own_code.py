"""Tries the user's own optimizers, schedules and operations, so that a mistake shows before anything is written."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np

from coaching_jax.augment.random_augment import operation_names, own_operation
from coaching_jax.core.learner import Learner
from coaching_jax.core.optimizers import own_schedule
from coaching_jax.core.own_optimizer import own_optimizer
from coaching_jax.methods.interface import State
from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import is_import_path
from coaching_jax.training.settings import Settings

logger = logging.getLogger(__name__)

_MAX_STEPS_TRIED = 1000


def has_own_code(settings: Settings) -> bool:
    """Whether `check_own_code` has anything to try."""
    names = [name for network in settings.networks.values() for name in (network.optimizer, network.schedule)]
    return any(map(is_import_path, (*names, *operation_names(settings.augment.ops))))


def check_own_code(settings: Settings, state: State, channels: int) -> None:
    for role, network in settings.networks.items():
        learner = state.learners[role]
        if is_import_path(network.schedule):
            steps = learner.total_steps - learner.first_stage.steps
            _check_schedule(network.schedule, steps - network.steps_to_peak_rate(steps))
        if is_import_path(network.optimizer):
            _check_optimizer(settings, role, learner)
    if is_import_path(settings.student.optimizer):
        settings.method.check_own_optimizer(state.student)
    size = settings.data.image_size
    for name in filter(is_import_path, operation_names(settings.augment.ops)):
        image = jax.ShapeDtypeStruct((size, size, channels), jnp.float32)
        jax.eval_shape(functools.partial(own_operation, name), image, np.float32(0), jax.random.PRNGKey(0))


def _check_schedule(name: str, steps: int) -> None:
    tried = np.linspace(0, steps - 1, min(steps, _MAX_STEPS_TRIED), dtype=np.int32)
    for step, factor in zip(tried, np.asarray(jax.vmap(own_schedule(name, 1.0, steps))(tried)), strict=True):
        if not 0 <= factor < np.inf:
            raise UserError(f"{name} must give a factor of 0 or more, and gives {factor} at step {step} of {steps}.")


def _check_optimizer(settings: Settings, role: str, learner: Learner) -> None:
    """Traces one update, and warns of each key that does not do what it does under our optimizers."""
    network = settings.networks[role]
    steps_read = []

    def learning_rate(step: jax.typing.ArrayLike) -> float:
        steps_read.append(step)
        return 1.0

    optimizer = own_optimizer(network.optimizer, learning_rate)
    jax.eval_shape(lambda params: optimizer.update(params, optimizer.init(params), params), learner.params)
    name = network.optimizer
    if not steps_read:
        _warn_once(f"{name} never calls its learning_rate, so {role}.lr and {role}.schedule do not reach it.")
    if network.momentum:
        _warn_once(f"{name} does not get {role}.momentum={network.momentum}. Set that to 0.")
    if network.weight_decay:
        _warn_once(f"{role}.weight_decay={network.weight_decay} is decoupled, and adds to any decay inside {name}.")


@functools.cache
def _warn_once(message: str) -> None:
    """A fit or a comparison starts many runs with the same optimizer."""
    logger.warning(message)
