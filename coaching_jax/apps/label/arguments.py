"""The arguments of `coaching label`."""

import dataclasses
import itertools
import shlex
from pathlib import Path
from typing import Any

from coaching_jax.support.errors import UserError
from coaching_jax.support.paths import absolute, as_named, is_remote


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelArguments:
    folder: str
    labels: str
    classes: str | None
    workdir: str | None
    overrides: dict[str, Any]
    trust_code: bool

    def with_absolute_paths(self) -> "LabelArguments":
        for path in (self.folder, self.labels, self.workdir):
            if path is not None and (not path or is_remote(path)):
                raise UserError(f"`label` needs paths on this machine, not {path!r}.")
        workdir = self.workdir and absolute(self.workdir)
        if workdir and Path(workdir).is_file():
            raise UserError(f"{workdir} is a file, and a fit needs a directory.")
        return dataclasses.replace(self, folder=absolute(self.folder), labels=as_named(self.labels), workdir=workdir)

    def new_workdir(self) -> str:
        """Returns the directory for the fit. If an earlier session's fit is there, this one gets a number."""
        first = self.workdir or str(Path(self.labels).with_name(f"{Path(self.labels).stem}_fit"))
        names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
        return next(name for name in names if _is_free(Path(name)))

    def fit_command(self) -> str:
        """Returns the command that fits the labels without the page."""
        flags = {"labeled": self.labels, "unlabeled": self.folder, "workdir": self.new_workdir()}
        flags |= {f"config.{key}": value for key, value in self.overrides.items()}
        return shlex.join(["coaching", "fit", *(f"--{name}={value}" for name, value in flags.items())])


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and all(inside.name == ".lock" for inside in path.iterdir()))
