"""Writes a comparison's table as CSV and as LaTeX, beside comparison.json."""

import csv
import hashlib
import io
import logging
from typing import Any

from etils import epath

from coaching_jax.data.spreadsheet import as_text
from coaching_jax.experiment.compare import summary
from coaching_jax.support.json_files import write_json
from coaching_jax.support.paths import write_whole

logger = logging.getLogger(__name__)

_MEASURES = ("validation", "test", "minus_first", "minus_control", "seconds")
_STATISTICS = ("mean", "standard_error", "standard_deviation")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "-": "-{}", "\n": " "}  # two hyphens would become a dash
)


def write(directory: epath.Path, comparison: dict[str, Any]) -> None:
    """Writes comparison.json and the tables. The JSON holds their checksums, which tell them from a user's files."""
    checksums = (summary.read(directory) or {}).get("tables", {})
    tables = {}
    for name, text in (("comparison.csv", as_csv(comparison)), ("comparison.tex", as_latex(comparison))):
        file = directory / name
        if file.exists() and (file.is_dir() or _checksum(file.read_bytes()) != checksums.get(name)):
            logger.warning("%s is yours, or was edited, so it is left as it is. Move it to get the new table.", file)
        else:
            file.unlink(missing_ok=True)  # or a kill could leave a table that the JSON does not know
            tables[name] = text.encode(errors="replace")
    write_json(directory / summary.FILE, comparison | {"tables": {name: _checksum(tables[name]) for name in tables}})
    for name, content in tables.items():
        write_whole(directory / name, content)


def as_csv(comparison: dict[str, Any]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    columns = [f"{measure}_{statistic}" for measure in _MEASURES for statistic in _STATISTICS]
    writer.writerow(["arm", "seeds", "collapsed", "diverged", *columns])
    for arm in comparison["arms"]:
        values = [value for measure in _MEASURES for value in _statistics(arm[measure])]
        writer.writerow([as_text(arm["name"]), *summary.seed_counts(arm), *values])
    return text.getvalue()


def as_latex(comparison: dict[str, Any]) -> str:
    """Returns a `tabular` that needs no package."""
    header, *rows = summary.cells(comparison, _in_latex)
    # In braces, a name's first [ or * cannot be taken for an option of the line break before it.
    body = [["{" + name.translate(_LATEX_ESCAPES) + "}", *others] for name, *others in rows]
    first, *lines = (" & ".join(row) + r" \\" for row in (header, *body))
    note = f"% Top-1 in percent: mean, standard error, (standard deviation). {summary.pairing(comparison)}"
    begin = r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}"
    return "\n".join([note, begin, r"\hline", first, r"\hline", *lines, r"\hline", r"\end{tabular}", ""])


def _in_latex(estimated: summary.Estimate | None, sign: str) -> str:
    mean, error, deviation = _statistics(estimated)
    if mean is None:
        return "--"
    spread = "" if error is None else rf" \pm {100 * error:.2f}\ ({100 * deviation:.2f})"
    return f"${100 * mean:{sign}.2f}{spread}$"


def _statistics(estimated: summary.Estimate | None) -> tuple[Any, Any, Any]:
    if estimated is None:
        return None, None, None
    error = estimated["standard_error"]
    return estimated["mean"], error, None if error is None else error * estimated["seeds"] ** 0.5


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
