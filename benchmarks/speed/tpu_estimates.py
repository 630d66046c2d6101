"""Prints the TPU compiler's estimates for each chip, for the ResNet-50 steps at batch 2048. It needs no TPU.

    python -m benchmarks.speed.tpu_estimates [--tpu=v5e-32] [--config.KEY=VALUE ...]

Each arm is the whole step that `train` runs, from uint8 images. `augmentation` is the views of the `cosine` arm alone.
`gradients_reduced` is the count of numbers that are summed across chips, divided by the student's parameters.
It needs libtpu: pip install '.[tpu]'
"""

import json
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from benchmarks.support.arguments import make_parser, parse_with_overrides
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
    parser = make_parser(__doc__)
    parser.add_argument("--tpu", default="v5e-32")
    arguments, overrides = parse_with_overrides(parser)
    mesh = mesh_of(Slice.parse(arguments.tpu))
    views = lower_views(load_settings("imagenet10", overrides), mesh).compile()
    print(json.dumps({"arm": "augmentation", **measure(views)}), flush=True)
    for arm, (preset, changes) in _ARMS.items():
        lowered = lower_step(load_settings(preset, changes | overrides), mesh)
        state = lowered.args_info[0][0]
        parameters = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(state.student.params))
        compiled = lowered.compile()
        text = compiled.as_text()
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
    """Returns the size of each result of these operations, in the text of a compiled program."""
    results = " ".join(re.findall(rf" = (.*?) (?:{operations})\(", text))
    return [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", results)]


if __name__ == "__main__":
    main()
