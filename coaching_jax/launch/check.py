"""Compiles the real step for a TPU slice with the real TPU compiler, on a machine that has no TPU."""

import collections
import importlib.util
import logging
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh

from coaching_jax.data.collection import numbered
from coaching_jax.data.source import Summary
from coaching_jax.data.streamed import StreamedSource
from coaching_jax.launch.slices import Slice
from coaching_jax.support import compiler
from coaching_jax.support.errors import UserError
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.step import Recipe, make_step

logger = logging.getLogger(__name__)

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_GIB = 2**30


def check(settings: Settings, tpu: Slice) -> dict[str, Any]:
    """Memory, work and traffic for each chip. No data is opened: there are `data.num_classes` classes, in colour."""
    mesh = mesh_of(tpu)
    logger.info("Compiling for %s. A ResNet-50 can take half an hour on few cores.", tpu)
    report: dict[str, Any] = {"tpu": str(tpu), "chips": tpu.chips, "capacity_gib": tpu.generation.gib_per_chip}
    try:
        compiled: Any = lower_step(settings, mesh).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"([\d.]+)G(?:iB)?\)? (?:of|exceeds)", str(error))
        needed = float(used[1]) if used else None
        return report | {"fits": False, "memory_gib": needed, "advice": _advice(settings, tpu, needed)}
    report |= measure(compiled)
    report["fits"] = report["memory_gib"] <= tpu.generation.gib_per_chip
    return report if report["fits"] else report | {"advice": _advice(settings, tpu, report["memory_gib"])}


def measure(compiled: Any) -> dict[str, Any]:
    memory = compiled.memory_analysis()
    text = compiled.as_text()
    needed = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    needed += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    counts = collections.Counter(re.findall(rf" ({'|'.join(_COLLECTIVES)})(?:-start)?\(", text))
    # The compiler's guess for each operation, summed. It leaves out the traffic between chips.
    cycles = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text)))
    return {
        "memory_gib": round(needed / _GIB, 2),
        "gflops": round(compiled.cost_analysis()["flops"] / 1e9, 1),
        "gigabytes_accessed": round(compiled.cost_analysis()["bytes accessed"] / 1e9, 1),
        "estimated_megacycles": round(cycles / 1e6, 1),
        "collectives": {name: counts[name] for name in _COLLECTIVES},
    }


def lower_step(settings: Settings, mesh: Mesh) -> jax.stages.Lowered:
    """Lowers the step that `train` runs on streamed images."""
    classes = list(numbered(settings.data.num_classes))
    data = Summary(classes, channels=3, labeled=settings.batch_size, unlabeled=0)

    def rows(count: int, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((settings.steps_per_call, count, *shape), jnp.uint8 if shape else jnp.int32)

    image = (settings.data.image_size, settings.data.image_size, 3)
    fed = {"labeled": rows(settings.batch_size, *image), "labels": rows(settings.batch_size)}
    count = settings.unlabeled_per_step
    if count:
        fed |= {"unlabeled": rows(count, *image), "unlabeled_index": rows(count)}
    state = StateBuilder(settings, data, mesh).state_shapes()
    recipe = jax.eval_shape(Recipe(settings.method, settings.augment).as_arrays)
    step = make_step(settings, state, StreamedSource.assemble, mesh)
    key = jax.ShapeDtypeStruct((2,), jnp.uint32)
    steps = jax.ShapeDtypeStruct((), jnp.int32)
    return step.trace(state, recipe, key, None, fed, steps).lower()


def mesh_of(tpu: Slice) -> Mesh:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("The check needs the TPU compiler, on Linux x86-64. In the checkout: pip install '.[tpu]'")
    # This machine is no TPU host: it must neither look for chips nor ask the cloud about them.
    jax.config.update("jax_platforms", "cpu")
    os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "TPU_STDERR_LOG_LEVEL": "3"}
    os.environ |= {"TPU_ACCELERATOR_TYPE": tpu.accelerator_type, "TPU_WORKER_HOSTNAMES": "localhost"}
    compiler.enlarge_tpu_stack()
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    # On v4 and v5p, a chip's two cores work as one device.
    config = {"chip_config_name": "megacore"} if tpu.generation.units_per_chip == 2 else {}
    return make_mesh(topologies.get_topology_desc(f"{tpu.kind}:{tpu.topology}", "tpu", **bounds, **config).devices)


def _advice(settings: Settings, tpu: Slice, needed: float | None) -> str:
    """Nearly all the memory is activations, which shrink with each chip's share of the batch."""
    capacity = tpu.generation.gib_per_chip
    fitting = [larger for larger in tpu.larger() if (needed or capacity) * tpu.chips / larger.chips <= capacity]
    options = [f"--tpu={fitting[0]}"] if fitting else []
    options += [] if settings.remat else ["--config.remat=true, which trades a third more work for most of the memory"]
    if settings.sharding == "replicated":
        options.append("--config.sharding=fsdp, if it is the weights that are large")
    return f"Check again with {', or '.join([*options, 'a smaller batch'])}."
