"""The arguments of `coaching label`, and the commands that it prints for what comes next."""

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
    quality: str | None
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
        flags = [f"--labeled={self.labels}", f"--unlabeled={self.folder}", f"--workdir={self.new_workdir()}"]
        return self._command("fit", *flags, *self._settings())

    def next_commands(self, model: str) -> list[str]:
        """Returns lines for a shell, which use the fit in the directory `model` or improve on it."""
        resume = [self.folder, f"--labels={self.labels}", *([f"--workdir={self.workdir}"] if self.workdir else [])]
        lines = [
            "# To use the model:",
            f"{self._command('predict', model, self.folder)} > {shlex.quote(f'{model}_predicted.csv')}",
            self._command("distill", model, f"--workdir={model}_small"),
            self._command("export", model, "--format=onnx", f"--output={model}.onnx"),
            "# To label more:",
            self._command("label", *resume, *self._settings()),
        ]
        if self.quality != "best" and self.overrides.get("student.freeze", "backbone") == "backbone":
            return [*lines, "# To fit with --quality=best:", dataclasses.replace(self, quality="best").fit_command()]
        return [*lines, "# To fit again, for example with --test:", self.fit_command()]

    def _settings(self) -> list[str]:
        quality = [f"--quality={self.quality}"] if self.quality else []
        return quality + [f"--config.{key}={value}" for key, value in self.overrides.items()]

    def _command(self, *words: str) -> str:
        return shlex.join(["coaching", *words, *["--trust-code"] * self.trust_code])


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and all(inside.name == ".lock" for inside in path.iterdir()))
