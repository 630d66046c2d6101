"""The name of a model on disk: PATH[@STEP|@last|@best][:teacher]."""

import re
from typing import NamedTuple

from etils import epath

from coaching_jax.support.paths import absolute

TEACHER = ":teacher"
_AT_STEP = re.compile(r"(?P<path>.+)@(?P<step>[0-9]+|last|best)")


class ModelName(NamedTuple):
    path: str
    step: str = ""  # a number, "last" or "best". Without one, the name means the model that the path delivers
    role: str = "student"

    @classmethod
    def parse(cls, name: str) -> "ModelName":
        """A path that exists is taken as it is, whatever it ends in."""
        role = "student"
        if name.endswith(TEACHER) and not _exists(name):
            name = name.removesuffix(TEACHER)
            role = "teacher"
        at_step = _AT_STEP.fullmatch(name)
        if at_step and not _exists(name):
            return cls(at_step["path"], at_step["step"], role)
        return cls(name, "", role)

    @property
    def suffix(self) -> str:
        """What follows the path in the name."""
        return (f"@{self.step}" if self.step else "") + (TEACHER if self.role == "teacher" else "")


def _exists(path: str) -> bool:
    return epath.Path(absolute(path)).exists()
