"""The report's figures: the training curves, and the bars that compare runs (the paper's Figure 3)."""

import base64
import collections
import io
import re
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from coaching_jax.experiment.compare.summary import in_points, paired_gain
from coaching_jax.training.log_files import Row, largest_class_share

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")  # after Okabe and Ito
_MAX_POINTS = 500
# The student's metric, drawn solid, and the teacher's, drawn dashed.
_CHARTS = {
    "Validation accuracy": ("validation_top1", "teacher_validation_top1"),
    "Training accuracy": ("student_accuracy", "teacher_accuracy"),  # the paper's Figure 4
    "Accuracy of the pseudo labels": ("pseudo_label_top1", ""),
    "Largest class's share of the pseudo labels": ("largest_class_share", ""),
    "Mask rate": ("mask_rate", ""),
    "Training loss": ("student_loss", "teacher_loss"),
    "Student's loss on the labels": ("student_labeled_loss", ""),
    "Entropy of the pseudo labels": ("", "teacher_entropy"),
    "Feedback h": ("h", ""),
    "Consistency weight in force": ("consistency_weight", ""),
    "Learning rate": ("student_lr", "teacher_lr"),
    "Gradient norm": ("student_gradient_norm", "teacher_gradient_norm"),
}
_IN_PERCENT = re.compile("accuracy|share|mask rate", re.IGNORECASE)
_LOSS_TERM = re.compile(r"(?:student|teacher)_(?!labeled_loss|validation_loss)(\w+)_loss")


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def curves(runs: Sequence[list[Row]]) -> dict[str, str]:
    """Returns each chart by its title, as SVG in base64. The page has the legend, so no user's text goes into them.

    An arm of a comparison is one entry of `runs`, with the rows of all its seeds.
    """
    runs = [[_with_largest_share(row) for row in rows] for rows in runs]
    charts = {}
    for title, metrics in (_CHARTS | _loss_term_charts(runs)).items():
        lines = []
        for number, rows in enumerate(runs):
            for metric, style in zip(metrics, ("-", "--"), strict=True):
                points = mean_over_seeds(rows, metric)
                if points:
                    lines.append((points, style, colour(number)))
        if lines:
            charts[title] = _draw(lines, in_percent=title in _CHARTS and bool(_IN_PERCENT.search(title)))
    return charts


def mean_over_seeds(rows: list[Row], metric: str) -> list[tuple[int, float, float]]:
    """Returns each step, with the metric's mean and standard deviation over the seeds that logged it there."""
    by_step = collections.defaultdict(list)
    for row in rows:
        if metric in row:
            by_step[row["step"]].append(row[metric])
    return [
        (step, statistics.fmean(values), float(np.std(values, ddof=1)) if len(values) > 1 else 0.0)
        for step, values in sorted(by_step.items())
    ]


def _draw(lines: list[tuple[list[Any], str, str]], in_percent: bool) -> str:
    figure = Figure((3.7, 2.3), layout="constrained")
    axes = figure.subplots()
    for points, style, color in lines:
        bins = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
        steps, values, deviations = np.transpose([part.mean(axis=0) for part in bins])
        axes.plot(steps, values, style, color=color, marker="." if len(steps) < 4 else "")
        if deviations.any():
            axes.fill_between(steps, values - deviations, values + deviations, color=color, alpha=0.15, linewidth=0)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    if in_percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _with_largest_share(row: Row) -> Row:
    return row | {"largest_class_share": largest_class_share(row)} if "class_shares" in row else row


def _loss_term_charts(runs: Sequence[list[Row]]) -> dict[str, tuple[str, str]]:
    """Returns a chart for each term of a loss that some run has logged."""
    names = {name for rows in runs for row in rows for name in row}
    terms = sorted({match[1] for match in map(_LOSS_TERM.fullmatch, names) if match})
    return {f"Loss term: {term.replace('_', ' ')}": (f"student_{term}_loss", f"teacher_{term}_loss") for term in terms}


def comparison_bars(comparison: dict[str, Any]) -> dict[str, Any]:
    split = comparison["scored_on"]
    scored = [arm for arm in comparison["arms"] if arm[split]]
    return {"split": split, "is_paired": True, "bars": _bars(scored, split)}


def run_bars(results: Sequence[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """Returns one figure if there are several runs that all have a score on the same split, and otherwise none."""
    for split in ("test", "validation"):
        if len(results) > 1 and all(split in result for _, result in results):
            arms = [_as_arm(name, result[split]["top1"], split) for name, result in results]
            return [{"split": split, "is_paired": False, "bars": _bars(arms, split)}]
    return []


def _as_arm(name: str, top1: float, split: str) -> dict[str, Any]:
    score = {"mean": top1, "standard_error": None}
    return {"name": name, split: score, "minus_control": None, "runs": [{"seed": 0, split: top1}]}


def _bars(arms: list[dict[str, Any]], split: str) -> list[dict[str, Any]]:
    """Returns a bar for each arm, with its gain over the arm above it."""
    means = [arm[split]["mean"] for arm in arms]
    return [
        {
            "name": arm["name"],
            "score": in_points(arm[split]),
            "length": (mean - min(means)) / (max(means) - min(means) or 1),
            "gain": in_points(paired_gain(arm["runs"], above["runs"], split), "+"),
            "feedback": in_points(arm["minus_control"], "+"),
        }
        for arm, mean, above in zip(arms, means, [{"runs": []}, *arms], strict=False)
    ]
