"""Writes users' text into CSV cells such that a spreadsheet runs none of it, and reads it back."""

import re

# A formula, but not a plain negative number. Apostrophes before it are matched too, so that escaping can be undone.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)['\s]*[=+\-@]")
# A formula, a truth value, a date, or a number other than a short whole one.
_REWRITTEN = re.compile(rf"{_FORMULA.pattern}|'*((?!(0|[1-9]\d{{0,10}})\Z)\d[\d.,:/%e -]*|true|false)\Z", re.IGNORECASE)


def as_text(name: str) -> str:
    """Returns a cell that a spreadsheet will not run."""
    return f"'{name}" if _FORMULA.match(name) else name


def as_kept_text(name: str) -> str:
    """Returns a cell that a spreadsheet will save unchanged, so that 007 does not become 7."""
    return f"'{name}" if _REWRITTEN.match(name) else name


def from_text(cell: str) -> str:
    """Undoes `as_text` and `as_kept_text`."""
    return cell[1:] if cell.startswith("'") and _REWRITTEN.match(cell) else cell


def as_path(path: str) -> str:
    """Returns a path of the same file that a spreadsheet will not run."""
    return f"./{path}" if _FORMULA.match(path) or path[:1].isspace() else path
