"""What a step of each arm of the fast recipe costs, so that the arms can be given the same time.

    python benchmarks/fast_step_times.py [--turns 8]

A shared machine's speed drifts by more than the arms differ, so they take turns.
"""

import argparse
import statistics

from coaching_jax.configs import cifar10_fast
from coaching_jax.experiment import preparing
from coaching_jax.experiment.assembly import Assembly
from coaching_jax.experiment.benchmark.made_up import made_up_source
from coaching_jax.experiment.benchmark.timing import time_steps
from coaching_jax.experiment.configuration import load_settings
from coaching_jax.support import process
from coaching_jax.training.mesh import make_mesh

_SECONDS_A_TURN = 2.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=8)
    arguments = parser.parse_args()
    process.keep_freed_memory()  # as the command line does
    preparing.prepare_process()
    steppers = {}
    states = {}
    for arm in cifar10_fast.METHODS:
        settings = load_settings(f"cifar10_fast:{arm}")
        source = made_up_source(settings.data)
        assembly = Assembly(settings, source.summary, make_mesh())
        steppers[arm] = assembly.stepper(source)
        states[arm] = assembly.start(source, {})

    seconds: dict[str, list[float]] = {arm: [] for arm in steppers}
    for _ in range(arguments.turns):
        for arm, stepper in steppers.items():
            cost, states[arm] = time_steps(stepper, stepper.settings.method, states[arm], _SECONDS_A_TURN)
            seconds[arm].append(cost.seconds)
    print("| Arm | Milliseconds a step: median | Least | Most |\n|---|---|---|---|")
    for arm, turns in seconds.items():
        figures = (statistics.median(turns), min(turns), max(turns))
        print(f"| {arm} |", " | ".join(f"{1000 * figure:.0f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
