"""Draws docs/collapse.png from two of the runs of benchmarks/accuracy/imagenet_presets.sh.

    python -m benchmarks.accuracy.collapse_figure HEALTHY_RUN COLLAPSED_RUN docs/collapse.png

The healthy run is from the part `seeds`, and the collapsed one from the part `literal`.
"""

from matplotlib.figure import Figure

from benchmarks.support.arguments import make_parser
from coaching_jax.training.log_files import largest_class_share, read_rows
from coaching_jax.training.run_directory import RunDirectory

_CHARTS = {
    "Teacher's accuracy on the labels": "teacher_labeled_top1",
    "Accuracy of the pseudo labels": "pseudo_label_top1",
    "Largest class's share of them": "largest_class_share",
    "UDA's weight in force": "consistency_weight",
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("healthy")
    parser.add_argument("collapsed")
    parser.add_argument("output")
    arguments = parser.parse_args()
    runs = [(arguments.healthy, "healthy", "#0072b2"), (arguments.collapsed, "collapsed, and stopped", "#d55e00")]

    figure = Figure((11, 2.6), layout="constrained")
    charts = figure.subplots(1, len(_CHARTS))
    for run, label, colour in runs:
        logged = read_rows(RunDirectory.at(run).metrics)
        rows = [row | {"largest_class_share": largest_class_share(row)} for row in logged]
        for axes, metric in zip(charts, _CHARTS.values(), strict=True):
            steps, values = zip(*((row["step"], row[metric]) for row in rows if metric in row), strict=True)
            axes.plot(steps, values, color=colour, label=label)
    for axes, title in zip(charts, _CHARTS, strict=True):
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="step", ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
    charts[-1].legend(frameon=False, loc="center right")
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
