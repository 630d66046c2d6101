"""Turns the JSON and XML that labeling tools export into a sheet, with a line for each image."""

import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from coaching_jax.data.parts import TRAIN, standard_part
from coaching_jax.data.sheets import NoLabels, Sheet, read_text
from coaching_jax.support.errors import UserError

Record = dict[str, Any]  # one image's values, by column


def read_json(file: Path) -> Sheet:
    """Reads Hugging Face's lines, Label Studio's tasks in full or in short, or FiftyOne's labels.json."""
    text = read_text(file)
    try:
        if file.suffix.lower() == ".jsonl":
            content = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from error
    try:
        return _as_sheet(_of_fiftyone(content) if isinstance(content, dict) else [_of_task(task) for task in content])
    except (LookupError, TypeError, AttributeError) as error:
        raise NoLabels(f"{file} holds no labels as Label Studio, FiftyOne or Hugging Face write them.") from error


def read_cvat(file: Path) -> Sheet:
    try:
        root = ElementTree.fromstring(file.read_bytes())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{file} is not valid XML: {error}.") from error
    if root.find("image/tag") is None:
        raise NoLabels(f"{file} has no image with a tag, as 'CVAT for images' writes them. Shapes are not read.")
    return _as_sheet([_of_cvat_image(image, file.parent) for image in root.findall("image")])


def _of_cvat_image(image: ElementTree.Element, folder: Path) -> Record:
    name = image.get("name", "")
    subset = image.get("subset", "")
    in_subset = f"images/{subset}/{name}"  # where the export of a whole project puts it
    return {
        "path": in_subset if (folder / in_subset).is_file() else name,
        "label": [tag.get("label", "") for tag in image.findall("tag")],
        "split": standard_part(subset) or TRAIN,
    }


def _of_fiftyone(content: dict[str, Any]) -> list[Record]:
    classes = dict(enumerate(content.get("classes") or ()))
    records = []
    for name, target in content["labels"].items():
        entries = target if isinstance(target, list) else [target]
        labels = [entry["label"] if isinstance(entry, dict) else entry for entry in entries]
        names = [classes[label] if classes and isinstance(label, int) and label != -1 else label for label in labels]
        records.append({"id": name, "label": names})
    return records


def _of_task(task: Record) -> Record:
    """Turns a full task of Label Studio into a short one, and leaves any other record as it is."""
    if "annotations" not in task:
        return task
    choices: dict[str, list[str]] = {}
    for annotation in task["annotations"]:
        for result in () if annotation.get("was_cancelled") else annotation["result"]:
            if result["type"] == "choices":
                choices.setdefault(result["from_name"], []).extend(result["value"]["choices"])
    return task["data"] | choices


def _as_sheet(records: list[Record]) -> Sheet:
    header = list(dict.fromkeys(key for record in records for key in record))
    lines = [[_as_cell(record.get(key)) for key in header] for record in records]
    return Sheet(header, [(f"entry {number}", cells) for number, cells in enumerate(lines, start=1)])


def _as_cell(value: Any) -> str:
    """A list of one label is that label. Several stay a list, which is refused if it is used."""
    if isinstance(value, list) and len(set(map(str, value))) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None or value != value else str(value)
