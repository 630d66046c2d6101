"""An optimizer and a schedule of the user's own: what the other keys do to them, and which estimators refuse them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from coaching_jax.core.feedback import check_own_optimizer
from coaching_jax.core.optimizers import FirstStage, NetworkSettings, learning_rate, make_optimizer
from coaching_jax.support.errors import UserError
from coaching_jax.training.settings import Settings
from tests.making import builder_of, first_state, flat


def accumulating(learning_rate):
    return optax.MultiSteps(optax.sgd(learning_rate), 2)


def sign_in_backbone(learning_rate):
    groups = {"backbone": optax.sign_sgd(learning_rate), "head": optax.sgd(learning_rate)}
    return optax.partition(groups, {name: name for name in groups})


def head_only(learning_rate):
    groups = {"backbone": optax.set_to_zero(), "head": optax.sgd(learning_rate)}
    return optax.partition(groups, {name: name for name in groups})


def falling(step, steps):
    return 1 - step / steps


@pytest.fixture(scope="module")
def student():
    return first_state(builder_of(Settings.from_dict({"student.arch": "mlp4", "teacher.arch": "mlp4"}))).student


def test_adam_as_ones_own_is_adamw_under_every_other_key(student):
    keys = {"weight_decay": 0.3, "clip_norm": 0.5, "head_lr_factor": 3, "unit_filters": True, "warmup_steps": 1}

    def trained(optimizer):
        transformation = make_optimizer(NetworkSettings(optimizer=optimizer, **keys), 6, FirstStage(2, 0.3))

        def step(carry, size):
            params, state = carry
            change, state = transformation.update(jax.tree.map(lambda x: size * jnp.cos(x), params), state, params)
            return (optax.apply_updates(params, change), state), None

        start = (student.params, transformation.init(student.params))
        return flat(jax.lax.scan(step, start, jnp.array([1, 1e-3, 2, 1e-4, 1, 3]))[0][0])

    np.testing.assert_allclose(trained("optax:adam(eps_root=1e-16)"), trained("adamw"), atol=1e-5)


def test_an_own_schedule_takes_the_place_of_the_decay_in_each_stage():
    def rates(schedule):
        settings = NetworkSettings(schedule=schedule, warmup_steps=3, wait_steps=2)
        return jax.jit(jax.vmap(learning_rate(settings, 30, FirstStage(10, 0.5))))(np.arange(30))

    np.testing.assert_allclose(rates(f"{__name__}:falling"), rates("linear"), atol=1e-7)


@pytest.mark.parametrize(
    ("optimizer", "refusing", "reason"),
    [
        ("optax:sgd(momentum=0.9, nesterov=True)", "", ""),
        (f"{__name__}:head_only", "", ""),
        ("optax:adam(eps_root=1e-16)", "dot", "not linear"),
        ("optax:adam", "exact dot", "NaN derivative"),
        ("optax:lion", "exact dot", "derivative of zero"),
        (f"{__name__}:sign_in_backbone", "exact dot", "derivative of zero"),
        (f"{__name__}:accumulating", "exact dot taylor discrete", "every step"),
    ],
)
def test_an_estimator_refuses_an_update_that_it_cannot_follow(optimizer, refusing, reason, student):
    student = student.replace(settings=NetworkSettings(optimizer=optimizer))
    for estimator in ("exact", "dot", "taylor", "discrete", "cosine", "none"):
        if estimator in refusing.split():
            with pytest.raises(UserError, match=reason):
                check_own_optimizer(estimator, student)
        else:
            check_own_optimizer(estimator, student)
