"""The settings of one network's training, and the Optax optimizer that they describe."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from coaching_jax.core.own_optimizer import own_optimizer
from coaching_jax.core.traced import WithTracedFields
from coaching_jax.support.errors import UserError
from coaching_jax.support.import_paths import is_import_path
from coaching_jax.support.own_functions import blaming, own_function
from coaching_jax.support.schema import (
    Count,
    Fraction,
    ImportPath,
    NonNegative,
    OptionalImageSize,
    ProperFraction,
    Traced,
)

_MUON_ITERATIONS = 3  # of Newton and Schulz
_REST_MOMENTUM = 0.85  # of the weights that Muon leaves out
_TINY = 1e-18  # float32 still holds its square


@dataclasses.dataclass(frozen=True)
class NetworkSettings(WithTracedFields):
    """The `student.` and `teacher.` keys. docs/config.md describes each."""

    arch: str = "wrn28_2"
    init: str = "none"
    image_size: OptionalImageSize = 0  # 0: as the data gives them
    freeze: Literal["none", "backbone", "backbone_weights", "first_layers"] = "none"
    dropout: ProperFraction = 0.0
    dropblock: ProperFraction = 0.0
    bn_decay: Fraction = 0.99
    ema_decay: Traced[ProperFraction] = 0.0
    label_smoothing: Traced[ProperFraction] = 0.0
    logit_adjustment: Traced[NonNegative] = 0.0
    optimizer: Literal["nesterov", "sgd", "adamw", "muon"] | ImportPath = "nesterov"
    lr: Traced[NonNegative] = 0.1
    head_lr_factor: NonNegative = 1.0
    momentum: ProperFraction = 0.9
    weight_decay: Traced[NonNegative] = 5e-4
    unit_filters: bool = False
    clip_norm: NonNegative = 0.0
    schedule: Literal["cosine", "linear", "constant"] | ImportPath = "cosine"
    warmup_steps: Count = 0
    wait_steps: Count = 0

    def check(self, role: str) -> None:
        """Imports an optimizer or a schedule of the user's own, and refuses one that cannot be called."""
        if is_import_path(self.schedule):
            own_function(self.schedule, "step", "steps")
        if is_import_path(self.optimizer):
            own_function(self.optimizer, "learning_rate")
            if self.momentum not in (0, NetworkSettings.momentum):  # the default gets a warning when the run starts
                raise UserError(
                    f"{role}.momentum={self.momentum} would not reach {self.optimizer}. Set {role}.momentum=0, and "
                    "give your optimizer its own, as in optax:sgd(momentum=0.9)."
                )

    @property
    def fixes_statistics(self) -> bool:
        """Whether BatchNorm keeps the statistics that it came with, and normalises with them in training too."""
        return self.freeze == "backbone" or self.bn_decay == 1

    def steps_to_peak_rate(self, steps: int) -> int:
        """The length of the wait and the warm-up together, in a schedule of this many steps."""
        return capped(self.wait_steps, steps) + capped(self.warmup_steps, steps)


@dataclasses.dataclass(frozen=True)
class FirstStage(WithTracedFields):
    """Steps that come before a network's own schedule, with a warm-up and a decay of their own."""

    steps: int = 0
    lr: Traced[float] = 0.0


NO_FIRST_STAGE = FirstStage()


def capped(warmup_steps: int, steps: int) -> int:
    """No warm-up or wait takes more than a third of a run, so that a shortened run is still a sound one."""
    return min(warmup_steps, steps // 3)


def learning_rate(settings: NetworkSettings, steps: int, first: FirstStage = NO_FIRST_STAGE) -> optax.Schedule:
    """Zero while waiting, then a linear warm-up, then a decay to zero at `steps` (or no decay)."""
    if first.steps:
        before = learning_rate(dataclasses.replace(settings, lr=first.lr, wait_steps=0), first.steps)
        return optax.join_schedules([before, learning_rate(settings, steps - first.steps)], [first.steps])
    wait = capped(settings.wait_steps, steps)
    warmup = capped(settings.warmup_steps, steps)
    remaining = steps - wait - warmup
    if is_import_path(settings.schedule):
        decay = own_schedule(settings.schedule, settings.lr, remaining)
    elif settings.schedule == "linear":
        decay = optax.linear_schedule(settings.lr, 0.0, remaining)
    else:
        floor = 0.0 if settings.schedule == "cosine" else 1.0
        decay = optax.cosine_decay_schedule(settings.lr, remaining, alpha=floor)
    phases = [optax.constant_schedule(0.0), optax.linear_schedule(0.0, settings.lr, max(warmup, 1)), decay]
    return optax.join_schedules(phases, [wait, wait + warmup])


def own_schedule(name: str, peak: float, steps: int) -> optax.Schedule:
    """The user's function gives a factor of the peak rate, so that the rate itself can stay traced."""

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        with blaming(name):
            factor = jnp.asarray(own_function(name, "step", "steps")(jnp.maximum(step, 0), steps), float)
        if factor.shape:
            raise UserError(f"{name} must give one number, and gives the shape {factor.shape}.")
        return peak * factor

    return schedule


def make_optimizer(settings: NetworkSettings, steps: int, first: FirstStage) -> optax.GradientTransformation:
    """The stages' names are keys in every checkpoint: do not rename them."""
    clip = ("clip", _clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity())
    decay = ("weight_decay", optax.add_decayed_weights(settings.weight_decay, mask=_kernels))
    schedule = learning_rate(settings, steps, first)
    rate = ("learning_rate", optax.scale_by_learning_rate(schedule))
    rescale = ("unit_filters", _rescale_to_unit_filters() if settings.unit_filters else optax.identity())
    if is_import_path(settings.optimizer):
        # It applies the rate itself. Only a decoupled decay means the same after any optimizer.
        decoupled = optax.add_decayed_weights(lambda step: -schedule(step) * settings.weight_decay, mask=_kernels)
        direction = [("own", own_optimizer(settings.optimizer, schedule)), ("weight_decay", decoupled)]
        rate = ("learning_rate", optax.identity())
    elif settings.optimizer == "adamw":
        # The feedback differentiates the update, and without eps_root its square root has no derivative at zero.
        direction = [("adam", optax.scale_by_adam(settings.momentum, eps_root=1e-16)), decay]
    elif settings.optimizer == "muon":
        direction = [("muon", _scale_by_muon(settings.momentum)), decay]
    else:
        direction = [decay, ("momentum", optax.trace(settings.momentum, nesterov=settings.optimizer == "nesterov"))]
    if settings.head_lr_factor != 1:
        direction.append(("head_lr_factor", _scale_outside_backbone(settings.head_lr_factor)))
    return optax.named_chain(clip, *direction, rate, rescale)


def _scale_outside_backbone(factor: float) -> optax.GradientTransformation:
    def scaled(path: Any, change: jax.Array) -> jax.Array:
        return change if path[0].key == "backbone" else factor * change

    return optax.stateless(lambda changes, _: jax.tree.map_with_path(scaled, changes))


def _scale_by_muon(momentum: float) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the backbone's kernels. It is made for hidden matrices: the rest take Nesterov."""

    def as_matrices(kernels: Any) -> Any:
        def as_matrix(kernel: jax.Array) -> optax.contrib.MuonDimensionNumbers:
            *inputs, outputs = range(kernel.ndim)
            return optax.contrib.MuonDimensionNumbers(reduction_axis=tuple(inputs), output_axis=outputs)

        return jax.tree.map(as_matrix, kernels)

    def group(path: Any, _: jax.Array) -> str:
        return "hidden" if _is_hidden_kernel(path) else "rest"

    # Muon divides by a norm, which has no derivative at zero. The feedback needs that derivative.
    off_zero = optax.stateless_with_tree_map(lambda gradient, _: gradient + _TINY)
    muon = optax.contrib.scale_by_muon(ns_steps=_MUON_ITERATIONS, beta=momentum, weight_dimension_numbers=as_matrices)
    groups = {
        "hidden": optax.named_chain(("off_zero", off_zero), ("momentum", muon)),
        "rest": optax.named_chain(("momentum", optax.trace(_REST_MOMENTUM, nesterov=True))),
    }
    return optax.partition(groups, lambda params: jax.tree.map_with_path(group, params))


def _rescale_to_unit_filters() -> optax.GradientTransformation:
    """BatchNorm ignores a kernel's length. Holding that fixed makes the rate an angle, with no weight decay to tune."""

    def rescaled(path: Any, change: jax.Array, weights: jax.Array) -> jax.Array:
        if not _is_hidden_kernel(path):
            return change
        mean_square = jnp.sum(weights**2) / weights.shape[-1]
        return change + weights * (jax.lax.rsqrt(mean_square + _TINY) - 1)

    return optax.stateless(lambda changes, params: jax.tree.map_with_path(rescaled, changes, params))


def _is_hidden_kernel(path: Any) -> bool:
    return path[0].key == "backbone" and path[-1].key == "kernel"


def _kernels(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    """Optax's version has a NaN derivative where the gradient is zero, and the feedback needs that derivative."""

    def clip(gradient: Any, _: Any) -> Any:
        squared_norm = optax.tree.norm(gradient, squared=True)
        return optax.tree.scale(limit * jax.lax.rsqrt(jnp.maximum(squared_norm, limit**2)), gradient)

    return optax.stateless(clip)
