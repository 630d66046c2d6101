"""The networks of a distillation, and their first weights. The teacher is a linear head on features."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Callable

import jax
import numpy as np
from flax import linen as nn
from sklearn.linear_model import RidgeCV

from coaching_jax.apps.distill.source import DistillationSource
from coaching_jax.apps.features.head import head_weights
from coaching_jax.apps.features.logistic import Linear
from coaching_jax.core.learner import Tree
from coaching_jax.inference.forward import Inference
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.methods.interface import State
from coaching_jax.models.network import Network, Outputs, initial_weights
from coaching_jax.models.projection import NoBackbone
from coaching_jax.training.state import StateBuilder, Weights
from coaching_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)

_IMAGES_FOR_THE_HEAD = 2000
_RIDGE_PENALTIES = np.logspace(-2, 1, 7)  # relative to the mean squared length of the student's centred features
_TIMED_CALLS = 8
_FEWEST_STEPS = 20


class _Features(NoBackbone):
    head_bias = True


class _ProbedNetwork(Network):
    """The student while it learns. What it gives as features is a linear probe's prediction of the teacher's."""

    probe_width: int = 0

    @nn.compact
    def features_and_logits(self, images: jax.Array, train: bool) -> Outputs:
        outputs = super().features_and_logits(images, train)
        return outputs._replace(features=nn.Dense(self.probe_width, name="probe")(outputs.features))


def without_probe(weights: Tree) -> Tree:
    return weights | {"params": {name: layer for name, layer in weights["params"].items() if name != "probe"}}


@dataclasses.dataclass(frozen=True)
class DistillationBuilder(StateBuilder):
    teacher_head: Linear

    def network(self, role: str) -> Network:
        plain = super().network(role)
        if role == "teacher":
            return plain.clone(backbone=_Features())
        fields = (plain.backbone, plain.num_classes, plain.dropout, plain.fixed_statistics)
        return _ProbedNetwork(*fields, probe_width=len(self.teacher_head.kernel))

    def random_weights(self, initialise: Callable[..., Tree] = initial_weights) -> Weights:
        key = jax.random.key(self.settings.seed)
        student = initialise(self.network("student"), key, self.settings.data.image_size, 3)
        return {"student": student, "teacher": head_weights(self.teacher_head._asdict())}

    def start(self, source: DistillationSource, pretrained: StoredModel | None) -> State:
        """The state of step 0, with a student that is new or that begins from a pretrained model."""
        if pretrained is None:
            student = jax.device_get(self.random_weights()["student"])
            student["constants"] |= self.network("student").fitted_constants(source.sample())
        else:
            student = self._with_fitted_head(pretrained, source)
        return self.first_state({"student": student, "teacher": head_weights(self.teacher_head._asdict())})

    def _with_fitted_head(self, pretrained: StoredModel, source: DistillationSource) -> Tree:
        """A random head would spoil a pretrained backbone in its first steps, so fit one to its frozen features."""
        rows = source.pool[:: 1 + len(source.pool) // _IMAGES_FOR_THE_HEAD]
        inference = Inference(dataclasses.replace(pretrained, framing=source.images.framing))
        features = np.array([outputs.features for _, outputs in inference.stream(source.images.each(rows))])
        penalties = _RIDGE_PENALTIES * (features.var(axis=0).sum() or 1)
        ridge = RidgeCV(penalties).fit(features.astype(np.float64), source.features[rows])
        probe = Linear(ridge.coef_.T.astype(np.float32), ridge.intercept_.astype(np.float32))
        head = Linear(probe.kernel @ self.teacher_head.kernel, self.teacher_head.logits(probe.bias))._asdict()
        if not self.network("student").backbone.head_bias:
            del head["bias"]
        return pretrained.weights | {"params": pretrained.weights["params"] | {"head": head, "probe": probe._asdict()}}


def steps_until(
    deadline: float, builder: DistillationBuilder, source: DistillationSource, pretrained: StoredModel | None
) -> int:
    """Times a few steps, and returns how many a run can take before `deadline`, on `time.monotonic`'s clock."""
    # The run's length is part of the compiled step. A random one shows what compiling costs, whatever is cached.
    settings = dataclasses.replace(builder.settings, steps=10**6 + time.time_ns() % 10**6)
    started = time.monotonic()
    state = dataclasses.replace(builder, settings=settings).start(source, pretrained)
    trainer = Trainer(settings, source, builder.mesh, state)
    with trainer.calls() as calls:
        for call in itertools.islice(calls, 1 + len(settings.method.cycle())):  # these compile each kind of step
            state, _ = jax.block_until_ready(trainer.take(state, call))
        compiled = time.monotonic()
        timed_steps = 0
        for call in itertools.islice(calls, _TIMED_CALLS):
            state, _ = jax.block_until_ready(trainer.take(state, call))
            timed_steps += call.steps
    now = time.monotonic()
    seconds_left = deadline - now - (compiled - started)  # the real run must start and compile too
    steps = int(seconds_left * timed_steps / (now - compiled))
    if steps < _FEWEST_STEPS:
        logger.warning("Warning: that is too little time for this machine. It takes %d steps.", _FEWEST_STEPS)
    return max(steps, _FEWEST_STEPS)
