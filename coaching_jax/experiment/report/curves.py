"""The runs' metrics over their steps, as SVG. No user's text goes into a chart: the page has the legend."""

import io
import re
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from coaching_jax.training.log_files import Row

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")  # after Okabe and Ito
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
_TERM = re.compile(r"(?:student|teacher)_(?!labeled_loss|validation_loss)(\w+)_loss")


def colour(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def charts(runs: Sequence[list[Row]]) -> dict[str, bytes]:
    runs = [[_with_largest_share(row) for row in rows] for rows in runs]
    drawn = {}
    for title, metrics in (_CHARTS | _charts_of_terms(runs)).items():
        figure = Figure((3.7, 2.3), layout="constrained")
        axes = figure.subplots()
        for number, rows in enumerate(runs):
            for metric, style in zip(metrics, ("-", "--"), strict=True):
                points = [(row["step"], row[metric]) for row in rows if metric in row]
                if points:
                    parts: list[np.ndarray] = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
                    means = [part.mean(axis=0) for part in parts]
                    axes.plot(*np.transpose(means), style, color=colour(number), marker="." if len(means) < 4 else "")
        if axes.lines:
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            if title in _CHARTS and _IN_PERCENT.search(title):
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
            drawn[title] = svg.getvalue()
    return drawn


def _with_largest_share(row: Row) -> Row:
    return row | {"largest_class_share": max(row["class_shares"])} if "class_shares" in row else row


def _charts_of_terms(runs: Sequence[list[Row]]) -> dict[str, tuple[str, str]]:
    """One for each term of a loss that some run has logged."""
    names = {name for rows in runs for row in rows for name in row}
    terms = sorted({match[1] for match in map(_TERM.fullmatch, names) if match})
    return {f"Loss term: {term.replace('_', ' ')}": (f"student_{term}_loss", f"teacher_{term}_loss") for term in terms}
