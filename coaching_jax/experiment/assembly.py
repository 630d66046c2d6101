"""From settings to objects: the networks, the state and the loop, for given data and devices."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from coaching_jax.core.learner import Tree
from coaching_jax.core.optimizers import NetworkSettings
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.source import Source, Summary
from coaching_jax.inference.stored_model import StoredModel, warm_start
from coaching_jax.methods.interface import Curating, State
from coaching_jax.models import Network, initial_weights, make_backbone
from coaching_jax.support.trees import fill
from coaching_jax.training.checkpoints import Checkpoint
from coaching_jax.training.evaluation import evaluate
from coaching_jax.training.loop import Delivered
from coaching_jax.training.mesh import compute_dtype, replicated, to_devices
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings
from coaching_jax.training.sharding import scatter, state_shardings, weight_shardings
from coaching_jax.training.stepper import Stepper
from coaching_jax.training.survey import survey

logger = logging.getLogger(__name__)

_WEIGHTS_KEY = 0
_STEPS_KEY = 1


@dataclasses.dataclass(frozen=True)
class Assembly:
    settings: Settings
    data: Summary
    mesh: Mesh

    def network(self, settings: NetworkSettings) -> Network:
        dtype = compute_dtype(self.settings.dtype, self.mesh)
        backbone = make_backbone(settings.arch, dtype, self.settings.remat)
        backbone = backbone.clone(for_cpu=self.mesh.devices.flat[0].platform == "cpu")
        return Network(
            backbone, len(self.data.classes), settings.dropout, settings.fixes_statistics, settings.image_size
        )

    def fresh_weights(self, key: jax.Array) -> dict[str, Tree]:
        """For each role."""
        weights = {}
        for number, (role, settings) in enumerate(self.settings.networks.items()):
            # Dropout shapes no weight, and without it a teacher and a student of one kind share this compilation.
            network = self.network(settings).clone(dropout=0.0)
            role_key = jax.random.fold_in(key, number)
            weights[role] = initial_weights(network, role_key, self.settings.data.image_size, self.data.channels)
        return weights

    def make_state(self, weights: dict[str, Tree]) -> State:
        networks = {role: self.network(settings) for role, settings in self.settings.networks.items()}
        return self.settings.course.first_state(networks, weights, self.data.labeled + self.data.unlabeled)

    def state_shapes(self) -> State:
        return jax.eval_shape(lambda: self.make_state(self.fresh_weights(jax.random.key(0))))

    def start(self, source: Source, starts: dict[str, StoredModel]) -> State:
        """The state at step 0. `starts` holds the models that the teacher or the student begin from."""
        weights = jax.device_get(self.fresh_weights(self._key(_WEIGHTS_KEY)))
        sample = source.sample()
        for role, settings in self.settings.networks.items():
            weights[role]["constants"] |= self.network(settings).fitted_constants(sample)
            if role in starts:
                weights[role] = warm_start(weights[role], starts[role], self.data.classes)
            self._check_can_be_evaluated(role, weights[role])
        if self.settings.start_from_teacher:
            weights["student"] = weights["teacher"]
        return self.state_from(weights)

    def state_from(self, weights: dict[str, Tree]) -> State:
        """On the devices, from each role's first weights."""
        shapes = jax.eval_shape(self.make_state, weights)
        make_state = jax.jit(self.make_state, out_shardings=self._shardings_of(shapes))
        return make_state(self._scatter(weights))

    def resume(self, checkpoint: Checkpoint, run: RunDirectory) -> tuple[State, Delivered]:
        logger.info("Resuming from step %d.", checkpoint.step)
        shapes = self.state_shapes()
        origin = str(run.checkpoints)
        state = fill(shapes, checkpoint.tree["state"], origin)
        stored = checkpoint.tree["delivered"]
        weights = fill(shapes.student.weights(), stored["weights"], origin)
        delivered = Delivered(weights, stored["step"], stored["top1"])
        return scatter(state, self._shardings_of(state)), delivered

    def curate(self, state: State, source: Source) -> State:
        """With the method's choice of images in its memory, if it makes one."""
        method = self.settings.method
        if not isinstance(method, Curating):
            return state
        assert state.teacher is not None
        predictions = survey(state.teacher, source, self._sampler, self.mesh)
        memory = method.curate(jax.device_get(state.memory), predictions)
        return state.replace(memory=to_devices(memory, replicated(self.mesh)))

    def stepper(self, source: Source, state: State | None = None) -> Stepper:
        """Without a `state` that holds a method's choice of images, it draws from the whole pool."""
        settings = self.settings
        sampler = self._sampler
        if state is not None and isinstance(settings.method, Curating):
            chosen = settings.method.curated(jax.device_get(state.memory))
            sampler = dataclasses.replace(sampler, chosen=chosen)
        return Stepper(settings, settings.stages, settings.augment, self._key(_STEPS_KEY), source, sampler, self.mesh)

    def results(self, delivered: Delivered, source: Source) -> dict[str, Any]:
        """What results.json holds."""
        network = self.network(self.settings.student)
        weights = self._scatter(delivered.weights)
        results: dict[str, Any] = {"step": int(delivered.step)}
        for name in ("validation", "test"):
            if name in source.evaluation_sets:
                results[name] = evaluate(network, weights, source.evaluation_sets[name], self.mesh)
        return results

    def _check_can_be_evaluated(self, role: str, weights: Tree) -> None:
        """Not every network takes another size than it trained at. That must show before training, not after."""
        settings = self.settings.networks[role]
        framing = self.settings.data.evaluation_framing(self.data.channels)
        framing = dataclasses.replace(framing, size=settings.image_size or framing.size)
        origin = f"{role}.arch={settings.arch} at data.eval_size={framing.size}"
        StoredModel(origin, settings.arch, tuple(self.data.classes), framing, weights).network()

    def _shardings_of(self, state: State) -> State:
        return state_shardings(state, self.mesh, self.settings.sharding)

    def _scatter(self, weights: Tree) -> Tree:
        return scatter(weights, weight_shardings(weights, self.mesh, self.settings.sharding))

    @property
    def _sampler(self) -> Sampler:
        return Sampler(
            seed=self.settings.seed,
            batch_size=self.settings.batch_size,
            unlabeled_batch_size=self.settings.unlabeled_per_step,
            process=jax.process_index(),
            processes=jax.process_count(),
        )

    def _key(self, purpose: int) -> Any:
        keys = jax.random.split(jax.random.PRNGKey(self.settings.seed))
        return np.asarray(keys)[purpose]
