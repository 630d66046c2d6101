"""Our arms of step.py: each method's bare step, and the whole loop."""

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.support.timing import Arm
from coaching_jax.core.batch import Batch
from coaching_jax.data.collection import numbered
from coaching_jax.data.source import Source, Summary
from coaching_jax.experiment import preparing
from coaching_jax.experiment.configuration import load_settings, override
from coaching_jax.methods.interface import State
from coaching_jax.support import compiler
from coaching_jax.training import loop
from coaching_jax.training.log_files import read_rows
from coaching_jax.training.mesh import make_mesh, replicated, split_on
from coaching_jax.training.run_directory import RunDirectory
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder

_METHODS: dict[str, dict[str, Any]] = {
    "supervised": {"name": "supervised"},
    "uda": {"name": "uda"},
    **{feedback: {"feedback": feedback} for feedback in ("cosine", "dot", "taylor", "discrete", "exact")},
    "high_data": {"supervised_weight": 0, "uda_weight": 0},
}
NAMES = [*_METHODS, "loop"]


def settings_for(preset: str, batch_size: int | None, data: str, overrides: dict[str, str]) -> Settings:
    on_cpu = jax.default_backend() == "cpu"
    per_device = {"cifar10": 64 if on_cpu else 128, "imagenet10": 4 if on_cpu else 32}[preset]
    changes = {"batch_size": batch_size or per_device * jax.device_count(), "data.path": data}
    if preset == "cifar10":  # the loop's length, and a split that class folders allow too
        changes |= {"steps": 3 if on_cpu else 500, "data.num_classes": 10, "data.split": "stratified"}
    return load_settings(preset, changes | {"data.test": "none"} | overrides)


def prepare(name: str, settings: Settings) -> Callable[[], Arm]:
    """Traces the arm, and returns a function that compiles it. Several of those functions can run at once."""
    if name == "loop":
        return functools.partial(_loop, settings, open_images(settings))
    return _bare_step(override({**settings.to_dict(), "method": _METHODS[name]}, {}))


@functools.cache
def open_images(settings: Settings) -> Source:
    source = preparing.open_data(settings)
    source.evaluation_sets = {}
    return source


def _bare_step(settings: Settings) -> Callable[[], Arm]:
    mesh = make_mesh()
    size = settings.batch_size
    classes = settings.data.num_classes
    random = np.random.default_rng(0)
    summary = Summary(list(numbered(classes)), channels=3, labeled=size, unlabeled=0)
    builder = StateBuilder(settings, summary, mesh)
    shapes = jax.eval_shape(builder.random_weights)
    state = builder.first_state(jax.tree.map_with_path(functools.partial(_made_up_weight, random), shapes))
    image = (size, settings.data.image_size, settings.data.image_size, 3)
    views = {view: random.random(image, np.float32) for view in settings.method.views}
    batch = jax.device_put(Batch(views, random.integers(classes, size=size, dtype=np.int32)), split_on(mesh))

    def step(state: State, batch: Batch) -> tuple[State, Any]:
        state, metrics = settings.method.step(state, batch, jax.random.fold_in(jax.random.key(0), state.step))
        return state.replace(step=state.step + 1), metrics

    started = time.perf_counter()
    options = compiler.options(jax.default_backend())
    jitted = jax.jit(step, out_shardings=replicated(mesh), donate_argnums=0, compiler_options=options)
    lowered = jitted.lower(state, batch)
    tracing = time.perf_counter() - started

    def finish() -> Arm:
        started = time.perf_counter()
        compiled = lowered.compile()
        memory = compiled.memory_analysis()
        facts = {
            "batch": size,
            "compile_s": tracing + time.perf_counter() - started,
            "gflops": compiled.cost_analysis()["flops"] / 1e9,
            "memory_mib": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20,
        }

        def seconds_per_step(steps: int) -> float:
            nonlocal state
            started = time.perf_counter()
            for _ in range(steps):
                state, _ = compiled(state, batch)
            jax.block_until_ready(state)
            return (time.perf_counter() - started) / steps

        seconds_per_step(2)
        return Arm(seconds_per_step, facts)

    return finish


def _made_up_weight(random: np.random.Generator, path: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
    """Returns weights of the usual size without compiling an initialiser. Zeros would run faster than real values."""
    name = path[-1].key
    if name.endswith("kernel"):
        return random.standard_normal(shape.shape, np.float32) * np.float32(np.prod(shape.shape[:-1]) ** -0.5)
    starts_at_one = name.endswith(("scale", "var", "pixel_std"))
    return np.full(shape.shape, starts_at_one, shape.dtype)


def _loop(settings: Settings, source: Source) -> Arm:
    builder = StateBuilder(settings, source.summary, make_mesh())
    first_state = builder.first_state(builder.first_weights(source.sample(), {}))

    def seconds_per_step(_: int) -> float:
        """Takes a whole run, and reads its speed from its log. That leaves out the checkpoint at its end."""
        state = jax.block_until_ready(jax.tree.map(jnp.copy, first_state))  # the loop consumes its state
        with tempfile.TemporaryDirectory() as directory:
            run = RunDirectory.at(directory)
            loop.train(builder, source, run, state)
            rows = read_rows(run.metrics)
        lengths = np.diff([row["step"] for row in rows], prepend=0)
        return float(np.sum(lengths / [row["steps_per_second"] for row in rows])) / settings.steps

    return Arm(seconds_per_step, {"batch": settings.batch_size, "compile_s": seconds_per_step(1) * settings.steps})
