"""Reads each run, and fills the page's template."""

import collections
import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from etils import epath

from coaching_jax.experiment import findings
from coaching_jax.experiment.compare import summary
from coaching_jax.experiment.preparing import prepare_process
from coaching_jax.experiment.report import figures
from coaching_jax.experiment.report.inspection import inspect
from coaching_jax.inference.scores import wilson_interval
from coaching_jax.support.errors import UserError
from coaching_jax.support.json_files import check_format, read_json
from coaching_jax.support.paths import absolute, write_new, write_whole
from coaching_jax.training.log_files import Row, read_rows
from coaching_jax.training.run_directory import FIT_RUN, RunDirectory

logger = logging.getLogger(__name__)

_MAX_CLASSES = 30  # with more, the page shows those with the lowest recall
_GENERATOR_TAG = b'<meta name="generator" content="coaching report">'


@dataclasses.dataclass(frozen=True)
class _Run:
    """What the template shows of one run."""

    name: str
    record: dict[str, Any]
    results: dict[str, Any]
    rows: list[Row]
    findings: dict[str, Any]
    missing: str  # why there are no findings

    @property
    def classes(self) -> list[dict[str, Any]]:
        """The classes to show, each with its recall and its row of the confusion matrix."""
        names = self.findings["classes"]
        confusion = {(label, predicted): count for label, predicted, count in self.findings["confusion"]}
        support = collections.Counter[int]()
        for (label, _), count in confusion.items():
            support[label] += count
        recall = {label: confusion.get((label, label), 0) / count for label, count in support.items()}
        worst_first = sorted(range(len(names)), key=lambda label: recall.get(label, math.inf))
        shown = sorted(worst_first[:_MAX_CLASSES])
        rows = []
        for label in shown:
            counts = [confusion.get((label, predicted), 0) for predicted in shown]
            row = {"name": names[label], "support": support[label], "counts": counts}
            if label in recall:
                verdict = self.results.get("verdict", {}).get("classes", {}).get(names[label], {})
                row["recall"] = recall[label]
                row["interval"] = verdict.get("interval") or wilson_interval(recall[label], support[label])
            rows.append(row)
        return rows

    @property
    def is_scored_by_teacher(self) -> bool:
        """Whether it is a distilled student that had no labels to be scored on."""
        verdict = self.results.get("verdict", {})
        return "agreement" in verdict and "top1" not in verdict

    def interval(self, split: str) -> list[float]:
        """Returns the 95% interval of the top-1 on `split`. A fit's own interval allows for cross-validation."""
        score = self.results[split]
        return self.results.get("verdict", {}).get("interval") or wilson_interval(score["top1"], score["examples"])


def write_report(names: Sequence[str], output: str) -> str:
    target = epath.Path(absolute(output))
    _holds_report(target)  # so that a mistake is refused at once
    prepare_process()
    runs = [_read(*found) for given in names for found in _runs_in(given)]
    comparisons = [summary.read(RunDirectory.at(name).path) for name in names]
    bars = [figures.comparison_bars(comparison) for comparison in comparisons if comparison]
    if not bars:
        bars = figures.run_bars([(run.name, run.results) for run in runs])
    charts = figures.curves([run.rows for run in runs])

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"format": format, "file_name": lambda name: Path(name).name}
    page = environment.get_template("page.html").render(runs=runs, charts=charts, gains=bars, colour=figures.colour)
    target.parent.mkdir(parents=True, exist_ok=True)
    write = write_whole if _holds_report(target) else write_new
    write(target, page.encode(errors="backslashreplace"))
    return str(target)


def _holds_report(target: epath.Path) -> bool:
    """Returns whether an earlier report is there, and refuses any other file."""
    if not target.exists():
        return False
    if _GENERATOR_TAG not in target.read_bytes()[:1000]:
        raise UserError(f"{target} exists and is no report. Choose another --output.")
    return True


def _runs_in(name: str) -> list[tuple[str, *tuple[RunDirectory, ...]]]:
    """Returns the run itself, or the runs in a directory of several. A comparison's arm comes with all its seeds."""
    run = RunDirectory.at(name)
    comparison = summary.read(run.path)
    if comparison:
        arms = map(summary.seed_directories, comparison["arms"])
        return [(seeds[0], *(RunDirectory(run.path / seed) for seed in seeds)) for seeds in arms]
    if run.config.exists() or not run.path.is_dir():
        return [(name, run)]
    folders = sorted(run.path.iterdir(), key=lambda path: (len(path.name), path.name))  # round_9 before round_10
    inside = [RunDirectory(folder) for folder in folders if RunDirectory(folder).config.exists()]
    return [(f"{name.rstrip('/')}/{one.path.name}", one) for one in inside] or [(name, run)]


def _read(name: str, run: RunDirectory, *other_seeds: RunDirectory) -> _Run:
    record = run.read_record()
    results = read_json(run.results) if run.results.exists() else {}
    rows = read_rows(run.metrics)
    if "fit" in record and not rows:  # it trained whole networks, or is of format 1
        rows = read_rows(RunDirectory(run.path / FIT_RUN).metrics)
    rows += [row for seed in other_seeds for row in read_rows(seed.metrics)]
    try:
        found = read_json(run.path / findings.FILE) if "fit" in record and results else inspect(run)
        check_format(found, findings.FORMAT_VERSION, run.path / findings.FILE)
    except (UserError, FileNotFoundError) as reason:
        logger.warning("The report shows no images of %s: %s", name, reason)
        return _Run(name, record, results, rows, {}, str(reason))
    return _Run(name, record, results, rows, found, "")
