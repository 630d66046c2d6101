"""What an ONNX file or a SavedModel computes."""

from collections.abc import Callable
from typing import Any

import jax

from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.models import Network


def output_shapes(model: StoredModel) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each output for one image, in the order of an ONNX file's outputs."""
    shapes: dict[str, tuple[int, ...]] = {"probabilities": (len(model.classes),)}
    return shapes | {"novelty": ()} if model.reference_features else shapes


def exported_function(model: StoredModel, network: Network) -> Callable[[Any, jax.Array], tuple[jax.Array, ...]]:
    """Returns a function from the network's weights and a batch of inputs to the outputs of `output_shapes`."""

    def compute(weights: Any, images: jax.Array) -> tuple[jax.Array, ...]:
        outputs = network.outputs(weights, model.framing.to_pixels(images))
        probabilities = jax.nn.softmax(outputs.logits)
        if model.reference_features is None:
            return (probabilities,)
        return probabilities, model.reference_features.traced_novelty(outputs.embeddings)

    return compute
