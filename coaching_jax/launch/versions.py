"""The versions of the packages that are installed here, so that workers get the ones that the user tested with."""

import importlib.metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

_OURS = Requirement("coaching-jax[tpu]")


def constraints() -> list[str]:
    """As pip's constraints, which install nothing by themselves: a worker may need other packages than this machine."""
    versions = {
        name: Version(distribution.version).public  # no index has a build such as 1.0+cpu
        for name, distribution in _installed_for(_OURS).items()
        if name != _OURS.name and not _is_from_source(distribution)
    }
    if "tensorflow" in versions:  # as on a Mac. The workers take the same release under its other name
        versions["tensorflow-cpu"] = versions["tensorflow"]
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def _installed_for(root: Requirement) -> dict[str, importlib.metadata.Distribution]:
    """It and all that it depends on, directly or not, as far as they are installed."""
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
    """A development version from a checkout is on no index, and to ask for it would fail the workers' install."""
    return Version(distribution.version).is_devrelease and distribution.read_text("direct_url.json") is not None
