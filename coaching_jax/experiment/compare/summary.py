"""comparison.json and its table: means, paired differences and cost."""

import statistics
from collections.abc import Callable
from typing import Any

from etils import epath

from coaching_jax.experiment.compare.arms import Arm
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import read_stored

FILE = "comparison.json"
FORMAT_VERSION = 1
Run = dict[str, Any]  # one arm on one seed
Estimate = dict[str, Any]  # a mean over seeds, with its standard error


def read(directory: epath.Path) -> dict[str, Any] | None:
    file = directory / FILE
    if not file.exists():
        return None
    comparison = read_stored(file, FORMAT_VERSION)
    if "arms" not in comparison:
        raise UserError(f"{file} was not written by `coaching compare`.")
    return comparison


def summarise(arms: list[Arm], runs: dict[str, list[Run]]) -> dict[str, Any]:
    finished = [run for arm_runs in runs.values() for run in arm_runs if not run["diverged"]]
    scored_on = "test" if all("test" in run for run in finished) else "validation"

    def gain(name: str, other: str) -> Estimate | None:
        return None if other in ("", name) else paired_gain(runs[name], runs[other], scored_on)

    def mean(arm: Arm, measure: str) -> Estimate | None:
        return estimate([run[measure] for run in runs[arm.name] if measure in run])

    def row(arm: Arm) -> dict[str, Any]:
        return {
            "name": arm.name,
            "control": arm.control or None,
            **{measure: mean(arm, measure) for measure in ("validation", "test", "seconds")},
            "minus_first": gain(arm.name, arms[0].name),
            "minus_control": gain(arm.name, arm.control),
            "runs": runs[arm.name],
        }

    return {"format_version": FORMAT_VERSION, "scored_on": scored_on, "arms": [row(arm) for arm in arms]}


def paired_gain(runs: list[Run], others: list[Run], measure: str) -> Estimate | None:
    """Estimates `runs` minus `others`, over the seeds on which both have the measure."""
    baseline = {run["seed"]: run[measure] for run in others if measure in run}
    paired = [run for run in runs if measure in run and run["seed"] in baseline]
    return estimate([run[measure] - baseline[run["seed"]] for run in paired])


def estimate(values: list[float]) -> Estimate | None:
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return {"mean": statistics.mean(values), "standard_error": error, "seeds": len(values)} if values else None


def in_points(estimated: Estimate | None, sign: str = "") -> str:
    """Formats an estimate in percentage points."""
    if estimated is None:
        return "-"
    error = estimated["standard_error"]
    return f"{100 * estimated['mean']:{sign}.2f}" + ("" if error is None else f" ± {100 * error:.2f}")


def seed_counts(arm: dict[str, Any]) -> tuple[int, int, int]:
    """Returns how many seeds are in the arm's means, how many of those collapsed, and how many others diverged."""
    diverged = sum(run["diverged"] for run in arm["runs"])
    return len(arm["runs"]) - diverged, sum(run.get("collapsed", False) for run in arm["runs"]), diverged


def seed_directories(arm: dict[str, Any]) -> list[str]:
    """Returns the runs whose curves can be averaged: not one that diverged, or that stopped in an earlier phase."""
    last_phase = "/finetune" if arm["name"].endswith("+finetune") else "/seed_{seed}"
    runs = [run for run in arm["runs"] if not run["diverged"] and run["directory"].endswith(last_phase.format(**run))]
    return [run["directory"] for run in runs or arm["runs"][:1]]


def pairing(comparison: dict[str, Any]) -> str:
    return f"Differences are on {comparison['scored_on']}, paired by seed."


def cells(comparison: dict[str, Any], formatted: Callable[[Estimate | None, str], str]) -> list[list[str]]:
    """Returns the table's header and its rows. `formatted` takes an estimate and a sign, as `in_points` does."""
    rows = [["arm", "seeds", "validation", "test", "minus the first", "minus its control", "seconds"]]
    for arm in comparison["arms"]:
        counted, collapsed, diverged = seed_counts(arm)
        seeds = str(counted)
        seeds += f" ({collapsed} collapsed)" if collapsed else ""
        seeds += f" (+{diverged} diverged)" if diverged else ""
        scores = [formatted(arm[split], "") for split in ("validation", "test")]
        gains = [formatted(arm[other], "+") for other in ("minus_first", "minus_control")]
        rows.append([arm["name"], seeds, *scores, *gains, f"{arm['seconds']['mean']:.0f}" if arm["seconds"] else "-"])
    return rows


def table(comparison: dict[str, Any]) -> str:
    rows = cells(comparison, in_points)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    note = f"Top-1 in percent, ± a standard error. {pairing(comparison)}"
    return "\n".join([*lines, "", note])
