"""Chooses and packs the files of `--code`, the user's own folder."""

import dataclasses
import logging
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from coaching_jax.support.errors import UserError

logger = logging.getLogger(__name__)

MAX_MEGABYTES = 100
_SECRET_NAME = re.compile(
    r".*\.(env|key|p12|pfx)|(.*[_.-])?(secrets?|credentials?|token|api[_-]?key)(\.(json|toml|ya?ml|txt))?",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")  # a service account's JSON file has one, under any name


@dataclasses.dataclass(frozen=True)
class UserCode:
    folder: Path
    files: list[Path]  # relative to the folder

    @classmethod
    def at(cls, path: str) -> "UserCode":
        """Chooses the files that git does not ignore, but no hidden file, no secret and no link to any other file."""
        folder = Path(path).expanduser().resolve()
        if not path or not folder.is_dir():
            raise UserError(f"--code={path} is not a folder on this machine.")
        listed = sorted(file for file in set(_not_ignored(folder)) if not _is_hidden(file))
        links = [file for file in listed if (folder / file).is_symlink()]
        regular = [file for file in listed if _is_regular_file(folder / file)]
        _check_size(folder, regular)
        secrets = [file for file in regular if _looks_secret(folder / file)]
        targets = {folder / file for file in regular if file not in secrets}
        files = [file for file in listed if Path(os.path.realpath(folder / file)) in targets]
        _check_size(folder, files)  # a link is sent as a copy of its file
        if secrets:
            logger.warning("--code leaves out what looks secret: %s. Use --env for secrets.", _joined(secrets))
        other_links = [link for link in links if link not in files]
        if other_links:
            logger.warning(
                "--code leaves out links to folders and to files it does not send: %s.", _joined(other_links)
            )
        if not files:
            raise UserError(f"--code={path} has no file to send. Hidden files and those that git ignores are left out.")
        return cls(folder, files)

    def has_module(self, name: str) -> bool:
        stem = Path(*name.split("."))
        return stem.with_suffix(".py") in self.files or stem / "__init__.py" in self.files

    def pack(self, archive: Path) -> None:
        with tarfile.open(archive, "w:gz", dereference=True) as tar:
            for file in self.files:
                tar.add(self.folder / file, file.as_posix())


def _not_ignored(folder: Path) -> Iterator[Path]:
    """Yields the files that git tracks or would add. Outside a repository, `.gitignore` files count all the same."""
    if not shutil.which("git"):
        raise UserError("--code asks git which files to leave out, and git is not on the PATH. Install it.")
    list_files = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        names = _git(folder, *list_files)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--bare", empty)
            names = _git(folder, f"--git-dir={empty}", "--work-tree=.", *list_files)
    for file in map(Path, names.split("\0")[:-1]):
        is_submodule = file.name and not (folder / file).is_symlink() and (folder / file / ".git").exists()
        if is_submodule:
            yield from (file / inner for inner in _not_ignored(folder / file))
        else:
            yield file


def _git(folder: Path, *words: str) -> str:
    finished = subprocess.run(["git", *words], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    if finished.returncode:
        raise UserError(f"git could not list the files in {folder}:\n{os.fsdecode(finished.stderr).strip()}")
    return os.fsdecode(finished.stdout)


def _is_hidden(file: Path) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in file.parts)


def _is_regular_file(path: Path) -> bool:
    """git also lists deleted files, and files whose folder has since been replaced by a link."""
    return path.is_file() and path.resolve() == path


def _looks_secret(path: Path) -> bool:
    return bool(_SECRET_NAME.fullmatch(path.name) or _PRIVATE_KEY.search(path.read_bytes()))


def _check_size(folder: Path, files: list[Path]) -> None:
    megabytes = {file: (folder / file).stat().st_size / 1e6 for file in files}
    total = sum(megabytes.values())
    if total > MAX_MEGABYTES:
        largest = sorted(files, key=megabytes.__getitem__, reverse=True)[:3]
        raise UserError(
            f"--code would send {total:,.0f} MB of {folder}, and its limit is {MAX_MEGABYTES} MB. The largest files "
            f"are {_joined(largest)}. Put data in a bucket, and list it in .gitignore."
        )


def _joined(files: list[Path]) -> str:
    return ", ".join(map(str, files))
