"""What the workers install: this package and its dependencies, in the very versions that are installed here."""

import base64
import functools
import hashlib
import importlib.metadata
import zipfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import coaching_jax

_DISTRIBUTION = "coaching-jax"


def wheel_name() -> str:
    return f"coaching_jax-{importlib.metadata.version(_DISTRIBUTION)}-py3-none-any.whl"


def build_wheel(directory: Path) -> Path:
    """Packs the installed package into a wheel. It needs no checkout."""
    installed = importlib.metadata.distribution(_DISTRIBUTION)
    package = Path(coaching_jax.__file__).parent
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.html")])
    files = {file.relative_to(package.parent).as_posix(): file.read_bytes() for file in sources}

    info = f"coaching_jax-{installed.version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {_DISTRIBUTION}", f"Version: {installed.version}"]
    fields += [f"Provides-Extra: {extra}" for extra in installed.metadata.get_all("Provides-Extra", [])]
    fields += [f"Requires-Dist: {requirement}" for requirement in installed.requires or ()]
    files[f"{info}/METADATA"] = "\n".join([*fields, ""]).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: coaching\nRoot-Is-Purelib: true\nTag: py3-none-any\n"

    record = ""
    with zipfile.ZipFile(directory / wheel_name(), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            record += f"{name},sha256={digest},{len(content)}\n"
        wheel.writestr(f"{info}/RECORD", f"{record}{info}/RECORD,,\n")
    return directory / wheel_name()


@functools.cache
def constraints() -> list[str]:
    """Pins the dependencies as constraints, which install nothing themselves: a worker may need other packages."""
    versions = {
        name: Version(distribution.version).public  # no index has a build such as 1.0+cpu
        for name, distribution in _dependency_closure(Requirement(f"{_DISTRIBUTION}[tpu]")).items()
        if name != _DISTRIBUTION and not _is_from_source(distribution)
    }
    if "tensorflow" in versions:  # as on a Mac. The workers take the same release under its other name
        versions["tensorflow-cpu"] = versions["tensorflow"]
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def provides(module: str, requirements: Sequence[str]) -> bool:
    """Returns whether the workers get this module by installing the package and these other requirements."""
    top = module.partition(".")[0]
    installed = {name for root in (_DISTRIBUTION, *requirements) for name in _dependency_closure(Requirement(root))}
    owners = importlib.metadata.packages_distributions().get(top, [])
    # An editable install does not list its modules, so a distribution of the module's name counts too.
    return any(canonicalize_name(owner) in installed for owner in (top, *owners))


def _dependency_closure(root: Requirement) -> dict[str, importlib.metadata.Distribution]:
    """Returns the installed distributions that `root` needs, directly or not, and `root` itself."""
    found = {}
    seen = set()
    waiting = [root]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        distribution = next(iter(importlib.metadata.distributions(name=name)), None)
        if distribution is None or requirement in seen:
            continue
        seen.add(requirement)
        found[str(name)] = distribution
        for dependency in map(Requirement, distribution.requires or ()):
            marker = dependency.marker
            if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)):
                waiting.append(dependency)
    return found


def _is_from_source(distribution: importlib.metadata.Distribution) -> bool:
    """A development version from a checkout is on no index, so pinning it would fail the workers' install."""
    return Version(distribution.version).is_devrelease and distribution.read_text("direct_url.json") is not None
