"""Scores a network on every example of a set, exactly once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from coaching_jax.core.learner import Tree
from coaching_jax.data.evaluation_set import EvaluationSet
from coaching_jax.inference.scores import Score, as_score
from coaching_jax.models import Network
from coaching_jax.support import compiler
from coaching_jax.training.mesh import replicated, split_on, to_devices


def batch_size_per_device(image_size: int) -> int:
    """Small enough for a laptop, whatever batch the network was trained with."""
    return int(np.clip(2**21 // image_size**2, 1, 256))


def evaluate(network: Network, weights: Tree, examples: EvaluationSet, mesh: Mesh) -> Score:
    classes = examples.collection.classes
    per_process = batch_size_per_device(examples.framing.size) * len(mesh.local_devices)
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

    options = compiler.options(mesh.devices.flat[0].platform, training=False)
    return jax.jit(count, out_shardings=replicated(mesh), compiler_options=options)
