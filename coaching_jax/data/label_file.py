"""A CSV of paths and labels, as people and spreadsheets save it."""

import csv
import io
import unicodedata
from pathlib import Path

from coaching_jax.data.folders import Files, labeled_files
from coaching_jax.errors import UserError

_DELIMITERS = ",;\t"


def read_label_file(file: Path) -> Files:
    """The header names the columns `path` and `label`. Paths are relative to the file, with either kind of slash."""
    labels: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for line, path, label in _rows(file):
        if not path or not label:
            raise UserError(f"{file}, line {line}: the {'label' if path else 'path'} is missing.")
        label = unicodedata.normalize("NFC", label)
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if spellings.setdefault(plain, label) != label:
            raise UserError(f"{file}, line {line}: is {label!r} the class {spellings[plain]!r}? Spell it one way.")
        path = Path(path.replace("\\", "/")).as_posix()
        if not (file.parent / path).is_file():
            raise UserError(f"{file}, line {line}: {file.parent / path} does not exist.")
        if labels.setdefault(path, label) != label:
            raise UserError(f"{file}, line {line}: {path} is labeled both {labels[path]!r} and {label!r}.")
    if not labels:
        raise UserError(f"{file} has a header and no rows.")
    paths = sorted(labels)  # so that the order of the rows changes nothing
    return labeled_files(file.parent, str(file), paths, [labels[path] for path in paths])


def _rows(file: Path) -> list[tuple[int, str, str]]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for row in reader:  # a title may stand above the header
                header = [cell.strip().lower() for cell in row]
                if "path" in header and "label" in header:
                    path, label = header.index("path"), header.index("label")
                    rows = [(reader.line_num, _cell(row, path), _cell(row, label)) for row in reader]
                    return [row for row in rows if any(row[1:])]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{file} is not a CSV file in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    raise UserError(f"{file} needs a header row with the columns 'path' and 'label'.")


def _cell(row: list[str], column: int) -> str:
    return row[column].strip() if column < len(row) else ""
