"""Runs a network over every image of a set, exactly once, on all devices and hosts."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from coaching_jax.core.learner import Learner, Tree
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.data.sampling import Sampler
from coaching_jax.data.source import Source
from coaching_jax.inference.scores import Score, as_score
from coaching_jax.models import Network
from coaching_jax.support import compiler
from coaching_jax.support.progress import with_progress
from coaching_jax.training.mesh import platform_of, replicated, split_on, to_devices


def batch_size_per_device(image_size: int, mesh: Mesh) -> int:
    """Small enough for a laptop, whatever batch the network was trained with."""
    most = 64 if platform_of(mesh) == "cpu" else 256  # a CPU takes longer for each image of a larger batch
    return int(np.clip(2**21 // image_size**2, 1, most))


def evaluate(network: Network, weights: Tree, examples: EvaluationSet, mesh: Mesh) -> Score:
    classes = examples.collection.classes
    per_process = batch_size_per_device(examples.framing.size, mesh) * len(mesh.local_devices)
    share = slice(jax.process_index() * per_process, (jax.process_index() + 1) * per_process)
    count = _compile_counts(network, mesh)
    batches = examples.batches(per_process * jax.process_count(), share)
    counts = [count(weights, *to_devices(batch, split_on(mesh))) for batch in batches]
    totals = np.array(jax.device_get(counts), np.float64).sum(axis=0)  # the only wait for the devices
    return as_score(totals, classes)


@functools.lru_cache(maxsize=8)
def _compile_counts(network: Network, mesh: Mesh) -> Any:
    def count(weights: Tree, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = network.outputs(weights, images).logits
        truth = jax.nn.one_hot(labels, logits.shape[-1])  # all zeros for padding
        hits = jax.lax.top_k(logits, min(5, logits.shape[-1]))[1] == labels[:, None]
        measures = (1, hits[:, :1], hits.any(axis=-1, keepdims=True), -jax.nn.log_softmax(logits))
        return jnp.stack([jnp.sum(truth * measure, axis=0) for measure in measures])

    options = compiler.options(platform_of(mesh), training=False)
    return jax.jit(count, out_shardings=replicated(mesh), compiler_options=options)


def predict_pool(
    learner: Learner, source: Source, sampler: Sampler, mesh: Mesh
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of pool indices with the probabilities of their images, unaugmented. Each index comes once."""

    def predict(learner: Learner, resident: Tree, fed: Tree) -> Tree:
        raw = source.assemble(resident, fed)
        assert raw.unlabeled is not None
        return raw.unlabeled_index, learner.network.probabilities(learner.weights(), raw.unlabeled)

    compiled = jax.jit(predict, out_shardings=replicated(mesh))
    resident = to_devices(source.resident, replicated(mesh))
    size = sampler.unlabeled_batch_size
    pool = source.summary.labeled + source.summary.unlabeled
    with contextlib.closing(source.feed(dataclasses.replace(sampler, in_order=True), 0)) as batches:
        for first in with_progress(range(pool), pool, "Ranking the pool"):
            if first % size == 0:
                fed = to_devices(next(batches), split_on(mesh))
                indices, probabilities = jax.device_get(compiled(learner, resident, fed))
                # The last batch wraps around to the start, and another image stands in for a damaged one.
                is_new = indices == first + np.arange(size)
                yield indices[is_new], probabilities[is_new]
