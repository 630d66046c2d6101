"""Times each stage of a run, and adds up the whole."""

import dataclasses
import logging
import math
import sys
import time
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from coaching_jax.data.evaluation_set import LABELED_TO_EVALUATE
from coaching_jax.data.source import Source
from coaching_jax.experiment import preparing
from coaching_jax.experiment.benchmark import timing
from coaching_jax.experiment.benchmark.agreement import compare_with_cpu
from coaching_jax.experiment.benchmark.made_up import made_up_source
from coaching_jax.methods.interface import Curating, State
from coaching_jax.support.json_files import write_json
from coaching_jax.support.paths import absolute, output_exists
from coaching_jax.training.mesh import check_divides, compute_dtype, make_mesh
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Totals:
    """Sums over a whole run."""

    step_seconds: float = 0
    input_seconds: float = 0
    augmentation_seconds: float = 0
    compile_seconds: float = 0
    other_seconds: float = 0  # starting and evaluating
    flops: float = 0

    @property
    def seconds(self) -> float:
        return self.step_seconds + self.compile_seconds + self.other_seconds


def benchmark(settings: Settings, output: str | None = None) -> dict[str, Any]:
    """Returns the figures that docs/performance.md describes, and stores them in `output`, which must be new."""
    target = None if output is None else epath.Path(absolute(output))
    if target and target.exists():
        raise output_exists(target)
    preparing.prepare_process()
    mesh = make_mesh()
    check_divides(settings.batch_sizes, mesh.size)
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)

    is_real = bool(settings.data.path) or settings.data.name == "digits"
    started = time.perf_counter()
    source = preparing.open_data(settings) if is_real else made_up_source(settings.data)
    run_seconds = time.perf_counter() - started
    totals = _time_run(settings, source, mesh)
    run_seconds += totals.seconds
    if settings.method.teacher == "pretrained" and settings.teacher.init == "none":
        run_seconds += _time_run(settings.of_teacher_alone(), source, mesh).seconds

    device = mesh.local_devices[0]
    report = {
        "device": device.device_kind,
        "devices": mesh.size,
        "dtype": compute_dtype(settings.dtype, mesh),
        "made_up_images": not is_real,
        "compile_seconds": totals.compile_seconds,
        "steps_per_second": settings.steps / totals.step_seconds,
        "images_per_second": settings.steps * sum(settings.batch_sizes.values()) / totals.step_seconds,
        "flops_per_second": totals.flops / totals.step_seconds,
        "peak_memory_bytes": _peak_memory(device),
        "augmentation_share": min(1.0, totals.augmentation_seconds / totals.step_seconds),
        "input_share": totals.input_seconds / totals.step_seconds,
        "steps": settings.steps,
        "run_seconds": run_seconds,
    }
    logger.info("%.3g steps a second, and %.1f minutes for the run.", report["steps_per_second"], run_seconds / 60)
    _store(report, target, is_new=True)  # now, since a check that fails or is stopped must not cost the timings
    if _is_accelerator(device):
        report |= _check(settings, device)
        _store(report, target, is_new=False)
    return report


def _store(report: dict[str, Any], target: epath.Path | None, is_new: bool) -> None:
    if target and jax.process_index() == 0:
        write_json(target, report, is_new)


def _is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def _time_run(settings: Settings, source: Source, mesh: Mesh) -> _Totals:
    builder = StateBuilder(settings, source.summary, mesh)
    started = time.perf_counter()
    weights = builder.first_weights(source.sample(), {})  # a warm start's weights would be no faster
    state = jax.block_until_ready(builder.first_state(weights))
    totals = _Totals(other_seconds=time.perf_counter() - started)
    method_steps = len(settings.method_steps)
    for stage, steps in ((settings.of_first_stage(), settings.steps - method_steps), (settings, method_steps)):
        if not steps:
            continue
        logger.info("Timing %s.", "steps on the labels" if stage.method_name == "supervised" else stage.method_name)
        cost, state = timing.time_steps(stage, source, mesh, state, timing.SECONDS)
        augmentation, state = timing.time_augmentation(stage, source, mesh, state)
        totals.step_seconds += steps * cost.seconds
        totals.input_seconds += steps * cost.input_seconds
        totals.augmentation_seconds += steps * augmentation
        totals.compile_seconds += cost.compile_seconds
        totals.flops += steps * cost.flops
    totals.other_seconds += _evaluation_seconds(builder, state)
    return totals


def _evaluation_seconds(builder: StateBuilder, state: State) -> float:
    settings = builder.settings
    data = builder.data
    each_time = data.validation + min(data.labeled, LABELED_TO_EVALUATE)
    images = dict.fromkeys(settings.networks, each_time * math.ceil(settings.steps / settings.eval_every))
    images["student"] += data.validation + data.test
    if isinstance(settings.method, Curating):
        images["teacher"] += data.labeled + data.unlabeled
    framing = settings.data.evaluation_framing(data.channels)
    return sum(
        count * timing.time_evaluation(getattr(state, role), framing, builder.mesh) for role, count in images.items()
    )


def _check(settings: Settings, device: Any) -> dict[str, Any]:
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        logger.warning("JAX_PLATFORMS=%s leaves out the CPU, so no steps were checked against it.", platforms)
        return {}
    logger.info("Checking float32 steps against the CPU's.")
    check = compare_with_cpu(settings, device)
    if not check["agrees"]:
        logger.warning("The device's steps differ from the CPU's by %.0f%%.", 100 * check["difference"])
    return {"float32_check": check}


def _peak_memory(device: Any) -> int:
    """The peak in bytes of one accelerator, or on a CPU of this process."""
    statistics = device.memory_stats()
    if statistics:
        return statistics["peak_bytes_in_use"]
    import resource  # Windows lacks it

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
