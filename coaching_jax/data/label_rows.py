"""The rows of a label file, as spreadsheets and labeling tools write it. docs/data.md lists the formats."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from coaching_jax.data.parts import TRAIN, VALIDATION, standard_part
from coaching_jax.data.settings import Columns
from coaching_jax.data.spreadsheet import from_text
from coaching_jax.support.errors import UserError

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".xml")
ONE_HOT_FILE = "_classes.csv"  # Roboflow's, whose classes may have any name
HEADERLESS_FILE = "val_annotations.txt"  # Tiny ImageNet's: a name, a class and a box, between tabs
_DELIMITERS = ",;\t"
# Without case and separators. The first that a file has is its column of paths.
_PATH_COLUMNS = (
    *("path", "filename", "filepath", "imagepath", "imgpath", "imagefile", "image", "file", "imagename", "img"),
    *("imageid", "idcode", "id"),
)
OTHER_LABEL_COLUMNS = ("labels", "class", "classname", "choice", "category", "target", "groundtruth")
_OUR_COLUMNS = ("reviewed", "suggested", "confidence", "chosen", "status")
_OTHER_SPLIT_COLUMNS = ("set", "subset", "dataset", "partition", "part", "phase", "stage", "usage")


class Row(NamedTuple):
    place: str  # such as "line 3"
    path: str
    label: str
    ours: dict[str, str]  # its cells of _OUR_COLUMNS
    part: str = TRAIN


class Rows(NamedTuple):
    rows: list[Row]
    labeled_by: str  # where the labels were found, in words
    columns: dict[str, int]  # of "path" and "label", if the file has one for each


class NoLabels(UserError):
    """The file has no columns that can be taken for paths and labels."""


class Sheet(NamedTuple):
    header: list[str]
    lines: list[tuple[str, list[str]]]  # the place of each, and as many cells as the header has
    above: str = ""  # the text before the header
    delimiter: str = ","


def read_rows(file: Path, columns: Columns, guesses: bool = True) -> Rows:
    """Reads a label file of any kind. If it `guesses`, a lone column beside the paths may hold the labels."""
    if file.suffix.lower() == ".xml":
        return _from_cvat(file)
    text = read_text(file)
    if file.name == HEADERLESS_FILE:
        text = "path\tlabel\n" + re.sub(r"(?m)^([^\t]*\t[^\t\n]*).*", r"\1", text)
    is_json = file.suffix.lower() in (".json", ".jsonl")
    sheet = _sheet_of_json(file, text) if is_json else read_sheet(file, text, columns)
    return rows_of_sheet(file, sheet, columns, guesses)


def read_text(file: Path) -> str:
    try:
        return file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not text in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error


def read_sheet(file: Path, text: str, columns: Columns) -> Sheet:
    """Reads a CSV file from its header on. A title may stand above that."""
    try:
        delimiter, header_line = _find_header(file, text, columns)
        lines = [(number, cells) for number, cells in _lines(text, delimiter) if number >= header_line and any(cells)]
    except csv.Error as error:
        raise UserError(f"{file} is not a CSV file ({error}).") from error
    _, header = lines[0]
    for number, cells in lines[1:]:
        if any(cells[len(header) :]):
            raise UserError(f"{file}, line {number}: more cells than columns. Quote a cell that holds {delimiter!r}.")
    if text.count('"') % 2 and any("\n" in cell for cell in lines[-1][1]):
        raise UserError(f"{file}: a quote is opened and never closed, so that the last lines would be one cell.")
    padding = [""] * len(header)
    rows = [(f"line {number}", (cells + padding)[: len(header)]) for number, cells in lines[1:]]
    lines_above = header_line - 1 - sum(cell.count("\n") for cell in header)
    return Sheet(header, rows, "".join(itertools.islice(io.StringIO(text, newline=""), lines_above)), delimiter)


def column_key(name: str) -> str:
    """Returns a column's name without case and separators."""
    return re.sub(r"[\s_.-]", "", name).casefold()


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _find_header(file: Path, text: str, columns: Columns) -> tuple[str, int]:
    """Returns the delimiter and the first line that names paths and labels, or else paths and something more."""
    label_names = {column_key(columns.label)} if columns.label else {"label", *OTHER_LABEL_COLUMNS}
    partly = []
    for delimiter in _DELIMITERS:
        for number, cells in _lines(text, delimiter):
            keys = [column_key(cell) for cell in cells if cell]
            if len(keys) > 1 and _path_column(keys, columns) is not None:
                if label_names.intersection(keys):
                    return delimiter, number
                partly.append((delimiter, number))
    if partly:
        return partly[0]
    raise NoLabels(
        f"{file} needs a header row with the columns {columns.path or 'path'!r} and {columns.label or 'label'!r}. "
        "If it has others for them, name those with --path-column and --label-column."
    )


def _path_column(keys: Sequence[str], columns: Columns) -> int | None:
    wanted = [column_key(columns.path)] if columns.path else _PATH_COLUMNS
    return next((keys.index(name) for name in wanted if name in keys), None)


def rows_of_sheet(file: Path, sheet: Sheet, columns: Columns, guesses: bool) -> Rows:
    """Finds the columns of paths, labels and parts, and returns each row's cells of them."""
    keys = [column_key(name) for name in sheet.header]
    listed = ", ".join(repr(name) for name in sheet.header if name)
    path = _path_column(keys, columns)
    if path is None:
        raise NoLabels(f"{file} has the columns {listed}. Name that of the paths with --path-column.")
    split, parts = _parts_of_rows(sheet, [] if file.name == ONE_HOT_FILE else keys, columns)
    others = [column for column, key in enumerate(keys) if key and column not in (path, split)]
    has_only_classes = file.name == ONE_HOT_FILE and not columns.label and _is_one_hot(sheet, others)
    if not has_only_classes and "confidence" in keys and "reviewed" not in keys:
        raise UserError(f"{file} holds predictions. Add a column 'reviewed', with yes for each label.")

    label = None if has_only_classes else _label_column(sheet, others, columns, guesses)
    if label is not None:
        labels = [from_text(cells[label]) for _, cells in sheet.lines]
        labeled_by = f"the columns {sheet.header[path]!r} and {sheet.header[label]!r}"
    elif guesses and not columns.label and _is_one_hot(sheet, others):
        labels = [_hot_label(f"{file}, {place}", sheet.header, cells, others) for place, cells in sheet.lines]
        labeled_by = f"the column {sheet.header[path]!r}, and one for each class"
    else:
        raise NoLabels(f"{file} has the columns {listed}. Name that of the labels with --label-column.")
    for column in (path, label):
        if column is not None and keys.count(keys[column]) > 1:
            raise UserError(f"{file} has two columns named {sheet.header[column]!r}. Rename one.")

    ours = {name: keys.index(name) for name in _OUR_COLUMNS if name in keys and label not in (None, keys.index(name))}
    rows = [
        Row(place, cells[path], name, {key: cells[column] for key, column in ours.items()}, part)
        for (place, cells), name, part in zip(sheet.lines, labels, parts, strict=True)
    ]
    found = {} if label is None else {"path": path, "label": label}
    return Rows([row for row in rows if row.path or row.label], labeled_by, found)


def _parts_of_rows(sheet: Sheet, keys: list[str], columns: Columns) -> tuple[int | None, list[str]]:
    """Returns the column that gives the parts, if there is one, and each row's part. A blank cell means training."""
    for column, key in enumerate(keys):
        if key == column_key(columns.label) or key not in ("split", "isvalid", *_OTHER_SPLIT_COLUMNS):
            continue
        cells = [line[column] or TRAIN for _, line in sheet.lines]
        if key == "isvalid":  # fastai's. Where most rows have it, it says rather that a row is sound
            parts = [VALIDATION if cell.lower() in ("true", "1", "yes") else TRAIN for cell in cells]
            if parts.count(VALIDATION) <= parts.count(TRAIN):
                return column, parts
            continue
        part_of = {cell: standard_part(cell) for cell in set(cells)}
        if key == "split" or all(part_of.values()):
            return column, [part_of[cell] or cell for cell in cells]
    return None, [TRAIN] * len(sheet.lines)


def _label_column(sheet: Sheet, others: list[int], columns: Columns, guesses: bool) -> int | None:
    def named(*names: str) -> list[int]:
        return [column for column in others if column_key(sheet.header[column]) in names]

    if columns.label:
        return next(iter(named(column_key(columns.label))), None)
    if named("label"):
        return named("label")[0]
    if len(named(*OTHER_LABEL_COLUMNS)) == 1:
        return named(*OTHER_LABEL_COLUMNS)[0]
    if guesses and len(others) == 1:
        values = [cells[others[0]] for _, cells in sheet.lines]
        if 2 * len(set(values)) <= len(values):  # captions and measurements hardly repeat
            return others[0]
    return None


def _is_one_hot(sheet: Sheet, others: list[int]) -> bool:
    values = {cells[column] for _, cells in sheet.lines for column in others}
    return len(others) > 1 and values <= {"0", "1", "0.0", "1.0"}


def _hot_label(where: str, header: list[str], cells: list[str], others: list[int]) -> str:
    hot = [header[column] for column in others if float(cells[column])]
    return _only_label(where, hot)


def _only_label(where: str, labels: Sequence[str]) -> str:
    if len(set(labels)) > 1:
        raise UserError(f"{where}: one image has the labels {', '.join(map(repr, labels))}, and it can have only one.")
    return labels[0] if labels else ""


def _sheet_of_json(file: Path, text: str) -> Sheet:
    """Reads Hugging Face's lines, Label Studio's tasks in full or in short, or FiftyOne's labels.json."""
    try:
        if file.suffix.lower() == ".jsonl":
            content = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from error
    try:
        records = _of_fiftyone(content) if isinstance(content, dict) else [_of_task(task) for task in content]
        header = list(dict.fromkeys(key for record in records for key in record))
        cells = [[_as_cell(record.get(key)) for key in header] for record in records]
    except (LookupError, TypeError, AttributeError) as error:
        raise NoLabels(f"{file} holds no labels as Label Studio, FiftyOne or Hugging Face write them.") from error
    return Sheet(header, [(f"entry {number}", line) for number, line in enumerate(cells, start=1)])


def _of_fiftyone(content: dict[str, Any]) -> list[dict[str, Any]]:
    classes = dict(enumerate(content.get("classes") or ()))
    records = []
    for name, target in content["labels"].items():
        entries = target if isinstance(target, list) else [target]
        labels = [entry["label"] if isinstance(entry, dict) else entry for entry in entries]
        names = [classes[label] if classes and isinstance(label, int) and label != -1 else label for label in labels]
        records.append({"id": name, "label": names})
    return records


def _of_task(task: dict[str, Any]) -> dict[str, Any]:
    """Turns a full task of Label Studio into a short one, and leaves any other record as it is."""
    if "annotations" not in task:
        return task
    choices: dict[str, list[str]] = {}
    for annotation in task["annotations"]:
        for result in () if annotation.get("was_cancelled") else annotation["result"]:
            if result["type"] == "choices":
                choices.setdefault(result["from_name"], []).extend(result["value"]["choices"])
    return task["data"] | choices


def _as_cell(value: Any) -> str:
    if isinstance(value, list) and len(set(map(str, value))) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return json.dumps(value)
    return "" if value is None or value != value else str(value)


def _from_cvat(file: Path) -> Rows:
    try:
        root = ElementTree.fromstring(file.read_bytes())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{file} is not valid XML: {error}.") from error
    if root.find("image/tag") is None:
        raise NoLabels(f"{file} has no image with a tag, as 'CVAT for images' writes them. Shapes are not read.")
    rows = []
    for image in root.findall("image"):
        place = f"image {image.get('id')}"
        tags = [tag.get("label", "") for tag in image.findall("tag")]
        path = image.get("name", "")
        in_subset = f"images/{image.get('subset')}/{path}"  # where the export of a whole project puts it
        if (file.parent / in_subset).is_file():
            path = in_subset
        part = standard_part(image.get("subset", "")) or TRAIN
        rows.append(Row(place, path, _only_label(f"{file}, {place}", tags), {}, part))
    return Rows(rows, "CVAT's tags", {})
