"""Finds the commit of the user's code."""

import contextlib
import subprocess
from pathlib import Path
from typing import Any

from coaching_jax.support.import_paths import given_files


def code_commit() -> dict[str, Any] | None:
    """Returns the commit of the repository that holds the user's own modules, or else the current directory."""
    folders = [file.parent for file in given_files() if "site-packages" not in file.parts]
    for folder in (*folders, Path()):
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # no git, no repository or no commit
            commit = _git(folder, "rev-parse", "--verify", "HEAD")
            changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
            # Of the untracked files only code counts, or the runs themselves would.
            untracked = _git(folder, "ls-files", "--others", "--exclude-standard", ":/*.py")
            return {"commit": commit, "dirty": bool(changed or untracked)}
    return None


def _git(folder: Path, *words: str) -> str:
    command = ["git", "--no-optional-locks", *words]
    output = subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL, timeout=30)
    return output.decode(errors="replace").strip()
