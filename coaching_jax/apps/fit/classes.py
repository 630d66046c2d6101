"""`--classes`: the names of the classes, and the text that SigLIP's text encoder reads for each."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from coaching_jax.data import labels
from coaching_jax.data.settings import Columns
from coaching_jax.data.sheets import NoLabels, column_key, read_sheet, read_text
from coaching_jax.data.spreadsheet import from_text
from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike

logger = logging.getLogger(__name__)

Classes = PathLike | Sequence[str] | Mapping[str, str]


def read_classes(given: Classes) -> dict[str, str]:
    """Returns each class's description, which may be blank. A string is a CSV file's path, or a list of names."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith((".csv", ".tsv"))):
        pairs = _from_file(Path(given).expanduser())
    elif isinstance(given, Mapping):
        pairs = [(str(name), str(description)) for name, description in given.items()]
    else:
        pairs = [(str(name), "") for name in (given.split(",") if isinstance(given, str) else given)]

    descriptions: dict[str, str] = {}
    for text, description in pairs:
        name = labels.class_name(text, "--classes")
        if name is None:
            raise UserError(f"--classes holds {text!r}, which stands for no label and cannot name a class.")
        if name in descriptions:
            raise UserError(f"--classes holds {name!r} twice.")
        descriptions[name] = description
    for doubt in labels.doubts(descriptions, typed=False):
        logger.warning("Warning: %s", doubt)
    return descriptions


def texts_of(classes: Sequence[str], descriptions: Mapping[str, str]) -> list[str]:
    """Returns a prompt for each class, or none if words do not tell the classes apart, as with `0` or `type_1`."""
    phrases = [descriptions.get(name) or re.sub(r"[_-]+", " ", name) for name in classes]
    words = {tuple(re.findall(r"[^\W\d_]{2,}", phrase.casefold())) for phrase in phrases}
    if len(words - {()}) <= len(classes) / 2:
        logger.info("The classes' names do not tell them apart in words, so they are not used.")
        return []
    return [
        phrase if re.match(r"(?i)an? (photo|image|picture)", phrase) else f"a photo of {phrase}." for phrase in phrases
    ]


def _from_file(file: Path) -> list[tuple[str, str]]:
    try:
        header, lines, *_ = read_sheet(file, read_text(file), Columns("label", "description"))
        keys = [column_key(name) for name in header]
        label = keys.index("label")
        description = keys.index("description")
    except (NoLabels, ValueError) as error:
        if isinstance(error, UserError) and not isinstance(error, NoLabels):
            raise
        raise UserError(f"{file} needs a header row with the columns 'label' and 'description'.") from None
    pairs = [(from_text(cells[label]), cells[description]) for _, cells in lines]
    return [pair for pair in pairs if pair != ("```", "")]  # the fence that ends text copied from a chat
