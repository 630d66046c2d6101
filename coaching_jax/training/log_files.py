"""The two files that metrics are kept in: metrics.jsonl, and TensorBoard's events."""

import json
import os
import time
from collections.abc import Iterable
from typing import Any

from etils import epath

from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import is_remote, write_whole, writing

Row = dict[str, Any]
_FOR_EACH_CLASS = ("class_shares", "pool_shares")
_MAX_CLASS_CURVES = 20


def metric_name(role: str, split: str, measure: str) -> str:
    """The key in a row of one network's score on one split. The student's has no prefix."""
    return f"{split}_{measure}" if role == "student" else f"{role}_{split}_{measure}"


def largest_class_share(row: Row) -> float:
    """The share of the pseudo labels that their most frequent class has, or 0 if the row has none."""
    return max(row.get("class_shares", [0]))


def scalars_of(row: Row, classes: list[str]) -> dict[str, float]:
    """The row as TensorBoard and trackers take it: one number for each name, and without the step."""
    scalars = {name: value for name, value in row.items() if name not in ("step", *_FOR_EACH_CLASS)}
    if "class_shares" in row:
        scalars["largest_class_share"] = largest_class_share(row)
    for metric in _FOR_EACH_CLASS:
        if metric in row and len(classes) <= _MAX_CLASS_CURVES:
            scalars |= {f"{metric}/{name}": share for name, share in zip(classes, row[metric], strict=True)}
    return scalars


def read_rows(path: epath.Path) -> list[Row]:
    """The rows of metrics.jsonl, without a last line that a kill cut short."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON ({error}). Remove that line.") from error


def rows_up_to(path: epath.Path, step: int) -> list[Row]:
    """The rows that remain when a run resumes from `step`. The steps after it are about to be taken again."""
    return [row for row in read_rows(path) if step and row["step"] <= step]


class GrowingFile:
    """A local file grows at each write. An object in a bucket cannot grow, so `publish` writes it anew."""

    def __init__(self, path: epath.Path, content: bytes = b"") -> None:
        write_whole(path, content)
        self._path = path
        self._remote_content = bytearray(content) if is_remote(path) else None

    def write(self, content: bytes) -> None:
        if self._remote_content is not None:
            self._remote_content += content
        else:
            with writing(self._path), self._path.open("ab") as file:
                file.write(content)

    def publish(self) -> None:
        if self._remote_content is not None:
            write_whole(self._path, bytes(self._remote_content))


class MetricsFile(GrowingFile):
    def __init__(self, path: epath.Path, rows: Iterable[Row]) -> None:
        super().__init__(path, as_json_lines(rows))

    def add(self, row: Row) -> None:
        self.write(as_json_lines([row]))


class EventFile(GrowingFile):
    """Written with TensorBoard's own record writer, because clu's imports TensorFlow, at 7 s and 600 MB."""

    def __init__(self, directory: epath.Path, first_step: int, classes: list[str]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        super().__init__(directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self._classes = classes
        self._event = lambda **fields: RecordWriter(self).write(
            Event(wall_time=time.time(), **fields).SerializeToString()
        )
        self._event(file_version="brain.Event:2")
        # Tells TensorBoard to drop what an interrupted run logged after its last checkpoint.
        self._event(step=first_step + 1, session_log={"status": "START"})

    def add(self, row: Row) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars_of(row, self._classes).items()]
        self._event(step=row["step"], summary={"value": values})


def as_json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
