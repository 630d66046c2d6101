"""Joins the other processes of a job that runs on several hosts."""

import contextlib
import ipaddress
import os
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from coaching_jax.support import compiler
from coaching_jax.support.errors import UserError


def join_job() -> None:
    """Does nothing unless the environment asks for it. This must come before JAX's first use of a device."""
    compiler.enlarge_tpu_stack()
    if not jax.distributed.is_initialized():
        if "COACHING_PROCESS_ID" in os.environ:
            _join_by_address()
        elif os.environ.get("COACHING_DISTRIBUTED") == "1":
            jax.distributed.initialize()  # finds the others through Cloud TPU, GKE, Slurm or Open MPI


def check_joined() -> None:
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(f"These devices span {jax.process_count()} hosts. Set COACHING_DISTRIBUTED=1 on each.")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every process to finish the block. If one is refused there, all stop: none is left waiting."""
    try:
        yield
    except (UserError, OSError):
        multihost_utils.process_allgather(np.array(True))
        raise
    refused = np.flatnonzero(multihost_utils.process_allgather(np.array(False)))
    if refused.size:
        raise OSError(f"Process {refused[0]} could not go on. Its log says why.")


def on_any_host(condition: bool) -> bool:
    """Every process must call this."""
    return bool(multihost_utils.process_allgather(np.array(condition)).any())


def _join_by_address() -> None:
    try:
        address = os.environ["COACHING_COORDINATOR"]
        count = int(os.environ["COACHING_NUM_PROCESSES"])
        number = int(os.environ["COACHING_PROCESS_ID"])
    except (KeyError, ValueError) as error:
        raise UserError(
            f"Set COACHING_COORDINATOR=HOST:PORT, COACHING_NUM_PROCESSES and COACHING_PROCESS_ID ({error})."
        ) from error
    # Without a method of detection, JAX would probe for a cluster.
    jax.distributed.initialize(
        address, count, number, coordinator_bind_address=_bind_address(address), cluster_detection_method="deactivate"
    )


def _bind_address(coordinator: str) -> str | None:
    """None is every interface. Debian and Ubuntu map a machine's own name to 127.0.1.1, which no other host reaches."""
    host = coordinator.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return coordinator
    return coordinator if host == "localhost" else None
