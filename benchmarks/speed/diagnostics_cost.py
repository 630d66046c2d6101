"""Measures what the log's diagnostics and the failure checks cost a run of `cifar10_fast`, on made-up images.

    python -m benchmarks.speed.diagnostics_cost [--steps 1600] [--config.KEY=VALUE ...]

The step runs with and without its diagnostics, in turns. The last line gives the largest difference between the states
in which the two runs end. It is 0, or a rounding error where the compiler fuses the two steps differently.
"""

import dataclasses
import re

import jax
import scipy.stats

from benchmarks.support.arguments import make_parser, parse_with_overrides
from benchmarks.support.paired_steps import WARMUP_CYCLES, TimedRun, time_in_turns
from coaching_jax.core.batch import Batch, View
from coaching_jax.core.learner import Metrics
from coaching_jax.data.evaluation_set import LABELED_TO_EVALUATE
from coaching_jax.experiment.benchmark.made_up import made_up_source
from coaching_jax.experiment.benchmark.timing import time_evaluation
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.methods.interface import Method, State
from coaching_jax.support import process
from coaching_jax.training.log_files import metric_name
from coaching_jax.training.mesh import make_mesh
from coaching_jax.training.settings import Settings
from coaching_jax.training.state import StateBuilder
from coaching_jax.training.watch import Watch

_DIAGNOSTICS = re.compile(r"_lr$|_gradient_norm$|mask_rate|pseudo_label|_supervised_loss$|_feedback_loss$")


@dataclasses.dataclass(frozen=True)
class Reporting(Method):
    """A method that reports its diagnostics or leaves them out. Without them, the compiler drops their computation.

    Both arms use this wrapper. It turns the method's traced hyperparameters into constants, which round differently.
    """

    method: Method
    diagnostics: bool

    @property
    def views(self) -> tuple[View, ...]:
        return self.method.views

    def cycle(self) -> tuple[Method, ...]:
        return tuple(Reporting(kind, self.diagnostics) for kind in self.method.cycle())

    def step(self, state: State, batch: Batch, key: jax.Array) -> tuple[State, Metrics]:
        state, metrics = self.method.step(state, batch, key)
        if not self.diagnostics:
            metrics = {name: value for name, value in metrics.items() if not _DIAGNOSTICS.search(name)}
        return state, metrics


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=1600, help="of each arm, with the warm-up")
    arguments, overrides = parse_with_overrides(parser)
    settings = load_settings("cifar10_fast", overrides)
    fewest = WARMUP_CYCLES * len(settings.method.cycle()) + 2
    if not fewest <= arguments.steps <= settings.steps:
        parser.error(f"--steps must be from {fewest} to {settings.steps}")
    process.keep_freed_memory()  # as the command line does
    prepare_process()

    source = made_up_source(settings.data)
    builder = StateBuilder(settings, source.summary, make_mesh())
    runs = {arm: TimedRun(builder, source, Reporting(settings.method, arm == "with")) for arm in ("with", "without")}
    seconds = time_in_turns(runs, arguments.steps, source.labels)
    step_seconds = seconds["without"].mean()
    shares = (seconds["with"] - seconds["without"]) / step_seconds
    error = scipy.stats.sem(shares)
    print(f"A step takes {1000 * step_seconds:.1f} ms.")
    print(f"Its diagnostics add {shares.mean():.2%} ± {error:.2%}.")

    framing = settings.data.evaluation_framing(source.summary.channels)
    learners = runs["with"].state.learners.values()
    image_seconds = sum(time_evaluation(learner, framing, builder.mesh) for learner in learners)
    checks = count_checks(settings, source.summary.classes)
    check_share = checks * LABELED_TO_EVALUATE * image_seconds / (settings.steps * step_seconds)
    print(f"The {checks} checks of a healthy run add {check_share:.2%}.")
    print(f"Together they add {shares.mean() + check_share:.2%} ± {error:.2%}.")

    with_them, without_them = (jax.tree.leaves(jax.device_get(run.state)) for run in runs.values())
    pairs = zip(with_them, without_them, strict=True)
    difference = max(abs(one - other).max() for one, other in pairs)
    print(f"The two states differ by at most {difference:.12f}.")


def count_checks(settings: Settings, classes: list[str]) -> int:
    """Returns how often the watch has a healthy run score its labeled images, apart from the run's evaluations."""
    watch = Watch(settings, classes, pool_shares=None)
    perfect_scores = {}
    for role in settings.networks:
        perfect_scores[metric_name(role, "labeled", "balanced_top1")] = 1.0
        perfect_scores[metric_name(role, "labeled", "loss")] = 0.0

    checks = 0
    for step in range(1, settings.steps + 1):
        row = {"step": step, "class_shares": [1 / len(classes)] * len(classes)}
        if settings.is_due(step, settings.eval_every):
            watch.observe(row | perfect_scores)
        elif step % settings.check_every == 0 and watch.splits_to_score(row):
            watch.observe(row | perfect_scores)
            checks += 1
    return checks


if __name__ == "__main__":
    main()
