"""JSON files that the program stores, each with a format version."""

import json
from typing import Any, NoReturn

from etils import epath

from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import PathLike, write_new, write_whole


def read_json(path: PathLike, objects: type[dict[str, Any]] = dict) -> dict[str, Any]:
    try:
        content = json.loads(epath.Path(path).read_bytes(), object_hook=objects)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_stored(path: PathLike, version: int) -> dict[str, Any]:
    """Reads a file that this package wrote. Looking up a missing field raises an error that names the file."""

    class Fields(dict[str, Any]):
        def __missing__(self, name: str) -> NoReturn:
            raise UserError(f"{path} lacks the field {name!r}. It is damaged, or another program wrote it.")

    content = read_json(path, Fields)
    check_format(content, version, path)
    return content


def write_json(path: PathLike, content: dict[str, Any], is_new: bool = False) -> None:
    write = write_new if is_new else write_whole
    write(path, (json.dumps(content, indent=2) + "\n").encode())


def check_format(content: dict[str, Any], supported: int, origin: PathLike) -> None:
    version = content.get("format_version", supported)
    if version not in range(1, supported + 1):
        raise UserError(
            f"{origin} has format version {version}, and this release reads {supported}. Upgrade coaching-jax."
        )
