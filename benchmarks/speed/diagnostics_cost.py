"""What the log's metrics and the watch's checks cost a run of `cifar10_fast`, and whether they change a weight.

    python -m benchmarks.speed.diagnostics_cost [--steps 1600]

The step runs with and without its diagnostics. A shared machine's speed drifts, so they take turns.
"""

import argparse
import dataclasses
import re
import statistics
import time

import jax
import numpy as np
from coaching_jax.experiment.assembly import Assembly

from coaching_jax.core.batch import Batch, View
from coaching_jax.core.learner import Metrics
from coaching_jax.data.evaluation_set import LABELED_TO_EVALUATE
from coaching_jax.experiment import preparing
from coaching_jax.experiment.benchmark.made_up import made_up_source
from coaching_jax.experiment.benchmark.timing import time_evaluation
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.methods.interface import Method, State
from coaching_jax.support import process
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.window import Window

_DIAGNOSTICS = re.compile(r"_lr$|_gradient_norm$|mask_rate|pseudo_label|_supervised_loss$|_feedback_loss$")


@dataclasses.dataclass(frozen=True)
class Reporting(Method):
    """Both arms take this wrapper, since it makes the method's weights constants, which round differently."""

    method: Method
    diagnostics: bool  # without them, the compiler drops whatever only they needed

    @property
    def views(self) -> tuple[View, ...]:
        return self.method.views

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        state, metrics = self.method.step(state, batch, key)
        return state, {
            name: value for name, value in metrics.items() if self.diagnostics or not _DIAGNOSTICS.search(name)
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1600)
    arguments = parser.parse_args()
    process.keep_freed_memory()  # as the command line does
    preparing.prepare_process()
    settings = load_settings("cifar10_fast")
    source = made_up_source(settings.data)
    assembly = Assembly(settings, source.summary, make_mesh())
    stepper = assembly.stepper(source)
    states = {arm: assembly.start(source, {}) for arm in ("with", "without")}
    windows = {arm: Window(0, source.labels) for arm in states}

    seconds: dict[str, list[float]] = {arm: [] for arm in states}
    with stepper.calls(settings.stages.start) as calls:
        for step, call in zip(range(arguments.steps), calls, strict=False):
            of_arm = {arm: dataclasses.replace(call, method=Reporting(call.method, arm == "with")) for arm in states}
            for arm in sorted(states, reverse=step % 2):
                started = time.perf_counter()
                states[arm], measured = jax.block_until_ready(stepper.take(states[arm], of_arm[arm]))
                windows[arm].add(measured)
                seconds[arm].append(time.perf_counter() - started)

    compiled = 2 * len(settings.method.cycle())  # the first cycle compiles, and the second faults its memory in
    extra = np.subtract(seconds["with"], seconds["without"])[compiled:]
    step_seconds = statistics.fmean(seconds["without"][compiled:])
    error = statistics.stdev(extra) / len(extra) ** 0.5
    print(f"A step takes {1000 * step_seconds:.1f} ms.")
    print(f"Its metrics add {extra.mean() / step_seconds:.2%} ± {error / step_seconds:.2%}.")

    framing = settings.data.evaluation_framing(source.summary.channels)
    an_image = sum(time_evaluation(learner, framing, stepper.mesh) for learner in states["with"].learners.values())
    checks = settings.steps // settings.check_every - settings.steps // settings.eval_every
    print(f"The checks add {checks * LABELED_TO_EVALUATE * an_image / (settings.steps * step_seconds):.2%}.")
    leaves = zip(*(jax.tree.leaves(jax.device_get(state)) for state in states.values()), strict=True)
    print("The same bits:", all(one.tobytes() == other.tobytes() for one, other in leaves))


if __name__ == "__main__":
    main()
