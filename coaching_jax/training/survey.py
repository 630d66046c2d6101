"""One pass of a network over the whole unlabeled pool, for a method that chooses its images first."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from coaching_jax.core.learner import Learner, Tree
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.source import Source
from coaching_jax.support.progress import with_progress
from coaching_jax.training.mesh import replicated, split_on, to_devices


def survey(learner: Learner, source: Source, sampler: Sampler, mesh: Mesh) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of places in the pool, with the probabilities of their images, unaugmented. Each place comes once."""

    def predict(learner: Learner, resident: Tree, fed: Tree) -> Tree:
        raw = source.assemble(resident, fed)
        assert raw.unlabeled is not None
        return raw.unlabeled_index, learner.network.probabilities(learner.weights(), raw.unlabeled)

    compiled = jax.jit(predict, out_shardings=replicated(mesh))
    resident = to_devices(source.resident, replicated(mesh))
    size = sampler.unlabeled_batch_size
    pool = source.summary.labeled + source.summary.unlabeled
    with contextlib.closing(source.feed(dataclasses.replace(sampler, in_order=True), 0)) as feed:
        for first in with_progress(range(pool), pool, "Ranking the pool"):
            if first % size == 0:
                places, beliefs = jax.device_get(compiled(learner, resident, to_devices(next(feed), split_on(mesh))))
                own = places == first + np.arange(size)  # not the start again, nor a damaged image's stand-in
                yield places[own], beliefs[own]
