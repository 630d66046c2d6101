"""Where a compiled step's time goes, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

_SHOWN = 20


def kernel_shares(run: Callable[[], object]) -> dict[str, float]:
    """Returns the largest shares of the time in kernels, by name. On a GPU, profiling switches CUDA graphs off."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            run()
        (file,) = Path(directory).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(file)).planes)
    on_devices = [plane for plane in planes if plane.name.startswith("/device:")]
    events = (event for plane in on_devices or planes for line in plane.lines for event in line.events)
    nanoseconds: collections.Counter[str] = collections.Counter()
    for event in events:
        if "hlo_op" in dict(event.stats):
            nanoseconds[re.sub(r"[_.]\d+$", "", event.name)] += event.duration_ns  # without XLA's numbering
    return {name: time / nanoseconds.total() for name, time in nanoseconds.most_common(_SHOWN)}
