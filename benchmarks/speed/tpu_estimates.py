"""What the TPU compiler expects of the ResNet-50 steps at batch 2048, for each chip. It needs libtpu, and no TPU.

    python -m benchmarks.speed.tpu_estimates [--tpu=v5e-32] [--config.KEY=VALUE ...]

Each arm is the whole step that `train` runs, from uint8 images. `augmentation` is the views of the `cosine` arm alone.
`gradients_reduced` is the numbers that are summed across chips, over the network's parameters.
"""

import argparse
import json
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from coaching_jax.augment.views import make_views
from coaching_jax.core.batch import RawBatch
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.launch.check import lower_step, measure, mesh_of
from coaching_jax.launch.slices import Slice
from coaching_jax.training.mesh import replicated, split_on
from coaching_jax.training.settings import Settings

_ARMS: dict[str, tuple[str, dict[str, Any]]] = {
    "supervised": ("imagenet10:supervised", {"batch_size": 2048}),
    "cosine": ("imagenet10", {}),
    "high_data": ("imagenet10", {"method.supervised_weight": 0, "method.uda_weight": 0}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tpu", default="v5e-32")
    arguments, words = parser.parse_known_args()
    overrides = dict(word.removeprefix("--config.").split("=", 1) for word in words)
    mesh = mesh_of(Slice.parse(arguments.tpu))
    views = lower_views(load_settings("imagenet10", overrides), mesh).compile()
    print(json.dumps({"arm": "augmentation", **measure(views)}), flush=True)
    for arm, (preset, changes) in _ARMS.items():
        lowered = lower_step(load_settings(preset, changes | overrides), mesh)
        parameters = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(lowered.args_info[0][0].student.params))
        text = (compiled := lowered.compile()).as_text()
        traffic = {
            "gradients_reduced": round(sum(result_sizes(text, "all-reduce")) / parameters, 2),
            "largest_gather_or_scatter": max(result_sizes(text, "gather|scatter"), default=0),
        }
        print(json.dumps({"arm": arm, **measure(compiled), **traffic}), flush=True)


def lower_views(settings: Settings, mesh: Mesh) -> jax.stages.Lowered:
    size = settings.data.image_size
    images = jax.ShapeDtypeStruct((settings.batch_size, size, size, 3), jnp.uint8)
    numbers = jax.ShapeDtypeStruct((settings.batch_size,), jnp.int32)
    views = jax.jit(
        lambda raw, key: make_views(raw, settings.method.views, settings.augment, key),
        in_shardings=(split_on(mesh), replicated(mesh)),
    )
    return views.lower(RawBatch(images, numbers, images, numbers), jax.ShapeDtypeStruct((2,), jnp.uint32))


def result_sizes(text: str, operations: str) -> list[int]:
    """The number of elements in each array that one of these operations gives."""
    results = " ".join(re.findall(rf" = (.*?) (?:{operations})\(", text))
    return [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", results)]


if __name__ == "__main__":
    main()
