"""From settings to objects: the networks, the state and the loop, for given data and devices."""

import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from coaching_jax.data.sampling import Sampler
from coaching_jax.data.source import Source, Summary
from coaching_jax.learner import Learner, Tree
from coaching_jax.methods.interface import Curating, State
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.optimizers import FirstStage, NetworkSettings
from coaching_jax.settings import Settings
from coaching_jax.training import checkpoints
from coaching_jax.training.evaluation import evaluate
from coaching_jax.training.loop import Delivered
from coaching_jax.training.mesh import compute_dtype, replicated, to_devices
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.sharding import scatter, state_shardings, weight_shardings
from coaching_jax.training.stepper import Stepper
from coaching_jax.training.stored_model import StoredModel, warm_start
from coaching_jax.training.survey import survey

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Assembly:
    settings: Settings
    data: Summary
    mesh: Mesh

    def network(self, settings: NetworkSettings) -> Network:
        backbone = make_backbone(settings.arch, compute_dtype(self.settings.dtype, self.mesh), self.settings.remat)
        backbone = backbone.clone(for_cpu=self.mesh.devices.flat[0].platform == "cpu")
        return Network(backbone, len(self.data.classes), settings.dropout, settings.fixes_statistics)

    def fresh_weights(self, key: jax.Array) -> dict[str, Tree]:
        weights = {}
        for number, (role, settings) in enumerate(self.settings.networks.items()):
            # Dropout shapes no weight, and without it a teacher and a student of one kind share this compilation.
            network, role_key = self.network(settings).clone(dropout=0.0), jax.random.fold_in(key, number)
            weights[role] = initial_weights(network, role_key, self.settings.data.image_size, self.data.channels)
        return weights

    def make_state(self, weights: dict[str, Tree]) -> State:
        settings, stages = self.settings, self.settings.stages
        first = FirstStage(stages.start, settings.start_lr or settings.student.lr)
        student = Learner.create(
            self.network(settings.student), weights["student"], settings.student, settings.steps, first
        )
        teacher = None
        if "teacher" in settings.networks:
            teacher = Learner.create(
                self.network(settings.teacher), weights["teacher"], settings.teacher, stages.method_steps
            )
        memory = settings.method.init(student, self.data.labeled + self.data.unlabeled)
        return State(jnp.zeros((), jnp.int32), student, teacher, memory)

    def state_shapes(self) -> State:
        return jax.eval_shape(lambda: self.make_state(self.fresh_weights(jax.random.key(0))))

    def start(self, source: Source, starts: dict[str, StoredModel]) -> State:
        """The state at step 0. `starts` holds the models that the teacher or the student begin from."""
        weights = jax.device_get(self.fresh_weights(self._keys[0]))
        sample = source.sample()
        for role, settings in self.settings.networks.items():
            weights[role]["constants"] |= self.network(settings).fitted_constants(sample)
            if role in starts:
                weights[role] = warm_start(weights[role], starts[role], self.data.classes)
            framing = self.settings.data.evaluation_framing(self.data.channels)
            origin = f"{role}.arch={settings.arch} at data.eval_size={framing.size}"
            StoredModel(origin, settings.arch, tuple(self.data.classes), framing, weights[role]).network()
        if self.settings.start_from_teacher:
            weights["student"] = weights["teacher"]
        shardings = state_shardings(jax.eval_shape(self.make_state, weights), self.mesh, self.settings.sharding)
        return jax.jit(self.make_state, out_shardings=shardings)(self._scatter(weights))

    def resume(self, checkpoint: checkpoints.Checkpoint, run: RunDirectory) -> tuple[State, Delivered]:
        logger.info("Resuming from step %d.", checkpoint.step)
        shapes, stored, origin = self.state_shapes(), checkpoint.tree["delivered"], str(run.checkpoints)
        state = checkpoints.fill(shapes, checkpoint.tree["state"], origin)
        weights = checkpoints.fill(shapes.student.weights(), stored["weights"], origin)
        return scatter(state, state_shardings(state, self.mesh, self.settings.sharding)), Delivered(
            weights, stored["step"], stored["top1"]
        )

    def curate(self, state: State, source: Source) -> State:
        if not isinstance(method := self.settings.method, Curating):
            return state
        assert state.teacher is not None
        memory = method.curate(jax.device_get(state.memory), survey(state.teacher, source, self._sampler, self.mesh))
        return state.replace(memory=to_devices(memory, replicated(self.mesh)))

    def stepper(self, source: Source, state: State | None = None) -> Stepper:
        """Without a `state` that holds a method's choice of images, it draws from the whole pool."""
        settings = self.settings
        sampler = self._sampler
        if state is not None and isinstance(settings.method, Curating):
            sampler = dataclasses.replace(sampler, chosen=settings.method.curated(jax.device_get(state.memory)))
        return Stepper(settings, settings.stages, settings.augment, self._keys[1], source, sampler, self.mesh)

    def results(self, delivered: Delivered, source: Source) -> dict[str, Any]:
        network, weights = self.network(self.settings.student), self._scatter(delivered.weights)
        scores: dict[str, Any] = {
            name: evaluate(network, weights, source.evaluation_sets[name], self.mesh)
            for name in ("validation", "test")
            if name in source.evaluation_sets
        }
        return {"step": int(delivered.step), **scores}

    def _scatter(self, weights: Tree) -> Tree:
        return scatter(weights, weight_shardings(weights, self.mesh, self.settings.sharding))

    @property
    def _sampler(self) -> Sampler:
        sizes = self.settings.batch_size, self.settings.unlabeled_per_step
        return Sampler(self.settings.seed, *sizes, jax.process_index(), jax.process_count())

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        """One for the first weights, and one for the steps."""
        return np.asarray(jax.random.split(jax.random.PRNGKey(self.settings.seed)))
