"""Writes a TensorFlow SavedModel, through jax2tf."""

import errno
from pathlib import Path
from typing import Any

import jax

from coaching_jax.data.tf import tf
from coaching_jax.experiment.export.outputs import exported_function, output_shapes
from coaching_jax.inference.stored_model import StoredModel
from coaching_jax.support.import_paths import is_import_path

FORMAT_VERSION = 1


def write_saved_model(model: StoredModel, folder: Path) -> None:
    from jax.experimental import jax2tf  # only after `tf`, which keeps TensorFlow off the accelerators

    network, weights = model.network()
    leaves, structure = jax.tree.flatten(weights)
    compute = exported_function(model, network)

    def predict(leaves: list[jax.Array], images: jax.Array) -> tuple[jax.Array, ...]:
        weights = jax.tree.unflatten(structure, leaves)
        if not is_import_path(model.arch):
            return compute(weights, images)
        # An exported batch has no fixed length, and the user's own network may call `len(x)`.
        return jax.vmap(lambda image: tuple(output[0] for output in compute(weights, image[None])))(images)

    converted = jax2tf.convert(
        predict,
        polymorphic_shapes=[None, "(batch, _, _, _)"],
        native_serialization_platforms=("cpu", "cuda", "tpu"),
        with_gradient=False,
    )
    module = tf.Module()
    module.weights = [tf.Variable(leaf, trainable=False) for leaf in leaves]
    shape = (None, model.framing.size, model.framing.size, model.framing.channels)
    images = tf.TensorSpec(shape, model.input_type(), "images")

    @tf.function(input_signature=[images], autograph=False)
    def serve(images: Any) -> dict[str, Any]:
        return dict(zip(output_shapes(model), converted(list(module.weights), images), strict=True))

    @tf.function(input_signature=[], autograph=False)
    def about() -> dict[str, Any]:
        facts = {"classes": model.classes, "resizing": model.framing.in_words(), "format_version": FORMAT_VERSION}
        return {name: tf.constant(value) for name, value in facts.items()}

    try:
        tf.saved_model.save(module, str(folder), {"serving_default": serve, "about": about})
    except tf.errors.ResourceExhaustedError as error:  # a full disk, or a limit on a file's size
        raise OSError(errno.ENOSPC, error.message) from error
