"""One network in training: its weights, its optimizer's state, and passes that keep their backward half."""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from coaching_jax.core.batch import View
from coaching_jax.core.class_shares import ClassShares
from coaching_jax.core.optimizers import NO_FIRST_STAGE, FirstStage, NetworkSettings, learning_rate, make_optimizer
from coaching_jax.core.traced import is_on
from coaching_jax.models import Network
from coaching_jax.support.trees import merged, part_of

Tree = Any  # nested dicts of arrays
Logits = dict[View, jax.Array]
Features = dict[View, jax.Array]  # what the last layer reads
Metrics = dict[str, jax.Array]
Terms = dict[str, jax.Array]  # the weighted terms of a loss, by their names
Loss = jax.Array | Terms
AnyLoss = TypeVar("AnyLoss", bound=Loss)


def total(loss: Loss) -> jax.Array:
    return functools.reduce(operator.add, loss.values()) if isinstance(loss, dict) else loss


@dataclasses.dataclass(frozen=True)
class Pass:
    """A finished forward pass. Any loss of its logits can be differentiated without running it again."""

    logits: Logits
    features: Features
    batch_stats: Tree
    backward: Callable[[tuple[Logits, Features]], tuple[Tree]]

    def gradient(self, loss: Callable[[Logits], AnyLoss]) -> tuple[AnyLoss, Tree]:
        """Returns the loss, a scalar or its terms, and the gradient of its total in the network's parameters."""
        return self.gradient_with_features(lambda logits, _: loss(logits))

    def gradient_with_features(self, loss: Callable[[Logits, Features], AnyLoss]) -> tuple[AnyLoss, Tree]:
        """The same as `gradient`, for a loss of the logits and the features."""

        def total_and_value(outputs: tuple[Logits, Features]) -> tuple[jax.Array, AnyLoss]:
            value = loss(*outputs)
            return total(value), value

        output_gradient, value = jax.grad(total_and_value, has_aux=True)((self.logits, self.features))
        return value, self.backward(output_gradient)[0]


class Learner(struct.PyTreeNode):
    """One network in training, with its optimizer. Field names are keys in every checkpoint: do not rename them."""

    params: Tree
    frozen: Tree  # parameters that do not train
    constants: Tree  # the mean and spread that standardise the pixels
    batch_stats: Tree
    opt_state: optax.OptState
    average: Tree | None  # the moving average of `params`, where one is kept
    class_shares: ClassShares | None  # under `logit_adjustment`
    updates: jax.Array
    network: Network = struct.field(pytree_node=False)
    settings: NetworkSettings  # its traced hyperparameters are leaves, and its other fields are static
    total_steps: int = struct.field(pytree_node=False)
    first_stage: FirstStage  # its steps count among the total

    @classmethod
    def create(
        cls,
        network: Network,
        variables: Tree,
        settings: NetworkSettings,
        total_steps: int,
        first_stage: FirstStage = NO_FIRST_STAGE,
        labeled_per_class: Sequence[int] = (),
    ) -> "Learner":
        params = dict(variables["params"])
        frozen = {} if settings.freeze == "none" else {"backbone": params.pop("backbone", {})}
        if settings.freeze == "first_layers":
            layers = frozen["backbone"]
            is_first = re.compile(network.backbone.first_layers).fullmatch
            frozen["backbone"] = {name: layer for name, layer in layers.items() if is_first(name)}
            params["backbone"] = {name: layer for name, layer in layers.items() if not is_first(name)}
        labeled_per_class = labeled_per_class or [1] * network.num_classes
        return cls(
            params=params,
            frozen=frozen,
            constants=variables["constants"],
            batch_stats=variables.get("batch_stats", {}),
            opt_state=make_optimizer(settings, total_steps, first_stage).init(params),
            average=jax.tree.map(jnp.copy, params) if is_on(settings.ema_decay) else None,  # each is donated once
            class_shares=ClassShares.start(labeled_per_class) if is_on(settings.logit_adjustment) else None,
            updates=jnp.zeros((), jnp.int32),
            network=network,
            settings=settings,
            total_steps=total_steps,
            first_stage=first_stage,
        )

    @property
    def num_classes(self) -> int:
        """The length of a row of its logits."""
        return self.network.num_classes

    @property
    def learning_rate(self) -> jax.Array:
        """The learning rate of its next update."""
        return jnp.asarray(learning_rate(self.settings, self.total_steps, self.first_stage)(self.updates))

    def averaged(self) -> "Learner":
        """Returns a copy with the moving average as its parameters, where one is kept."""
        return self.replace(params=self.average or self.params)

    def in_float32(self) -> "Learner":
        """Returns a copy that computes in float32 at least, whatever the run does."""
        backbone = self.network.backbone
        precise = backbone.with_dtype(jnp.promote_types(backbone.dtype, jnp.float32))
        return self.replace(network=self.network.clone(backbone=precise))

    def forward(self, views: Mapping[View, jax.Array], key: jax.Array) -> Pass:
        """One pass in training mode over all `views` together, so that BatchNorm treats them as one batch.

        Args:
            views: images by their view's name, each of shape (batch, size, size, channels).
            key: for dropout.

        Returns:
            The pass, with `logits` and `features` by view, `batch_stats`, and `gradient(loss)`.
        """
        images, separate = _interleave(list(views.values()))

        def by_view(array: jax.Array) -> dict[View, jax.Array]:
            return dict(zip(views, separate(array), strict=True))

        def run(params: Tree) -> tuple[tuple[Logits, Features], Tree]:
            outputs: Any
            outputs, measured = self._in_training().apply(
                self._variables(params),
                images,
                train=True,
                rngs={"dropout": key},
                mutable="batch_stats",
                method="features_and_logits",
            )
            logits = {view: self.adjusted(of_view, view) for view, of_view in by_view(outputs.logits).items()}
            return (logits, by_view(outputs.features)), measured.get("batch_stats", {})

        outputs, backward, batch_stats = jax.vjp(run, self.params, has_aux=True)
        return Pass(*outputs, batch_stats, backward)

    def predict(self, images: jax.Array) -> jax.Array:
        """Logits in evaluation mode, from the weights that this learner would deliver."""
        return self.network.predict(self.weights(), images)

    def adjusted(self, logits: jax.Array, view: View) -> jax.Array:
        """Turns the network's logits, which take all classes as equally common, into those for this view's images."""
        if self.class_shares is None:
            return logits
        return logits + self.settings.logit_adjustment * jnp.log(self.num_classes * self.class_shares.of_view(view))

    def smoothed(self, targets: jax.Array, view: View) -> jax.Array:
        """Applies its label smoothing to the targets of this view, of shape (batch, classes)."""
        smoothing = self.settings.label_smoothing
        if self.class_shares is None:
            return optax.smooth_labels(targets, smoothing)
        # An even spread would be more than a rare class's whole share, and so would vote for it on every image.
        spread = jax.nn.softmax(self.adjusted(jnp.zeros(self.num_classes), view))
        return (1 - smoothing) * targets + smoothing * spread

    def update(self, gradient: Tree, batch_stats: Tree) -> "Learner":
        """One optimizer step. `batch_stats` come from the pass that gave the gradient."""
        optimizer = make_optimizer(self.settings, self.total_steps, self.first_stage)
        change, opt_state = optimizer.update(gradient, self.opt_state, self.params)
        params = optax.apply_updates(self.params, change)
        return self.replace(
            params=params,
            opt_state=opt_state,
            batch_stats=_moved(self.batch_stats, batch_stats, self._averaging_rate(self.settings.bn_decay)),
            average=self.average and _moved(self.average, params, self._averaging_rate(self.settings.ema_decay)),
            updates=self.updates + 1,
        )

    def observing(self, pseudo_label_shares: jax.Array) -> "Learner":
        """Returns a copy whose estimate of the pool's class shares has seen one more batch."""
        if self.class_shares is None:
            return self
        return self.replace(class_shares=self.class_shares.observed(pseudo_label_shares))

    def with_running_statistics(self) -> "Learner":
        """Returns a copy whose backbone runs as in evaluation, but without the mirror image, which doubles the cost."""
        backbone = self.network.backbone.clone(mirrored=False)
        return self.replace(network=self.network.clone(backbone=backbone, fixed_statistics=True))

    def following(self, leader: "Learner", decay: float) -> "Learner":
        """One step of a moving average of `leader`, which has the same network. Frozen weights move too."""
        leaders_params = merged(leader.params, leader.frozen)
        rate = self._averaging_rate(decay)
        if leader.first_stage.steps:
            # That stage's result is worth keeping. With a short window, the two would soon drift from it together.
            rate = jnp.where(self.updates == 0, rate, 1 - decay)

        def follow(own: Tree) -> Tree:
            return _moved(own, part_of(leaders_params, like=own), rate)

        return self.replace(
            params=follow(self.params),
            frozen=follow(self.frozen),
            constants=leader.constants,
            batch_stats=_moved(self.batch_stats, leader.batch_stats, rate),
        )

    def weights(self) -> Tree:
        """The Flax variables to evaluate and deliver: the moving average, where one is kept."""
        return self._variables(self.averaged().params)

    def _in_training(self) -> Network:
        if not self.settings.dropblock or self.network.fixed_statistics:
            return self.network
        rate = self.settings.dropblock * self.updates / self.total_steps  # a fixed rate would hurt the start
        return self.network.clone(backbone=self.network.backbone.clone(dropblock=rate))

    def _variables(self, params: Tree) -> Tree:
        return {"params": merged(params, self.frozen), "batch_stats": self.batch_stats, "constants": self.constants}

    def _averaging_rate(self, decay: float) -> jax.Array:
        """The window grows with the run, so a short run's weights and statistics are not those of its start."""
        return 1 - jnp.minimum(decay, self.updates / (self.updates + 10))


def _moved(old: Tree, new: Tree, rate: jax.Array) -> Tree:
    """One step of a moving average."""
    return jax.tree.map(lambda old, new: old + rate.astype(old.dtype) * (new - old), old, new)


def _interleave(batches: Sequence[jax.Array]) -> tuple[jax.Array, Callable[[jax.Array], list[jax.Array]]]:
    """Joins batches so that no example leaves its device, as it would if they were concatenated.

    Also returns the function that separates per-example results again.
    """
    groups = math.gcd(*map(len, batches))  # a multiple of the device count, which divides every batch

    def grouped(array: jax.Array) -> jax.Array:
        return array.reshape(groups, -1, *array.shape[1:])

    def separate(results: jax.Array) -> list[jax.Array]:
        bounds = np.cumsum([len(batch) // groups for batch in batches])[:-1]
        return [jax.lax.collapse(part, 0, 2) for part in jnp.split(grouped(results), bounds, axis=1)]

    return jax.lax.collapse(jnp.concatenate([grouped(batch) for batch in batches], axis=1), 0, 2), separate
