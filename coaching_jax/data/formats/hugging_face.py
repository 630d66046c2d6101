"""Hugging Face data sets: a `Dataset` or `DatasetDict`, a folder that `save_to_disk` wrote, or Parquet files."""

import collections
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from coaching_jax.data import folders, labels
from coaching_jax.data.collection import Collection, no_labels
from coaching_jax.data.location import Location
from coaching_jax.data.part_column import find_part_column, has_usual_name
from coaching_jax.data.parts import TRAIN, UNLABELED, DataSet, ReadOptions, standard_part
from coaching_jax.data.shards import parquet
from coaching_jax.data.sheets import LABEL_COLUMNS, column_key
from coaching_jax.support.errors import UserError

_SAVED_TO_DISK = ({"dataset_dict.json"}, {"state.json", "dataset_info.json"})
_NUMBERED_FILE = re.compile(r"(?P<part>.+?)-\d+-of-(?P<total>\d+)(-\w+)?")
_ROWS_AT_A_TIME = 10_000


class _Rows(NamedTuple):
    """One part's table, wherever it is stored."""

    schema: Any  # Arrow's, with Hugging Face's features in its metadata
    column: Callable[[str], Any]  # reads a column of labels
    images: Callable[[str], Collection]  # opens a column of images


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DatasetImages(parquet.ArrowImages):
    """Reads from a `Dataset`, whose Arrow files are memory-mapped."""

    dataset: Any  # of the images' column alone, in Arrow's format

    def read(self, indices: Sequence[int]) -> list[bytes]:
        cells = self.dataset[self.positions(indices).tolist()].column(0)
        return [parquet.image_bytes(cell) for cell in cells.to_pylist()]


def is_dataset(data: object) -> bool:
    datasets = sys.modules.get("datasets")  # whoever has such an object has imported its library
    return hasattr(datasets, "DatasetDict") and isinstance(data, (datasets.Dataset, datasets.DatasetDict))  # type: ignore[union-attr]


def matches(location: Location) -> bool:
    if location.url.endswith(".parquet") or _is_saved_to_disk(location):
        return True
    # img2dataset and `imagefolder` keep tables of metadata beside their images.
    files = _parquet_files(location)
    return bool(files) and bool(_image_columns(parquet.read_schema(location, files[0])))


def read(location: Location, options: ReadOptions) -> DataSet:
    if _is_saved_to_disk(location):
        try:
            import datasets
        except ImportError:
            raise UserError(f"{location.url} needs Hugging Face's library: pip install '.[huggingface]'") from None
        return read_object(datasets.load_from_disk(location.url), location.url, options)
    if location.url.endswith(".parquet"):
        folder, _, file = location.url.rpartition("/")
        return _as_dataset(location.url, {TRAIN: _rows_of_files(Location(folder), [file])}, options)
    files_by_part = collections.defaultdict[str, list[str]](list)
    for file in _parquet_files(location):
        files_by_part[_part_of_file(PurePosixPath(file))].append(file)
    for part, files in files_by_part.items():
        _check_is_one_set(location, part, files)
    tables = {part: _rows_of_files(location, files) for part, files in files_by_part.items()}
    return _as_dataset(location.url, tables, options)


def read_object(data: Any, origin: str, options: ReadOptions) -> DataSet:
    by_part = data if isinstance(data, dict) else {TRAIN: data}
    return _as_dataset(origin, {str(part): _rows_of_dataset(rows) for part, rows in by_part.items()}, options)


def _as_dataset(origin: str, tables: dict[str, _Rows], options: ReadOptions) -> DataSet:
    """A data set of one table may have a column such as `split`, which then gives the parts."""
    rows, *others = tables.values()
    found = None if others else _parts_of_rows(rows, origin, options.columns.label)
    if found is None:
        return DataSet.of(
            origin, {part: functools.partial(_read_part, tables[part], origin, options) for part in tables}
        )
    column, rows_of_part = found
    everything = _read_part(rows, origin, options, column)
    return DataSet.of(origin, {part: functools.partial(everything.without, ~own) for part, own in rows_of_part.items()})


def _parts_of_rows(rows: _Rows, origin: str, label_column: str) -> tuple[str, dict[str, np.ndarray]] | None:
    """Returns the column that gives the parts, if there is one, and a mask of the rows of each part."""
    cells = {}
    for field in rows.schema:
        if has_usual_name(field.name) and field.name != label_column and not field.type.num_fields:
            names, codes = _names_and_codes(rows, field.name, origin)
            cells[field.name] = np.array([name or "" for name in names], object)[codes]
    found = find_part_column({name: collections.Counter(values) for name, values in cells.items()}, origin)
    if found is None:
        return None
    column, part_of = found
    parts = np.array([part_of[value] for value in cells[column]], object)
    return column, {part: parts == part for part in sorted(set(parts))}


def _read_part(rows: _Rows, origin: str, options: ReadOptions, part_column: str = "split") -> Collection:
    listed = ", ".join(map(repr, rows.schema.names))
    candidates = _image_columns(rows.schema)
    candidates = [name for name in candidates if name == (options.columns.path or "image")] or candidates
    if len(candidates) != 1:
        raise UserError(
            f"{origin} has the columns {listed}. One must be of the type `Image`; of several, name it with "
            "--path-column or data.path_column."
        )
    images = rows.images(candidates[0])
    if options.given_as == UNLABELED:
        return images
    column = _label_column(rows.schema, options.columns.label, part_column)
    if column is None:
        advice = "If one holds the labels, name it with --label-column or data.label_column."
        return images.with_warnings(f"{origin} has the columns {listed}. {advice}")
    names, codes = _names_and_codes(rows, column, origin)
    classes, label_of_code = labels.number_classes(names)
    images = dataclasses.replace(images, classes=classes, labels=label_of_code[codes])
    return dataclasses.replace(images, labeled_by=f"the column {column!r}", warnings=labels.doubts(names, typed=False))


def _names_and_codes(rows: _Rows, column: str, origin: str) -> tuple[list[str | None], np.ndarray]:
    """Returns the class or None for each distinct value of a column, and for each row an index into those."""
    import pyarrow as pa

    where = f"The column {column!r} of {origin}"
    values = rows.column(column)
    if pa.types.is_nested(values.type):
        raise UserError(f"{where} holds several labels for an image, which can have only one.")
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    distinct = encoded.dictionary
    labels.refuse_cast_minus_one(distinct.drop_null().to_numpy(zero_copy_only=False), where)
    names = labels.class_names(distinct.to_pylist(), where)
    declared = _features(rows.schema).get(column, {}).get("names")
    if declared:
        names = labels.names_of_indices(names, declared, where)
    return names, encoded.indices.to_numpy()


def _features(schema: Any) -> dict[str, Any]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    return {name: feature for name, feature in features.items() if isinstance(feature, dict)}


def _image_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if re.match(r"(struct<bytes: )?(large_)?binary", str(field.type))]


def _label_column(schema: Any, named: str, part_column: str) -> str | None:
    if named:
        return named if named in schema.names else None
    if "label" in schema.names:
        return "label"
    declared = [name for name, feature in _features(schema).items() if feature.get("names") and name != part_column]
    candidates = declared or [name for name in schema.names if column_key(name) in LABEL_COLUMNS]
    return candidates[0] if len(candidates) == 1 else None


def _rows_of_dataset(dataset: Any) -> _Rows:
    def select(name: str) -> Any:
        return dataset.with_format("arrow").select_columns([name])

    def column(name: str) -> Any:
        import pyarrow as pa

        batches = [batch.column(0).combine_chunks() for batch in select(name).iter(_ROWS_AT_A_TIME)]
        return pa.chunked_array(batches, dataset.features.arrow_schema.field(name).type)

    def images(name: str) -> Collection:
        return _DatasetImages(classes=(), labels=no_labels(len(dataset)), dataset=select(name))

    return _Rows(dataset.features.arrow_schema, column, images)


def _rows_of_files(location: Location, files: list[str]) -> _Rows:
    return _Rows(
        parquet.read_schema(location, files[0]),
        functools.partial(parquet.read_column, location, files),
        functools.partial(parquet.open_images, location, files),
    )


def _is_saved_to_disk(location: Location) -> bool:
    return any(names <= location.names for names in _SAVED_TO_DISK)


def _parquet_files(location: Location) -> list[str]:
    """Returns their paths within the folder. A local tree of image files may be huge, so only its top is searched."""
    if not location.names:
        return []
    if not location.is_remote and folders.has_images(location.path):
        found = [*location.path.glob("*.parquet"), *location.path.glob("data/*.parquet")]
        paths = [file.relative_to(location.path).as_posix() for file in found]
    else:
        root = location.system._strip_protocol(location.url)
        paths = [path.removeprefix(f"{root}/") for path in location.system.find(root, maxdepth=3)]
    return sorted(
        path for path in paths if path.endswith(".parquet") and not any(map(folders.is_hidden, path.split("/")))
    )


def _part_of_file(file: PurePosixPath) -> str:
    """The hub's files are called `data/train-00000-of-00002.parquet`, or `train/0000.parquet`."""
    numbered = _NUMBERED_FILE.fullmatch(file.stem)
    name = numbered["part"] if numbered else re.sub(r"[-_]?\d+$", "", file.stem)
    if standard_part(name):
        return name
    if standard_part(file.parent.name):
        return file.parent.name
    return (file.parent.name or TRAIN) if name in ("", "data", "part") else name


def _check_is_one_set(location: Location, part: str, files: list[str]) -> None:
    parents = sorted({PurePosixPath(file).parent.as_posix() for file in files})
    if len(parents) > 1:
        raise UserError(f"Both {parents[0]} and {parents[1]} in {location.url} have a part {part!r}. Give one of them.")
    matches = (_NUMBERED_FILE.fullmatch(PurePosixPath(file).stem) for file in files)
    for total in {int(match["total"]) for match in matches if match} - {len(files)}:
        raise UserError(f"{location.url} has {len(files)} files of the part {part!r}, whose names say {total}.")
